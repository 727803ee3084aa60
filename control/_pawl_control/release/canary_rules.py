"""The rules that promote, roll back or end a canary, and that challenge the live version. All are pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from _pawl_control.release.guardrails import Reading
from _pawl_control.release.statistics import MIN_RATERS, Arm, Arms, Difference, difference
from _pawl_core import Json
from _pawl_core.config import GateConfig

# The probability that each test's interval ever misses. Half of it is on the side that rolls an equal version back.
RATINGS_ALPHA, ERRORS_ALPHA = 0.05, 0.01
# A canary is promoted once it is shown to lose less approval than this, and rolled back for more errors than this.
APPROVAL_MARGIN, ERROR_MARGIN = 0.02, 0.01
# A canary that is ahead may keep its turn this many times as long, so that small gains are found too.
_LONGER_IF_AHEAD = 4
# Versions that served in a row are pooled until they have this many ratings.
SPAN_RATINGS = 100


class Action(StrEnum):
    WAIT = "wait"
    PROMOTE = "promote"
    ROLL_BACK = "roll_back"
    GIVE_WAY = "give_way"


class Verdict(NamedTuple):
    action: Action
    reason: str


@dataclass(frozen=True)
class Trial:
    """The evidence on a canary so far."""

    ratings: Arms
    errors: Arms
    guardrails: Sequence[Reading] = ()
    days: float = 0
    # Too few people rate for a canary to be decided in good time.
    quiet: bool = False
    # The offline gate found it better than the version that is live.
    favoured: bool = False
    # A newer version has passed the offline gate.
    successor: bool = False

    def figures(self) -> Json:
        figures: Json = {"days": self.days, "quiet": self.quiet, "guardrails": [vars(r) for r in self.guardrails]}
        for name, arms, alpha in (("ratings", self.ratings, RATINGS_ALPHA), ("errors", self.errors, ERRORS_ALPHA)):
            gap = arms.gap(alpha)
            figures[name] = {
                side: {"count": arm.size, "raters": arm.people, "mean": arm.mean if arm.weight else None}
                for side, arm in (("canary", arms.canary), ("live", arms.live))
            } | {"difference": gap and gap._asdict()}
        return figures


class Span(NamedTuple):
    """The ratings of some versions that served in a row, under the name of the last."""

    version: str
    ratings: Arm

    @property
    def floor(self) -> float:
        """The mean less up to two standard errors, so that a short lucky span is not taken for the best."""
        return self.ratings.mean - float(self.ratings.noise**0.5) / self.ratings.weight


def judge_canary(trial: Trial, config: GateConfig) -> Verdict:
    gap = trial.ratings.gap(RATINGS_ALPHA)
    if fault := _why_worse(trial, gap):
        return Verdict(Action.ROLL_BACK, fault)
    summary = _describe_approval(trial.ratings, gap)
    unsettled = [reading.text for reading in trial.guardrails if reading.status == "open"]
    proven = gap is not None and gap.low > -APPROVAL_MARGIN
    better_offline = trial.quiet and trial.favoured and not (gap and gap.value < -gap.error)
    if proven and not unsettled:
        return Verdict(Action.PROMOTE, summary)
    if better_offline and not unsettled:
        return Verdict(Action.PROMOTE, f"ratings are few, and the offline gate found it better; {summary}")
    summary = "; ".join([summary, *unsettled])
    max_ratings = config.canary_ratings * (_LONGER_IF_AHEAD if gap and gap.value > gap.error else 1)
    expired = trial.ratings.canary.size >= max_ratings or trial.days >= config.canary_days
    if trial.successor and (expired or (trial.quiet and not better_offline)):
        return Verdict(Action.GIVE_WAY, f"it was undecided when a newer version was ready: {summary}")
    return Verdict(Action.WAIT, summary)


def judge_challenge(trial: Trial, config: GateConfig) -> Verdict:
    """Judges a canary that is an earlier version. It has done well before, so at the end it need only be ahead."""
    gap = trial.ratings.gap(RATINGS_ALPHA)
    if fault := _why_worse(trial, gap):
        return Verdict(Action.GIVE_WAY, fault)
    expired = trial.ratings.canary.size >= config.canary_ratings or trial.days >= config.canary_days
    kept = all(reading.status == "kept" for reading in trial.guardrails)
    if gap and kept and (gap.low > 0 or (expired and gap.value > gap.error)):
        return Verdict(Action.PROMOTE, _describe_approval(trial.ratings, gap))
    return Verdict(Action.GIVE_WAY if expired else Action.WAIT, _describe_approval(trial.ratings, gap))


def judge_student(trial: Trial, max_loss: float, share: float) -> Verdict:
    """Judges a student that answers a `share` of requests. It is never promoted, since its teacher has the rest."""
    gap = trial.ratings.gap(RATINGS_ALPHA)
    too_much = gap if gap and -gap.high * share > max_loss else None
    if fault := _why_worse(trial, too_much):
        return Verdict(Action.ROLL_BACK, fault)
    return Verdict(Action.WAIT, _describe_approval(trial.ratings, gap))


def has_slipped(present: Arm, best: Span) -> str | None:
    """Says how approval has fallen below the best span's, if it has. A challenge must then confirm it."""
    gap = difference(present, best.ratings, RATINGS_ALPHA)
    if gap and gap.high < 0:
        return f"approval has fallen to {present.mean:.0%}, from {best.ratings.mean:.0%} under {best.version}"
    return None


def _why_worse(trial: Trial, gap: Difference | None) -> str | None:
    if gap and gap.high < 0:
        return _describe_approval(trial.ratings, gap)
    if (more := trial.errors.gap(ERRORS_ALPHA)) and more.low > ERROR_MARGIN:
        canary, live, _ = trial.errors
        return f"{canary.mean:.0%} of its {canary.size:.0f} replies had errors, and {live.mean:.0%} of the live one's"
    return next((f"it broke a guardrail: {each.text}" for each in trial.guardrails if each.status == "broken"), None)


def _describe_approval(arms: Arms, gap: Difference | None) -> str:
    canary, live, _ = arms
    if gap is None:
        counts = f"it has {_describe_ratings(canary)}, and the live version {_describe_ratings(live)}"
        return f"{counts}: too few to compare, since each needs {MIN_RATERS} raters of full weight"
    low, high = max(100 * gap.low, -100), min(100 * gap.high, 100)
    return (
        f"its approval is {canary.mean:.0%} in {_describe_ratings(canary)}, against "
        f"{live.mean:.0%} for the live version: between {low:+.0f} and {high:+.0f} points"
    )


def _describe_ratings(arm: Arm) -> str:
    size, raters = round(arm.size), round(arm.people)
    return f"{size} rating{'s' * (size != 1)} from {raters} rater{'s' * (raters != 1)}"
