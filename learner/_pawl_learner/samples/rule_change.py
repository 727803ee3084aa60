"""Notices that what is right has changed, from a sharp fall in approval, and keeps outdated ratings out of replay.

A fall may also come from new kinds of request, or from a fault that passes. So an earlier rating is still replayed
while those since the fall say the same of its action on similar requests.
"""

import math
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

import torch

from _pawl_control.release import arm_of
from _pawl_core.config import RatersConfig
from _pawl_learner.samples.similarity import RIDGE, kernel_of
from _pawl_store import Rating, Replayable, Store, Trust

# A change is looked for among this many of the latest ratings. Replay seldom draws any that are older.
_SEARCHED = 1000
# Up to this many ratings after a moment are compared with this many before it, at every eighth rating.
_AFTER, _BEFORE, _STRIDE = 64, 128, 8
# In standard errors. So many moments are tried that chance alone often reaches 3.
_SHARP = 4.5
# This many of the latest ratings say what is right now.
_CURRENT = 256
# They confirm an earlier rating if they put its expected approval this far to its side of a half.
_MARGIN = 0.1
# A rule counts as new for this many ratings.
_NEW_FOR = 256


class RuleChange(NamedTuple):
    """The ratings that count on either side of it, the latest first."""

    since: Sequence[Rating]
    before: Sequence[Rating]

    @property
    def is_new(self) -> bool:
        return len(self.since) <= _NEW_FOR


def latest_change(store: Store, agent: str, trust: Trust, limits: RatersConfig) -> RuleChange | None:
    """A sharp fall in approval, or else a change that the operator announced, which has set its old ratings aside."""
    ratings = trust.counted(latest := store.ratings.latest(agent, _SEARCHED))
    if count := count_since_a_fall(ratings, trust, limits):
        return RuleChange(ratings[:count], ratings[count:])
    announced = {each.id for each in store.quarantines.of(agent) if each.rated_before and not each.tool}
    return RuleChange(ratings, []) if ratings and any(each.quarantine in announced for each in latest) else None


def count_since_a_fall(ratings: Sequence[Rating], trust: Trust, limits: RatersConfig) -> int:
    """`ratings` are the latest first, and 0 means no fall. As in a canary, no one rater counts for much."""

    def fall_at(count: int) -> float:
        after = arm_of(ratings[max(count - _AFTER, 0) : count], trust, limits)
        before = arm_of(ratings[count : count + _BEFORE], trust, limits)
        if not (after.weight and before.weight):
            return 0
        # A thumb's variance is at most a quarter.
        error = math.sqrt(sum(arm.noise / arm.weight**2 for arm in (after, before)) / 4)
        return (before.mean - after.mean) / error

    falls = ((fall_at(count), count) for count in range(_STRIDE, len(ratings), _STRIDE))
    latest = takewhile(lambda each: each[0] >= _SHARP, dropwhile(lambda each: each[0] < _SHARP, falls))
    return max(latest, default=(0, 0))[1]


def still_valid(store: Store, pool: list[Replayable], change: RuleChange) -> list[Replayable]:
    """Those of `pool`, which is the earliest first, that follow the change or agree with the ratings since."""
    since, before = ({each.interaction for each in side} for side in change)
    # Judges' and imported ratings are on neither side, so their place in the pool decides.
    end = max((at + 1 for at, each in enumerate(pool) if each.interaction in before), default=0)
    earlier = [each for each in pool[:end] if each.interaction not in since]
    outdated = {each.interaction for each in earlier} - _confirmed(store, earlier[-_SEARCHED:], change.since[:_CURRENT])
    return [each for each in pool if each.interaction not in outdated]


def _confirmed(store: Store, earlier: Sequence[Replayable], current: Sequence[Rating]) -> set[str]:
    """The `earlier` interactions whose thumb a kernel ridge regression on the `current` ratings predicts."""
    gists = store.interactions.gists([each.interaction for each in earlier] + [each.interaction for each in current])
    current = [each for each in current if each.interaction in gists]
    earlier = [each for each in earlier if each.interaction in gists]
    if not (current and earlier):
        return set()
    kernel = kernel_of([gists[each.interaction] for each in current] + [gists[each.interaction] for each in earlier])
    count, centred = len(current), kernel.new_tensor([each.approval - 0.5 for each in current])
    dual = torch.linalg.solve(kernel[:count, :count] + RIDGE * torch.eye(count), centred)
    pairs = zip(earlier, (kernel[count:, :count] @ dual).tolist(), strict=True)
    return {each.interaction for each, expected in pairs if (expected if each.approval > 0.5 else -expected) > _MARGIN}
