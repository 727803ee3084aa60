"""The operator's commands, as the CLI and the admin routes run them."""

from _pawl_core import BASE, TEACHER, ApiError, Json, VersionState
from _pawl_store import Quarantine, Store, lifecycle


def newest(store: Store, agent: str) -> str:
    """Returns the version that `promote` means when it names none."""
    made = store.registry.versions(agent)
    if not made or made[-1].state in (VersionState.REFUSED, VersionState.ERASED):
        raise ApiError(409, f"{agent} has no new version to promote.")
    if made[-1].state is VersionState.REJECTED:
        raise ApiError(409, f"The gate rejected {made[-1].name}: {made[-1].reason}. Name it, to promote it anyway.")
    return made[-1].name


def previous(store: Store, agent: str) -> str:
    """Returns the version that `rollback` means when it names none."""
    if name := next(store.registry.predecessors(agent), None):
        return name
    if agent in store.registry.canaries():
        return store.registry.state(agent).live
    raise ApiError(409, f"{agent} serves the base model; there is nothing to roll back.")


def rollback_target(store: Store, agent: str, name: str) -> str:
    """Returns the version that is live after `rollback NAME`. Raises if that would be a promotion in disguise."""
    registry = store.registry
    live, canary = registry.state(agent).live, registry.canaries().get(agent)
    if name in (BASE, live, *registry.predecessors(agent)):
        return name
    if canary and canary.version == name:
        return live
    registry.servable(agent, name)
    raise ApiError(409, f"{name} did not serve before {live}, so this is no rollback. To make it live, promote it.")


def promote(store: Store, agent: str, name: str) -> None:
    """Makes the version live. It becomes the head too, unless it was queued and the head descends from it."""
    registry = store.registry
    with store.transaction():
        version, state = registry.servable(agent, name), registry.state(agent)
        on_its_way = version and version.state in (VersionState.PASSED, VersionState.SHADOW, VersionState.CANARY)
        if not (on_its_way and name in store.lineage.ancestors(agent, state.head)):
            registry.set_head(agent, name, f"the operator chose {name} instead")
        if state.live != name:
            registry.go_live(agent, name, f"the operator promoted {name}")


def start_canary(store: Store, agent: str, name: str, share: float) -> None:
    """Gives the version a canary, which is judged like any other. If it has the canary already, that goes on."""
    with store.transaction():
        version, state = store.registry.servable(agent, name), store.registry.state(agent)
        if version is None or name == state.live:
            raise ApiError(409, f"A canary is for a trained version that is not live, which {name} is not.")
        if state.pinned:
            raise ApiError(409, f"{state.live} is pinned. Unpin it first.")
        if name not in store.lineage.ancestors(agent, state.head):
            store.registry.set_head(agent, name, f"the operator chose {name} instead")
        if not (canary := store.registry.canaries().get(agent)) or canary.version != name:
            reason = f"the operator gave it {share:.0%} of conversations"
            store.registry.apply(agent, name, lifecycle.GivenCanary(reason, share, by_operator=True))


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
    """Goes back to `name`. If that is live already, drops the canary, or else the versions trained since.

    The ratings that trained the faulty version are quarantined, or the next run would rebuild the same fault. Those
    that trained only its successors are queued to be learned again.
    """
    registry = store.registry
    with store.transaction():
        registry.servable(agent, name)
        state, canary = registry.state(agent), registry.canaries().get(agent)
        faulty = state.live if state.live != name else canary.version if canary else state.head
        taught = set() if keep_ratings else store.lineage.taught_since(agent, faulty, name)
        blamed = _untrusted(store, agent, taught) if by_gate else taught
        # If none is quarantined, requeueing the faulty version's ratings would only rebuild it. They stay in replay.
        store.training_queue.requeue(store.lineage.taught_since(agent, state.head, name) - (blamed or taught))
        if blamed:
            store.quarantines.add(Quarantine(agent, version=faulty, by_gate=by_gate, reason=reason), blamed)
        if state.live == name:
            registry.end_canary(agent, reason, rolled_back=True)
        registry.set_head(agent, name, f"it was trained on top of {faulty}, which was rolled back")
        if state.live != name:
            registry.go_back(agent, name, reason)
        if faulty != name:
            figures = {"live": name, "quarantined": len(blamed), **(evidence or {})}
            store.decisions.add(agent, faulty, "rolled_back", reason, figures)


def _untrusted(store: Store, agent: str, interactions: set[str]) -> set[str]:
    """Leaves out interactions that a teacher answered, a trusted rater rated or the operator imported."""
    trust = store.raters.trust(agent)
    return {
        interaction
        for interaction in interactions - store.teacher_replies.among(interactions)
        if not any(
            each.version == TEACHER or each.source == "import" or trust.is_trusted(each)
            for each in store.ratings.of(interaction) + store.ratings.preferences(interaction)
        )
    }


def set_pinned(store: Store, agent: str, *, pinned: bool) -> None:
    """Pins or unpins the live version. Only the operator or an erasure replaces a pinned one. Learning goes on."""
    with store.transaction():
        state = store.registry.state(agent)
        if pinned:
            store.registry.hold_traffic(agent, f"the operator pinned {state.live}")
        if state.pinned != pinned:
            action = "pinned" if pinned else "unpinned"
            store.registry.update(agent, pinned=pinned)
            store.decisions.add(agent, state.live, action, f"the operator {action} it")


def set_paused(store: Store, agent: str, *, paused: bool) -> None:
    """Pauses or resumes learning. Ratings are still taken, and a canary is still judged."""
    with store.transaction():
        state = store.registry.state(agent)
        if state.paused != paused:
            action = "paused" if paused else "resumed"
            store.registry.update(agent, paused=paused)
            store.decisions.add(agent, state.live, action, f"the operator {action} learning")


def lift_quarantine(store: Store, agent: str, quarantine_id: str) -> int:
    """Removes a quarantine and requeues its ratings. Returns how many interactions it covered."""
    covered = store.quarantines.covered(quarantine_id)
    with store.transaction():
        if not store.quarantines.remove(agent, quarantine_id):
            raise ApiError(404, f"{agent} has no quarantine {quarantine_id!r}.", code="not_found")
        store.training_queue.requeue(covered)
    return len(covered)
