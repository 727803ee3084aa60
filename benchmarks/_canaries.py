"""Simulated users, whose ratings go to the product's own decision code."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from _pawl_control.release.canary_rules import Action, Arms, Trial, judge_canary
from _pawl_control.release.statistics import Arm, effective_count
from _pawl_core.config import GateConfig

APPROVAL = 0.7
# The standard deviation of named raters' own approval rates.
SPREAD = 0.15
# In both arms, so that the test of errors has its chance to raise a false alarm too.
ERROR_RATE = 0.02
RATINGS_A_DAY = 400

GATE = GateConfig()


@dataclass(frozen=True)
class Look:
    action: Action
    own_ratings: int
    all_ratings: int


class Strangers:
    """An arm in which nobody rates twice."""

    def __init__(self) -> None:
        self._count = self._total = 0

    def add(self, rater: int, value: bool) -> None:
        self._count += 1
        self._total += value

    def arm(self) -> Arm:
        return Arm().plus(Arm.of_rater(1, 1), self._total).plus(Arm.of_rater(1, 0), self._count - self._total)


class Regulars:
    """An arm of named raters. Only those who have rated since the last look are added up again."""

    def __init__(self) -> None:
        self._tallies: dict[int, tuple[int, int]] = {}
        self._parts: dict[int, Arm] = {}
        self._changed: set[int] = set()
        self._sum = Arm()

    def add(self, rater: int, value: bool) -> None:
        count, total = self._tallies.get(rater, (0, 0))
        self._tallies[rater] = count + 1, total + value
        self._changed.add(rater)

    def arm(self) -> Arm:
        changed, self._changed = self._changed, set()
        old = [self._parts.get(rater, Arm()) for rater in changed]
        for rater in changed:
            count, total = self._tallies[rater]
            self._parts[rater] = Arm.of_rater(count, total / count)
        new = [self._parts[rater] for rater in changed]
        self._sum = self._sum.plus(_added(new)).plus(_added(old), -1)
        return self._sum


def _added(arms: list[Arm]) -> Arm:
    return Arm(*map(sum, zip(*arms, strict=True)))


def canary(rng: Random, effect: float, limit: int, raters: int | None = None, live: float = APPROVAL) -> Iterator[Look]:
    """Yields the verdict after each of the canary's first 200 ratings, then whenever they have grown by 1%."""
    kind = Regulars if raters else Strangers
    ratings, errors = (kind(), kind()), (kind(), kind())
    people = _people(rng, raters, live) if raters else []
    weekly = RATINGS_A_DAY * GATE.canary_days
    quiet = (raters * effective_count(weekly / raters) if raters else weekly) < GATE.quiet_ratings
    own = everyone = next_look = 0
    while own < limit:
        rater = int(rng.random() * len(people))
        rate, tries_it = people[rater] if people else (live, rng.random() < GATE.canary_share)
        ratings[not tries_it].add(rater, rng.random() < rate + effect * tries_it)
        errors[not tries_it].add(rater, rng.random() < ERROR_RATE)
        own, everyone = own + tries_it, everyone + 1
        if tries_it and own >= min(next_look, limit):
            next_look = own + own // 100
            rated, failed = (Arms(*(side.arm() for side in pair)) for pair in (ratings, errors))
            trial = Trial(rated, failed, days=everyone / RATINGS_A_DAY, quiet=quiet)
            yield Look(judge_canary(trial, GATE).action, own, everyone)


def _people(rng: Random, count: int, approval: float) -> list[tuple[float, bool]]:
    """Each has a rate of their own, and stays in one arm. A draw that leaves the canary with nobody is made again."""
    size = approval * (1 - approval) / SPREAD**2 - 1
    while True:
        rates = [rng.betavariate(approval * size, (1 - approval) * size) for _ in range(count)]
        people = [(rate, rng.random() < GATE.canary_share) for rate in rates]
        if any(tries_it for _, tries_it in people):
            return people
