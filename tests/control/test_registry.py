from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from random import Random

import pytest

from _pawl_control import ErasureManager
from _pawl_control.release import commands, prune_adapters
from _pawl_core import BASE, ApiError, VersionState
from _pawl_core.config import Config
from _pawl_store import Store
from tests.support.gateway import publish
from tests.support.records import interaction
from tests.support.scripted import MODEL

AGENT = "support"


def moves(config, store, rng):
    registry, erasure_manager = store.registry, ErasureManager(config, store)

    def any_name():
        return rng.choice([BASE, *(each.name for each in registry.versions(AGENT)[-6:])])

    def train():
        reply = f"i{rng.getrandbits(30)}"
        store.interactions.add(replace(interaction(reply), user=f"u{rng.randrange(12)}", created=store.now() + 1))
        publish(store, state=rng.choice(list(map(VersionState, ["staged", "passed", "rejected"]))), trained_on=[reply])

    def prove():
        if staged := registry.in_state(AGENT, VersionState.STAGED):
            registry.record_probe_passed(staged) if rng.random() < 0.7 else registry.record_probe_failed(staged, "no")

    def prune():
        prune_adapters(config, store, store.runs.request(AGENT, "request"))

    return [
        *(train, train, train, prove, prove, prune),
        lambda: commands.promote(store, AGENT, any_name()),
        lambda: commands.start_canary(store, AGENT, any_name(), 0.2),
        lambda: commands.roll_back(store, AGENT, any_name(), "because"),
        lambda: commands.roll_back(store, AGENT, commands.previous(store, AGENT), "because"),
        lambda: commands.set_pinned(store, AGENT, pinned=rng.random() < 0.3),
        lambda: erasure_manager.forget(user=f"u{rng.randrange(12)}", now=rng.random() < 0.3),
        lambda: erasure_manager.begin_rebuild(AGENT),
        lambda: erasure_manager.conclude_rebuild(AGENT),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_events_leaves_the_registry_in_a_state_that_cannot_be_served(tmp_path, seed):
    config, rng = Config(data_dir=str(tmp_path), engine={"model": MODEL}, learner={"keep_versions": 1}), Random(seed)
    gone = set()
    with closing(Store(config)) as store:
        possible = moves(config, store, rng)
        for _ in range(150):
            with suppress(ApiError):
                rng.choice(possible)()
            agent, canary = store.registry.state(AGENT), store.registry.canaries().get(AGENT)
            versions = {each.name: each for each in store.registry.versions(AGENT)}
            states = Counter(each.state for each in versions.values())

            assert max(states[state] for state in ("live", "canary", "staged", "passed")) <= 1
            assert [name for name, each in versions.items() if each.state == "live"] == [agent.live] * (
                agent.live != BASE
            )
            assert versions[canary.version].state in ("staged", "canary") if canary else not states["canary"]
            needed = {agent.live, agent.head, *(each.name for each in store.registry.in_traffic())} - {BASE}
            assert all(versions[name].has_files for name in needed)
            assert not any(versions[name].has_files for name in gone)
            gone = {name for name, each in versions.items() if not each.has_files}
            # Nothing that descends from erased data escapes its deadline.
            for each in versions.values():
                if (parent := versions.get(each.parent)) and (parent.erase_by or parent.state == "erased"):
                    assert each.erase_by or each.state == "erased"
    assert len(versions) > 15
    assert gone
