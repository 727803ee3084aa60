"""What the operator can order, by a command or a route."""

from _pawl_core import BASE, TEACHER, ApiError, Json, VersionState
from _pawl_store import Quarantine, Store


def newest(store: Store, agent: str) -> str:
    """What `promote` means when it names no version."""
    made = store.registry.versions(agent)
    if not made or made[-1].state in (VersionState.REFUSED, VersionState.ERASED):
        raise ApiError(409, f"{agent} has no new version to promote.")
    if made[-1].state is VersionState.REJECTED:
        raise ApiError(409, f"The gate rejected {made[-1].name}: {made[-1].reason}. Name it, to promote it anyway.")
    return made[-1].name


def previous(store: Store, agent: str) -> str:
    """What `rollback` means when it names no version."""
    if name := next(store.registry.predecessors(agent), None):
        return name
    if agent in store.registry.canaries():
        return store.registry.state(agent).live
    raise ApiError(409, f"{agent} serves the base model; there is nothing to roll back.")


def rollback_target(store: Store, agent: str, name: str) -> str:
    """What `rollback` means when it names one. It never leads to a version that has not earned its traffic."""
    registry = store.registry
    live, canary = registry.state(agent).live, registry.canaries().get(agent)
    if name in (BASE, live, *registry.predecessors(agent)):
        return name
    if canary and canary.version == name:
        return live
    registry.servable(agent, name)
    raise ApiError(409, f"{name} did not serve before {live}, so this is no rollback. To make it live, promote it.")


def promote(store: Store, agent: str, name: str) -> None:
    """Learning goes on from it, or from its successors where it was on its way to traffic anyway."""
    registry, reason = store.registry, f"the operator promoted {name}"
    with store.transaction():
        version, line = registry.servable(agent, name), registry.state(agent)
        on_its_way = version and version.state in (VersionState.PASSED, VersionState.CANARY)
        if not (on_its_way and name in store.lineage.ancestors(agent, line.head)):
            registry.learn_from(agent, name, f"the operator chose {name} instead")
        if line.live != name:
            registry.go_live(agent, name, reason)


def try_out(store: Store, agent: str, name: str, share: float) -> None:
    """Gives it a canary, which is then judged like any other."""
    with store.transaction():
        version, line = store.registry.servable(agent, name), store.registry.state(agent)
        if version is None or name == line.live:
            raise ApiError(409, f"A canary is for a trained version that is not live, which {name} is not.")
        if line.pinned:
            raise ApiError(409, f"{line.live} is pinned. Unpin it first.")
        if name not in store.lineage.ancestors(agent, line.head):
            store.registry.learn_from(agent, name, f"the operator chose {name} instead")
        store.registry.start_canary(agent, name, share, f"the operator gave it {share:.0%} of conversations")


def roll_back(
    store: Store,
    agent: str,
    name: str,
    reason: str,
    evidence: Json | None = None,
    *,
    keep_ratings: bool = False,
    by_gate: bool = False,
) -> None:
    """Goes back to a version. Where that is the live one, it drops the canary, or else what has been trained since.

    What the faulty version was taught is quarantined, or the next run would build the same fault. What its successors
    were taught is not to blame, and is learned again.
    """
    registry = store.registry
    with store.transaction():
        registry.servable(agent, name)
        line, canary = registry.state(agent), registry.canaries().get(agent)
        faulty = line.live if line.live != name else canary.version if canary else line.head
        taught = set() if keep_ratings else store.lineage.taught_since(agent, faulty, name)
        blamed = _not_vouched_for(store, agent, taught) if by_gate else taught
        # With nothing taken out, learning the same again at once would give the same version. Replay still has them.
        store.training_queue.requeue(store.lineage.taught_since(agent, line.head, name) - (blamed or taught))
        if blamed:
            store.quarantines.add(Quarantine(agent, version=faulty, by_gate=by_gate, reason=reason), blamed)
        if line.live == name:
            registry.end_canary(agent, reason, VersionState.ROLLED_BACK)
        registry.learn_from(agent, name, f"it was trained on top of {faulty}, which was rolled back")
        if line.live != name:
            registry.go_back(agent, name, reason)
        if faulty != name:
            figures = {"live": name, "quarantined": len(blamed), **(evidence or {})}
            store.decisions.add(agent, faulty, "rolled_back", reason, figures)


def _not_vouched_for(store: Store, agent: str, interactions: set[str]) -> set[str]:
    """The gate does not doubt a teacher, a trusted rater or the operator's own import."""
    trust = store.raters.trust(agent)
    return {
        interaction
        for interaction in interactions
        if not any(
            each.version == TEACHER or each.source == "import" or trust.is_trusted(each)
            for each in store.ratings.of(interaction)
        )
    }


def set_pinned(store: Store, agent: str, *, pinned: bool) -> None:
    """Only the operator, or an erasure, replaces a pinned version. Learning goes on."""
    with store.transaction():
        line = store.registry.state(agent)
        if pinned:
            store.registry.hold_traffic(agent, f"the operator pinned {line.live}")
        if line.pinned != pinned:
            action = "pinned" if pinned else "unpinned"
            store.registry.update(agent, pinned=pinned)
            store.decisions.add(agent, line.live, action, f"the operator {action} it")


def set_paused(store: Store, agent: str, *, paused: bool) -> None:
    """Ratings are still taken, and a canary is still judged."""
    with store.transaction():
        line = store.registry.state(agent)
        if line.paused != paused:
            action = "paused" if paused else "resumed"
            store.registry.update(agent, paused=paused)
            store.decisions.add(agent, line.live, action, f"the operator {action} learning")


def lift_quarantine(store: Store, agent: str, quarantine_id: str) -> int:
    """Its ratings are new to the learner again. Returns how many interactions it covered."""
    covered = store.quarantines.covered(quarantine_id)
    with store.transaction():
        if not store.quarantines.remove(agent, quarantine_id):
            raise ApiError(404, f"{agent} has no quarantine {quarantine_id!r}.", code="not_found")
        store.training_queue.requeue(covered)
    return len(covered)
