"""Compares two arms with an interval that holds however often it is read.

The unit is the rater. One person's ratings are alike, so each further one says less, and the variance is estimated
from how raters differ. The interval is a normal-mixture confidence sequence (Robbins, 1970) with that variance plugged
in, so it is approximate; `benchmarks.gate` measures how often it errs.
"""

import math
from typing import NamedTuple

# The correlation assumed between one rater's ratings. It caps a rater at the weight of five.
CORRELATION = 0.2
MIN_RATERS = 3

# The size of difference that the test is quickest to find.
_TYPICAL_DIFFERENCE = 0.1
# A prior of pseudo-raters with the largest variance, so that a few real ones who happen to agree decide nothing.
_PRIOR_RATERS, _PRIOR_VARIANCE = 8, 0.25


def effective_count(count: float) -> float:
    """Returns the effective sample size of `count` correlated ratings from one rater."""
    return count / (1 + CORRELATION * max(count - 1, 0))


class Arm(NamedTuple):
    """One side's sufficient statistics. Each is a sum over raters, so arms can be added."""

    size: float = 0  # ratings
    raters: float = 0
    weight: float = 0  # effective sample size, scaled by trust
    total: float = 0  # sum of weight * mean
    squares: float = 0  # sum of weight * mean²
    noise: float = 0  # sum of weight * trust, which scales the variance of the mean

    @classmethod
    def of_rater(cls, count: float, mean: float, trust: float = 1) -> "Arm":
        weight = trust * effective_count(count)
        return cls(count, trust * min(count, 1), weight, weight * mean, weight * mean**2, trust * weight)

    def plus(self, other: "Arm", times: int = 1) -> "Arm":
        return Arm._make([own + times * added for own, added in zip(self, other, strict=True)])

    @property
    def mean(self) -> float:
        return self.total / self.weight

    @property
    def scatter(self) -> float:
        return self.squares - self.total * self.mean


class Difference(NamedTuple):
    value: float
    error: float
    low: float
    high: float


def difference(arm: Arm, other: Arm, alpha: float) -> Difference | None:
    """Returns the difference in means, with an interval that ever misses with probability `alpha`.

    Returns None if either arm has too few raters.
    """
    if min(arm.raters, other.raters) < MIN_RATERS:
        return None
    scatter = arm.scatter + other.scatter + _PRIOR_RATERS * _PRIOR_VARIANCE
    scale = scatter / (arm.raters + other.raters - 2 + _PRIOR_RATERS)
    variance = scale * (arm.noise / arm.weight**2 + other.noise / other.weight**2)
    ratio = _TYPICAL_DIFFERENCE**2 / variance
    radius = math.sqrt(variance * (1 + 1 / ratio) * (math.log1p(ratio) - 2 * math.log(alpha)))
    value = arm.mean - other.mean
    return Difference(value, math.sqrt(variance), value - radius, value + radius)
