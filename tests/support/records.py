"""Stores and records, for tests that need no gateway."""

from contextlib import closing

from _pawl_core import Feedback, Interaction, Probe, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import LogQuery, Rating, Store


def opened(folder, url="", model="m"):
    return closing(Store(Config(data_dir=str(folder), store={"url": url}, engine={"model": model})))


def listed(store, agent=None, before=None, limit=10**6):
    return store.search.page(LogQuery(agent), before, limit)[0]


def interaction(name, *steps):
    return Interaction(name, 0.0, "a", "base", "r", "anonymous", None, name, steps=list(steps))


def opinion(name, user=None, **fields):
    return Feedback(name, "anonymous", user, 0.0, **fields)


def rating(name, user, approval, key="client"):
    return Rating(name, 0.0, key, user, float(approval), name, "base", "r", False, False, None, None)


def trained(store, *interactions, state=VersionState.STAGED):
    """Does what a run does to the store, and returns its version."""
    store.runs.request("a", "request")
    lease, head, name = store.runs.take(["a"], 60), store.registry.state("a").head, store.registry.reserve_name("a")
    version = Version("a", name, head, state, f"a-{name}", "m", "r", "", {}, Probe([], [], [], []), lease.run.id, 0.0)
    with store.transaction():
        store.registry.publish(version, interactions)
        store.training_queue.mark_consumed(lease.run.id, store.training_queue.new("a", 100), {}, set(interactions), {})
        store.runs.finish(lease, "done", version=name)
    return version
