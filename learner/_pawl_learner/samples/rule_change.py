"""Notices a rule that has changed unannounced, from a sharp fall in approval, and keeps outdated ratings from replay.

A fall may also come from new kinds of request, or from a fault that passes. So an earlier rating is still replayed
while those since the fall say the same of its action on similar requests.
"""

import math
from collections.abc import Sequence
from itertools import dropwhile, takewhile

import torch

from _pawl_control.release import arm_of
from _pawl_core.config import RatersConfig
from _pawl_learner.samples.similarity import RIDGE, kernel_of
from _pawl_store import Rating, Replayable, Store, Trust

# A fall is looked for among this many of the latest ratings. Replay hardly draws any that are older.
_SEARCHED = 1000
# Up to this many ratings after a moment are compared with this many before it, at every eighth rating.
_AFTER, _BEFORE, _STRIDE = 64, 128, 8
# In standard errors. So many moments are tried that chance alone often reaches 3.
_SHARP = 4.5
# This many of the latest ratings say what is right now.
_WITNESSES = 256
# They confirm an earlier rating if they put its expected approval this far to its side of a half.
_MARGIN = 0.1


def since_a_fall(store: Store, agent: str, trust: Trust, limits: RatersConfig) -> list[Rating]:
    """The ratings since approval last fell sharply, the latest first. There are none if it has not."""
    ratings = trust.counted(store.ratings.latest(agent, _SEARCHED))
    return ratings[: count_since_a_fall(ratings, trust, limits)]


def count_since_a_fall(ratings: Sequence[Rating], trust: Trust, limits: RatersConfig) -> int:
    """`ratings` are the latest first. As in a canary, no one rater counts for much."""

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


def still_valid(store: Store, pool: list[Replayable], since: Sequence[Rating]) -> list[Replayable]:
    """Those of `pool`, which is the earliest first, that are among the ratings `since` a fall or agree with them."""
    if not since:
        return pool
    later = {each.interaction for each in since}
    earlier = [each for each in pool if each.interaction not in later][-_SEARCHED:]
    gists = store.interactions.gists({each.interaction for each in (*since[:_WITNESSES], *earlier)})
    witnesses = [each for each in since[:_WITNESSES] if each.interaction in gists]
    earlier = [each for each in earlier if each.interaction in gists]
    if not (witnesses and earlier):
        return pool
    kernel, count = kernel_of([gists[each.interaction] for each in (*witnesses, *earlier)]), len(witnesses)
    verdicts = kernel.new_tensor([each.approval - 0.5 for each in witnesses])
    dual = torch.linalg.solve(kernel[:count, :count] + RIDGE * torch.eye(count), verdicts)
    pairs = zip(earlier, (kernel[count:, :count] @ dual).tolist(), strict=True)
    kept = later | {each.interaction for each, lean in pairs if (lean if each.approval > 0.5 else -lean) > _MARGIN}
    return [each for each in pool if each.interaction in kept]
