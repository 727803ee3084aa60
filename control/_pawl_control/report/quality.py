"""Each version's approval, and how it differs from the baseline's where a canary makes them comparable."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from _pawl_control.release.canary_rules import RATINGS_ALPHA
from _pawl_control.release.rater_caps import arm_of, arms_of
from _pawl_control.release.statistics import MIN_RATERS, Arm, Arms
from _pawl_core import Json, wilson_interval
from _pawl_core.config import Config
from _pawl_store import Rating, Served, Store, TimeSpan

# About this many of a version's ratings are read. They give its approval to within two points.
MAX_RATINGS = 5000


def approval_of(arm: Arm) -> Json:
    """Returns the mean, with Wilson's 95% interval for as many independent ratings as these are worth."""
    found: Json = {"ratings": round(arm.size), "raters": arm.people, "mean": None, "low": None, "high": None}
    if not arm.weight:
        return found
    mean = found["mean"] = min(max(arm.mean, 0), 1)
    if arm.raters >= MIN_RATERS:
        # The weights assume some likeness among a rater's ratings. Raters who differ more than that show more of it.
        scatter, by_chance = arm.scatter / (arm.raters - 1), mean * (1 - mean)
        design_effect = max(scatter / by_chance, 1) if by_chance > 1e-9 else 1
        _, found["low"], found["high"] = wilson_interval([mean], arm.weight**2 / arm.noise / design_effect)
    return found


class Quality:
    """Counts ratings as the canary does: none that is blocked, quarantined or a judge's, and no rater for too much."""

    def __init__(self, config: Config, store: Store, agent: str, span: TimeSpan) -> None:
        self._limits = config.raters
        self._ratings = store.ratings
        self._agent = agent
        self._span = span
        self._trust = store.raters.trust(agent)
        self._counts = store.ratings.count_by_version(agent, span)

    def approvals(self, versions: Sequence[str]) -> dict[str, Json]:
        return {
            version: approval_of(arm_of(ratings, self._trust, self._limits)) | {"sampled": sampled}
            for version, (ratings, sampled) in self._read(versions, ()).items()
        }

    def comparison(self, own: Sequence[Served], baseline: Sequence[Served]) -> Json:
        """Only a canary splits the same traffic at random, so no other ratings give a difference."""
        if not (own and baseline):
            return _not_comparable("no_traffic", "one of them served nothing in this period")
        names = own[0].version, baseline[0].version
        if canaries := {each.canary for each in own if each.canary} & {each.canary for each in baseline}:
            (ratings, _), (baseline_ratings, _) = self._read(names, sorted(canaries)).values()
            return compared_in_canary(names, arms_of(ratings, baseline_ratings, self._trust, self._limits))
        (first, last), (baseline_first, baseline_last) = period_of(own), period_of(baseline)
        if first > baseline_last or baseline_first > last:
            periods = f"{names[0]} {_dates(first, last)}, and {names[1]} {_dates(baseline_first, baseline_last)}"
            why = f"they served in different periods ({periods}), and users and their requests change with time"
            return _not_comparable("different_periods", why)
        why = "their periods overlap, but no canary split requests between them at random, so they had different ones"
        return _not_comparable("not_randomised", why)

    def _read(self, versions: Sequence[str], canaries: Collection[str]) -> dict[str, tuple[list[Rating], bool]]:
        """Returns each version's ratings, and whether they are a sample. With `canaries`, only theirs count."""
        counts = Counter[str]()
        for (version, canary), count in self._counts.items():
            counts[version] += count if not canaries or canary in canaries else 0
        shares = {version: MAX_RATINGS / counts[version] for version in versions if counts[version]}
        if canaries:  # A rater is compared with themself, so both sides must keep the same share of their ratings.
            shares = dict.fromkeys(shares, min(shares.values(), default=1))
        ratings = self._trust.counted(self._ratings.sample(self._agent, self._span, shares, canaries))
        return {
            version: ([each for each in ratings if each.version == version], counts[version] > MAX_RATINGS)
            for version in versions
        }


def compared_in_canary(names: tuple[str, str], arms: Arms) -> Json:
    own, other, _ = arms
    found: Json = {"basis": "canary", "approval": approval_of(own), "baseline_approval": approval_of(other)}
    if (gap := arms.gap(RATINGS_ALPHA)) is None:
        text = (
            f"A canary split traffic between them. Within it, {names[0]} has {own.people} raters and {names[1]} "
            f"{other.people}, and each needs {MIN_RATERS} of full weight to be compared."
        )
        return found | {"verdict": "too_few_ratings", "difference": None, "summary": text}
    low, high = max(gap.low, -1), min(gap.high, 1)
    verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
    text = (
        f"Where a canary split traffic at random, {names[0]} had {own.mean:.0%} approval in {own.size:,.0f} "
        f"ratings, and {names[1]} {other.mean:.0%} in {other.size:,.0f}: between {100 * low:+.1f} and "
        f"{100 * high:+.1f} points. {'It may be better or worse' if verdict == 'unclear' else f'It is {verdict}'}."
    )
    interval = {"value": gap.value, "low": low, "high": high}
    return found | {"verdict": verdict, "difference": interval, "summary": text}


def period_of(served: Sequence[Served]) -> tuple[float, float]:
    return min(each.first for each in served), max(each.last for each in served)


def _not_comparable(basis: str, why: str) -> Json:
    return {"basis": basis, "verdict": "not_comparable", "difference": None, "summary": f"Not comparable: {why}."}


def _dates(*moments: float) -> str:
    return "from {:%Y-%m-%d %H:%M} to {:%Y-%m-%d %H:%M} UTC".format(*(datetime.fromtimestamp(m, UTC) for m in moments))
