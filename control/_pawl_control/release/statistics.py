"""Compares two arms with an interval that holds however often it is read.

Conversations are split between the arms at random, so a rater may be in one arm or in both. A rater in both is compared
with themself, which cancels how harsh they are. Raters are also compared with each other, which is all that can be done
for those who rate once. The two estimates are averaged by their weights, as in a model with a random effect for each
rater, and the variance is estimated from how raters differ.

A rater's weight depends on how much they rated in all, and never on how much fell in one arm. Otherwise busy raters
would count for more in the smaller arm, and their harshness would pass for a difference between the versions.

The interval is a normal-mixture confidence sequence (Robbins, 1970) with that variance plugged in, so it is
approximate; `benchmarks.gate` measures how often it errs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The correlation assumed between one rater's ratings. It caps a rater at the weight of five.
CORRELATION = 0.2
MIN_RATERS = 3

# What is left of that correlation when a rater is compared with themself: their own taste for one version.
_CORRELATION_WITHIN = 0.025
# The most that a rater's own difference may add to the weighted sum, so that one person can neither win nor block.
_MAX_INFLUENCE = 2
# The size of difference that the test is quickest to find.
_TYPICAL_DIFFERENCE = 0.1
# A prior of pseudo-raters with the largest variance, so that a few real ones who happen to agree decide nothing.
_PRIOR_RATERS, _PRIOR_VARIANCE = 8, 0.25


def effective_count(count: float, correlation: float = CORRELATION) -> float:
    """Returns the effective sample size of `count` correlated ratings from one rater."""
    return count / (1 + correlation * max(count - 1, 0))


class Arm(NamedTuple):
    """One side's sufficient statistics. Each is a sum over raters, so arms can be added."""

    size: float = 0  # ratings
    raters: float = 0  # scaled by trust
    weight: float = 0  # effective sample size, scaled by trust
    total: float = 0  # sum of weight * mean
    squares: float = 0  # sum of weight * mean²
    noise: float = 0  # sum of weight * trust, which scales the variance of the mean
    people: float = 0  # raters, each counted whole

    @classmethod
    def of_rater(cls, count: float, mean: float, trust: float = 1) -> "Arm":
        weight = trust * effective_count(count)
        return cls(count, trust * min(count, 1), weight, weight * mean, weight * mean**2, trust * weight, 1)

    @property
    def mean(self) -> float:
        return self.total / self.weight

    @property
    def scatter(self) -> float:
        return self.squares - self.total * self.mean


class Paired(NamedTuple):
    """Sums over the raters who are in both arms. A rater's `gap` is their mean in one less their mean in the other."""

    raters: float = 0
    weight: float = 0
    total: float = 0  # sum of weight * gap
    noise: float = 0  # sum of weight * trust
    # Sums of weight², weight² * gap and weight² * gap², from which the variance of `total` is estimated.
    square_weight: float = 0
    square_total: float = 0
    squares: float = 0
    # The weight and total that these gaps already have in the difference between the arms' means.
    overlap: float = 0
    overlap_total: float = 0


class Tally(NamedTuple):
    """One rater's ratings in one arm. A conversation counts at most once, at the mean of its ratings."""

    size: float = 0  # ratings
    conversations: float = 0
    total: float = 0  # sum of the conversations' means


class Difference(NamedTuple):
    value: float
    error: float
    low: float
    high: float


class Arms(NamedTuple):
    """All that a comparison needs."""

    canary: Arm = Arm()
    live: Arm = Arm()
    paired: Paired = Paired()

    @classmethod
    def of_rater(cls, canary: Tally, live: Tally, trust: float = 1) -> "Arms":
        count = canary.conversations + live.conversations
        weight, share = trust * effective_count(count), canary.conversations / count
        own, other = _part(canary, weight * share, trust), _part(live, weight * (1 - share), trust)
        if not (own.weight and other.weight):
            return cls(own, other)
        gap, balance = own.mean - other.mean, share * (1 - share)
        within = balance * effective_count(count, _CORRELATION_WITHIN)
        within = trust * (min(within, _MAX_INFLUENCE / abs(gap)) if gap else within)
        total, overlap = within * gap, balance * weight
        squares = within**2, within * total, total**2
        paired = Paired(min(own.raters, other.raters), within, total, trust * within, *squares, overlap, overlap * gap)
        return cls(own, other, paired)

    @classmethod
    def summed(cls, raters: Sequence["Arms"]) -> "Arms":
        columns = [map(sum, zip(*part, strict=True)) for part in zip(cls(), *raters, strict=True)]
        return cls(Arm(*columns[0]), Arm(*columns[1]), Paired(*columns[2]))

    def gap(self, alpha: float) -> Difference | None:
        """Returns the canary's gain, with an interval that ever misses with probability `alpha`.

        Returns None if either arm has too few raters. They are rounded, since a slight doubt makes three people 2.9.
        """
        canary, live, paired = self
        if round(min(canary.raters, live.raters)) < MIN_RATERS:
            return None
        # The weight of the difference between the arms' means, and the part of it that compares different raters.
        of_means = 1 / (1 / canary.weight + 1 / live.weight)
        between = max(of_means - paired.overlap, 0)
        weight = between + paired.weight
        value = (of_means * (canary.mean - live.mean) - paired.overlap_total + paired.total) / weight
        variance = (between * of_means * self._variance_between() + self._variance_within(value)) / weight**2
        ratio = _TYPICAL_DIFFERENCE**2 / variance
        radius = math.sqrt(variance * (1 + 1 / ratio) * (math.log1p(ratio) - 2 * math.log(alpha)))
        return Difference(value, math.sqrt(variance), value - radius, value + radius)

    def _variance_between(self) -> float:
        """The variance that the difference between the arms' means would have if no rater were in both."""
        canary, live, paired = self
        scatter = canary.scatter + live.scatter + _PRIOR_RATERS * _PRIOR_VARIANCE
        scale = scatter / (canary.raters + live.raters - paired.raters - 2 + _PRIOR_RATERS)
        return scale * (canary.noise / canary.weight**2 + live.noise / live.weight**2)

    def _variance_within(self, value: float) -> float:
        """The variance of `paired.total`, from how far the raters' gaps are from `value`."""
        paired = self.paired
        if not paired.square_weight:
            return 0
        raters = paired.weight**2 / paired.square_weight
        seen = paired.squares - 2 * value * paired.square_total + value**2 * paired.square_weight
        return (raters * seen + _PRIOR_RATERS * _PRIOR_VARIANCE * paired.noise) / (raters - 1 + _PRIOR_RATERS)


def difference(arm: Arm, other: Arm, alpha: float) -> Difference | None:
    """Compares ratings that no canary split, as of two periods. Their raters are taken to be other people."""
    return Arms(arm, other).gap(alpha)


def _part(tally: Tally, weight: float, trust: float) -> Arm:
    if not tally.conversations:
        return Arm()
    mean, raters = tally.total / tally.conversations, trust * min(tally.conversations, 1)
    return Arm(tally.size, raters, weight, weight * mean, weight * mean**2, trust * weight, 1)
