"""Names adapters' folders, and deletes those that nothing needs any more."""

import secrets
import shutil
import time
from collections.abc import Iterator
from itertools import islice

from _pawl_core import Run, Version, VersionState
from _pawl_core.config import Config
from _pawl_store import Store

ROLLBACKS_KEPT = 5
ASKED_FOR_SECONDS = 30 * 86_400

_ON_THEIR_WAY = (VersionState.LIVE, VersionState.CANARY, VersionState.STAGED, VersionState.PASSED)


def adapter_name(run: Run, version: str) -> str:
    return f"{run.agent}-{version}-{_mark(run)}{secrets.token_hex(4)}"


def prune_adapters(config: Config, store: Store, run: Run) -> None:
    """For the learner that has just taken the run, so no other is writing for this agent."""
    folder = config.adapter_path("")
    # An earlier attempt at this very run was killed before it published.
    unwanted = set(folder.glob(f"*{run.agent}-v*-{_mark(run)}????????"))
    with store.transaction():
        versions = [each for each in store.registry.versions(run.agent) if each.state is not VersionState.ERASED]
        needed = set(_needed(config, store, run.agent, versions))
        store.registry.prune([each for each in versions if not each.pruned and each.name not in needed])
    unwanted |= {folder / each.adapter for each in versions if each.pruned or each.name not in needed}
    for path in unwanted:
        shutil.rmtree(path, ignore_errors=True)


def is_waypoint(number: int, newest: int, keep: int) -> bool:
    """The newest `keep`, and then about one for each doubling of age, so that an erasure seldom starts from `base`.

    The spacing only grows, so a version that is wanted later has not been deleted before.
    """
    age = newest - number
    return age < keep or number % (1 << age.bit_length() - 1) == 0


def _needed(config: Config, store: Store, agent: str, versions: list[Version]) -> Iterator[str]:
    line, since = store.registry.state(agent), time.time() - ASKED_FOR_SECONDS
    busy = {adapter for gateway in store.gateways.present() for adapter in gateway.busy}
    for each in versions:
        if each.state in _ON_THEIR_WAY or each.name == line.head:
            yield from (each.name, each.parent)
        elif (
            each.adapter in busy
            or (each.asked_for or 0) > since
            or is_waypoint(int(each.name[1:]), line.versions_made, config.learner.keep_versions)
        ):
            yield each.name
    yield from islice(store.registry.predecessors(agent), ROLLBACKS_KEPT)
    if best := store.canary_traffic.watch(agent, line.revision or "").best:
        yield best["version"]


def _mark(run: Run) -> str:
    return run.id[-8:]
