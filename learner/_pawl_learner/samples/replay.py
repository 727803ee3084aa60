"""Which ratings are held out, and in what order the others are replayed. Both are pure functions."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from _pawl_store import Replayable

# Replay treats this many of the latest ratings alike. All the older ones together get half as much, so that they
# cannot hold back a rule that has changed.
_FRESH_RATINGS = 512
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def is_held_out(serial: int, share: float) -> bool:
    """Whether a rating is held out. The golden ratio spreads these evenly, even over every second or third rating."""
    return serial * _GOLDEN_RATIO % 1 > 1 - share


def replay_order(pool: Sequence[Replayable], rng: Random) -> list[str]:
    """A random order that favours seldom trained ratings, and gives each thumb an equal share.

    At first the rare ups hold the right answers. Later the rare downs hold the mistakes that are left. But corrections
    hold right answers too, and surer ones, so ups do not count as rare where there are many of those.
    """
    sizes = Counter(each.approval > 0.5 for each in pool)
    sizes[True] = max(sizes[True], sum(each.corrected for each in pool))
    ages = {each.interaction: age for age, each in enumerate(reversed(pool))}

    def wait(each: Replayable) -> float:
        staleness = max(ages[each.interaction] / _FRESH_RATINGS, 1) ** 3
        return rng.expovariate(1) * sizes[each.approval > 0.5] * max(each.times_trained, 1) * staleness

    return [each.interaction for each in sorted(pool, key=wait)]
