"""A version's life: the events that can happen to it, and `next_state`, which decides where each one takes it.

The usual path is candidate -> passed -> staged -> canary -> live -> retired, and a teacher's student is in shadow
before it is staged. Callers gather evidence into an event and give it to `Registry.apply`, which asks `next_state` and
stores the answer. `docs/states.md` lists the states.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from _pawl_core import Json
from _pawl_core import VersionState as State
from _pawl_store.versions.gate_report import GateReport


@dataclass(frozen=True)
class Trained:
    """A run has made the version, or has evaluated it again."""

    gate: GateReport | None  # None if the offline gate is off
    superseded: bool  # another version became the head while it trained
    rebuilding: bool  # the live version learned from erased data, and its replacement is not complete
    manual: bool  # learner.promote is "manual"
    pinned: str | None  # the pinned version


@dataclass(frozen=True)
class Reviewed:
    """The release controller checks whether the version that is next in line can have traffic."""

    pinned: str | None  # the pinned version
    canary: str | None  # the version that has the canary, unless it is a student that the next can replace
    staged: str | None  # the version that waits for its probe
    gated: bool  # learner.promote is "gated"
    approve_by_hand: bool
    quiet: bool  # the agent has too few ratings to decide a canary in time
    favoured: bool  # the offline gate found it better than the live version
    has_guardrails: bool
    canary_share: float
    needs_shadow: bool = False  # a teacher or an earlier base model serves, which the offline gate cannot run
    shadow: str | None = None  # the version that is in shadow

    @property
    def obstacle(self) -> str | None:
        """Why no version can be given traffic now, if none can."""
        if self.pinned:
            return f"waiting, since {self.pinned} is pinned"
        if self.shadow:
            return f"waiting, since {self.shadow} is in shadow"
        if self.canary:
            return f"waiting for the canary of {self.canary} to end"
        if self.staged:
            return f"waiting for {self.staged} to go live"
        return None if self.gated else 'waiting for the operator, since learner.promote is not "gated"'


@dataclass(frozen=True)
class Shadowed:
    """Its replies in shadow have been compared with its teacher's, by `_pawl_control/release/shadow_rules.py`."""

    reason: str
    # The confidence that it needs to answer. It is empty unless it has passed, and may have traffic now.
    thresholds: dict[str, float]
    share: float  # of the requests that it is sure of


@dataclass(frozen=True)
class GivenCanary:
    """It gets a share of traffic: from the operator, as a challenger, or for passing in shadow on a new base model."""

    reason: str
    share: float
    challenger: bool = False
    by_operator: bool = False


@dataclass(frozen=True)
class ProbePassed:
    """An engine has loaded the adapter and reproduced its probe."""

    reason: str | None  # why it was staged
    has_canary: bool


@dataclass(frozen=True)
class ProbeFailed:
    """No engine could load the adapter and reproduce its probe."""

    reason: str


@dataclass(frozen=True)
class CanaryWon:
    """`judge_canary`, in `_pawl_control/release/canary_rules.py`, has found the canary no worse than the live one."""

    reason: str
    figures: Json


@dataclass(frozen=True)
class Promoted:
    """The operator makes it live."""

    reason: str


@dataclass(frozen=True)
class Restored:
    """A rollback or an erasure goes back to it."""

    reason: str


@dataclass(frozen=True)
class Replaced:
    """Another version is promoted over it."""

    by: str


@dataclass(frozen=True)
class RolledBack:
    """It lost its canary, or a rollback or an erasure takes its traffic away."""

    reason: str
    challenger: bool = False


@dataclass(frozen=True)
class Withdrawn:
    """It loses its place on the way to traffic, without having been found worse."""

    reason: str
    challenger: bool = False


@dataclass(frozen=True)
class Rebuilt:
    """It replaces a version that learned from erased data, and all remaining ratings have been learned again."""

    automatic: bool  # learner.promote is "always", and nothing is pinned
    gated: bool


@dataclass(frozen=True)
class DataErased:
    """It, or an ancestor, was trained on data that has been erased."""

    on_this_model: bool  # it was trained on engine.model


Event: TypeAlias = (
    Trained | Reviewed | Shadowed | GivenCanary | ProbePassed | ProbeFailed | CanaryWon | Promoted | Restored
    | Replaced | RolledBack | Withdrawn | Rebuilt | DataErased
)  # fmt: skip


@dataclass(frozen=True)
class Transition:
    state: State
    reason: str | None = None
    # For `staged`: the share of traffic that it gets as a canary. With None, it goes live once its probe passes.
    canary_share: float | None = None
    # For `live`: the measurements to record with the promotion.
    figures: Json = field(default_factory=dict)


_NOT_ERASED = set(State) - {State.ERASED}
_NOT_LIVE = _NOT_ERASED - {State.LIVE}

# An event, the states in which it applies, and the states to which it can lead. In any other state it changes nothing.
TRANSITIONS: list[tuple[type[Event], set[State], set[State]]] = [
    (Trained, {State.CANDIDATE}, {State.CANDIDATE, State.REJECTED, State.PASSED, State.STAGED}),
    (Reviewed, {State.PASSED}, {State.PASSED, State.SHADOW, State.STAGED}),
    (Shadowed, {State.SHADOW}, {State.SHADOW, State.STAGED}),
    (GivenCanary, _NOT_LIVE - {State.CANARY}, {State.STAGED}),
    (ProbePassed, {State.STAGED}, {State.CANARY, State.LIVE}),
    (ProbeFailed, {State.SHADOW, State.STAGED}, {State.REFUSED}),
    (CanaryWon, {State.CANARY}, {State.LIVE}),
    (Promoted, _NOT_LIVE, {State.LIVE}),
    (Restored, _NOT_LIVE, {State.LIVE}),
    (Replaced, {State.LIVE}, {State.RETIRED}),
    (RolledBack, {State.STAGED, State.CANARY, State.LIVE}, {State.RETIRED, State.ROLLED_BACK}),
    (Withdrawn, {State.PASSED, State.SHADOW, State.STAGED, State.CANARY}, {State.CANDIDATE, State.RETIRED}),
    (Rebuilt, {State.CANDIDATE}, {State.CANDIDATE, State.PASSED, State.STAGED}),
    (Rebuilt, _NOT_LIVE - {State.CANDIDATE, State.REFUSED}, {State.STAGED}),
    (DataErased, _NOT_ERASED, {State.ERASED}),
]


def next_state(state: State, event: Event) -> Transition | None:
    """Returns where the event takes a version that is in `state`, and why. None means that nothing changes."""
    if not any(isinstance(event, kind) and state in sources for kind, sources, _ in TRANSITIONS):
        return None
    match event:
        # After training, the offline gate and learner.promote say whether it queues for traffic.
        case Trained(gate=GateReport(verdict="rejected") as report):
            return Transition(State.REJECTED, report.reason)
        case Trained(superseded=True):
            reason = "the operator chose another version, or one was rolled back, while this one trained"
            return Transition(State.CANDIDATE, reason)
        case Trained(gate=GateReport(verdict="held" | "unexamined") as report):
            return Transition(State.CANDIDATE, report.reason)
        case Trained(rebuilding=True):
            return Transition(State.CANDIDATE, "waiting until all that was not erased has been learned again")
        case Trained(gate=GateReport(verdict="passed")):
            return Transition(State.PASSED)
        case Trained(manual=True):
            return Transition(State.CANDIDATE, 'waiting for the operator, since learner.promote is "manual"')
        case Trained(pinned=str(pinned)):
            return Transition(State.CANDIDATE, f"waiting for the operator, since {pinned} is pinned")
        case Trained():
            return Transition(State.STAGED)

        # Next in line, it waits for its turn. Guardrails are measured on traffic, so they always need a canary.
        case Reviewed(obstacle=str(obstacle)):
            return Transition(State.PASSED, obstacle)
        case Reviewed(needs_shadow=True):
            return Transition(State.SHADOW, "it passed the offline gate, and is compared in shadow with what serves")
        case Reviewed(approve_by_hand=True):
            return Transition(State.PASSED, "waiting for the operator to approve it")
        case Reviewed(quiet=True, favoured=True, has_guardrails=False):
            return Transition(State.STAGED, "ratings are too few for a canary, and the offline gate found it better")
        case Reviewed(canary_share=share):
            reason = f"it passed the offline gate, and gets {share:.0%} of conversations"
            return Transition(State.STAGED, f"{reason} until they show it to be no worse", share)
        case Shadowed() if not event.thresholds:
            return Transition(State.SHADOW, event.reason)
        case Shadowed() | GivenCanary():
            return Transition(State.STAGED, event.reason, event.share)

        # Staged, it gets traffic once an engine has reproduced its probe.
        case ProbeFailed():
            return Transition(State.REFUSED, event.reason)
        case ProbePassed(has_canary=True):
            return Transition(State.CANARY, event.reason)
        case ProbePassed():
            return Transition(State.LIVE, event.reason or 'learner.promote is "always"')

        # A canary is promoted by its ratings. The operator or a rollback can make any version live.
        case CanaryWon():
            return Transition(State.LIVE, event.reason, figures=event.figures)
        case Promoted() | Restored():
            return Transition(State.LIVE, event.reason)

        # It loses its traffic, or its place in line. A challenger had served before, so it retires again.
        case Replaced():
            return Transition(State.RETIRED, f"replaced by {event.by}")
        case RolledBack(challenger=True) | Withdrawn(challenger=True):
            return Transition(State.RETIRED, event.reason)
        case RolledBack():
            return Transition(State.ROLLED_BACK, event.reason)
        case Withdrawn():
            return Transition(State.CANDIDATE, event.reason)

        # After an erasure, the retrained version is released like any new one, and the old ones are deleted.
        case Rebuilt(automatic=True):
            return Transition(State.STAGED, "it was retrained without erased data")
        case Rebuilt() if state is not State.CANDIDATE:
            return None
        case Rebuilt(gated=True):
            return Transition(State.PASSED)
        case Rebuilt():
            return Transition(State.CANDIDATE, "it was retrained without erased data, and waits for the operator")
        case DataErased(on_this_model=True) if state is State.LIVE:
            return None  # It serves until another version takes over, and then gets this event again.
        case DataErased():
            return Transition(State.ERASED, "it descended from erased data")
