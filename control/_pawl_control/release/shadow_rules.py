"""Fits the confidence that a student needs to answer, from its replies in shadow. All are pure functions.

A pair is one step of a request, as the teacher answered it and as a student would have. Where the two agree, nothing
is lost. What a difference costs is told by the judge, and by how the teacher's differing replies were rated.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from _pawl_core import Json
from _pawl_store import Pair

# A version is judged on this many pairs of its own, at least and at most, and on its ancestors' up to the last number.
MIN_OWN_PAIRS, MAX_OWN_PAIRS, MAX_PAIRS = 32, 256, 768
# Of the requests that a student is sure of, its teacher still answers this share, so that the two can be compared.
RANDOM_SLICE = 0.1
# A threshold needs this many pairs above it, and this many of them must be the version's own.
_MIN_COVERED, _MIN_OWN_COVERED = 32, 8
# Thresholds are tried this many pairs apart.
_BAND = 16
# The student's own replies may be this much worse at most, so that a bad one cannot spend the allowance on a few users.
_MAX_LOSS_PER_REPLY = 0.15
# A difference starts as a loss, with the weight of this many ratings or verdicts.
_PRIOR = 3
# However the ratings fall, a difference that no judge has seen costs from this much, where the student nearly
# always agrees, to this much where it never does.
_LEAST_COSTS = 0.2, 0.6
_MIN_RATED_AGREEMENTS = 4
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Plan:
    reason: str
    # By kind of step, the confidence that the student needs. It answers no step of a kind that is not here.
    thresholds: dict[str, float] = field(default_factory=dict)
    # The share of steps that reach those, and what all requests together lose by it, plus a standard error.
    share: float = 0
    loss: float = 0

    @property
    def is_whole(self) -> bool:
        """Whether it is fit for so nearly all requests that a canary may try it on any."""
        return self.share >= _NEARLY_ALL

    @property
    def figures(self) -> Json:
        return {"thresholds": self.thresholds, "share": self.share, "loss": self.loss}


def plan_takeover(
    pairs: Sequence[Pair], approvals: Mapping[str, float], version: str, max_loss: float, *, uses_tools: bool = False
) -> Plan:
    """Returns the lowest thresholds that keep within `max_loss`. `approvals` are of the teacher's replies, by id.

    If the teacher `uses_tools`, however seldom, a student gets nothing until it has been seen to call one too.
    """
    own = [each for each in pairs if each.version == version]
    if len(own) < MIN_OWN_PAIRS:
        return Plan(f"it needs {MIN_OWN_PAIRS} replies in shadow, and has {len(own)}")
    calls = [each for each in own if each.served_calls] or [each for each in pairs if each.served_calls]
    if (calls or uses_tools) and not any(each.kind == "calls" and each.confidence for each in calls):
        return Plan(f"its teacher calls tools, and in {len(own)} steps in shadow it made no valid call where that did")
    summary = f"in shadow it gave its teacher's reply in {sum(each.agrees for each in own)} of {len(own)} steps"
    estimator = _Estimator(pairs, approvals, version)
    thresholds, share, loss = {}, 0.0, 0.0
    for kind in sorted({each.kind for each in own}):
        if fitting := [each for each in estimator.options(kind) if each[1] < max_loss]:
            thresholds[kind], own_loss = fitting[-1]
            share += share_reaching(own, {kind: thresholds[kind]})
            loss += own_loss * share_reaching(own, {kind: 0})
    if not thresholds:
        return Plan(f"{summary}, and at no confidence is it shown to be within {100 * max_loss:g} points")
    needs = " and ".join(f"{threshold:.2g} for {kind}" for kind, threshold in thresholds.items())
    outlook = f"it can answer about {share:.0%}, and the whole should lose under {100 * loss:.1f} points"
    return Plan(f"{summary}; with a confidence of {needs} {outlook} (from {len(pairs)} pairs)", thresholds, share, loss)


def share_reaching(pairs: Sequence[Pair], thresholds: Mapping[str, float]) -> float:
    reached = [each.confidence >= thresholds.get(each.kind, math.inf) for each in pairs]
    return fmean(reached, [each.weight for each in pairs]) if pairs else 0


class _Estimator:
    def __init__(self, pairs: Sequence[Pair], approvals: Mapping[str, float], version: str) -> None:
        self._pairs, self._approvals, self._version = pairs, approvals, version
        self._steps_per_request = len(pairs) / len({each.interaction for each in pairs})
        # How a reply that is probably right gets rated. Users who mostly rate when they are unhappy make it low.
        agreed = self._rated([each for each in pairs if each.agrees])
        self._usual = fmean(agreed) if len(agreed) >= _MIN_RATED_AGREEMENTS else 0

    def options(self, kind: str) -> Iterator[tuple[float, float]]:
        """Yields thresholds, highest first, each with the loss per request whose steps are of this kind."""
        pairs = sorted((each for each in self._pairs if each.kind == kind), key=lambda each: -each.confidence)
        own = [each for each in pairs if each.version == self._version]
        usable = [each.confidence for each in pairs if each.confidence]
        for threshold in dict.fromkeys(usable[_MIN_COVERED - 1 :: _BAND] + usable[_MIN_COVERED - 1 :][-1:]):
            covered = [each for each in pairs if each.confidence >= threshold]
            if (loss := self._loss_per_reply(covered)) <= _MAX_LOSS_PER_REPLY:
                # A later version is sure of more than its ancestors were.
                share = max(share_reaching(each, {kind: threshold}) for each in (pairs, own))
                yield threshold, loss * share * self._steps_per_request

    def _loss_per_reply(self, covered: Sequence[Pair]) -> float:
        """Returns the mean loss of the student's replies, plus a standard error. `covered` is surest first."""
        bands = [covered[start : start + _BAND] for start in range(0, len(covered), _BAND)]
        differing = [each for each in covered if not each.agrees]
        verdicts = [each.verdict for each in differing if each.verdict is not None]
        teachers_errors, losses = self._teachers_share_of(differing), list[float]()
        for band in bands:
            # A judge's verdicts stand for the differences that it did not see, the more so the more there are.
            by_ratings = _cost_of_a_difference(teachers_errors, fmean(each.agrees for each in band))
            cost = (sum(verdicts) + _PRIOR * by_ratings) / (len(verdicts) + _PRIOR)
            losses += [0 if each.agrees else cost if each.verdict is None else each.verdict for each in band]
        own = [loss for loss, each in zip(losses, covered, strict=True) if each.version == self._version]
        if len(own) < _MIN_OWN_COVERED:
            return math.inf
        # A pair gets its band's mean weight, or the few from the random slice would decide everything.
        weights = [weight for band in bands for weight in [fmean(each.weight for each in band)] * len(band)]
        mean, error = _mean_and_error(losses, weights)
        # Its ancestors do not speak for a version that is clearly worse than they were.
        own_mean, own_error = _mean_and_error(own, [1] * len(own))
        return max(mean + error, own_mean - own_error, 0)

    def _teachers_share_of(self, differing: Sequence[Pair]) -> float:
        """Returns the share in which the teacher was wrong: as many as were liked less often than usual."""
        rated = self._rated(differing)
        return sum(1 - each / self._usual for each in rated) / (len(rated) + _PRIOR) if self._usual else 0

    def _rated(self, pairs: Sequence[Pair]) -> list[float]:
        return [self._approvals[name] for name in {each.interaction for each in pairs} if name in self._approvals]


def _cost_of_a_difference(teachers_errors: float, agreement: float) -> float:
    """Where the teacher was wrong, the student gains if it is right, which it is taken to be as often as it agrees.

    Ratings are few and noisy. So the less often it agrees at this confidence, the less they can excuse.
    """
    least = fmean(_LEAST_COSTS, [agreement, 1 - agreement])
    return min(max(1 - teachers_errors * (1 + agreement), least), 1)


def _mean_and_error(losses: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """The error counts one more whole loss, so that a few pairs that all agree do not look certain."""
    mean, total = fmean(losses, weights), sum(weights)
    scatter = math.hypot(
        fmean(weights), *(weight * (each - mean) for each, weight in zip(losses, weights, strict=True))
    )
    return mean, scatter / total
