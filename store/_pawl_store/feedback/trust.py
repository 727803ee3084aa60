"""How much each rating counts, by its rater's standing and their agreement with other raters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from _pawl_core.config import SignalsConfig
from _pawl_store.feedback.ratings import Rating
from _pawl_store.privacy.subjects import Subjects, Tenant, with_tenant

Standing: TypeAlias = Literal["trusted", "blocked", "normal"]


@dataclass(frozen=True)
class Agreement:
    key: str
    # None stands for all of the key's ratings that have no user.
    user: str | None
    ratings: int
    weight: float


class Trust:
    """A snapshot of one agent's standings, agreement and signal weights."""

    def __init__(
        self,
        subjects: Subjects,
        standings: dict[str, Standing],
        agreement: list[Agreement],
        signals: SignalsConfig | None = None,
        trusted_judges: Callable[[], set[str]] = set,
        agent: str | None = None,
    ) -> None:
        self._agent = agent
        self.signals = signals or SignalsConfig()
        self._trusted_judges = cache(trusted_judges)
        self._subjects = subjects
        self._standings = standings
        self._weights = {(each.key, each.user): each.weight for each in agreement}

    def standing(self, key: str, user: str | None) -> Standing:
        """Blocking either the key or the user blocks the rater. Trusting a key covers only ratings that name nobody."""
        if not self._standings:
            return "normal"
        of_key = self._standing_of(self._subjects.of("key", key), Tenant(self._agent))
        if not user or of_key == "blocked":
            return of_key
        return self._standing_of(self._subjects.user(user), Tenant(self._agent, key))

    def is_trusted(self, rating: Rating) -> bool:
        return self.standing(rating.key, rating.user) == "trusted"

    def weight(self, rating: Rating) -> float:
        return 1.0 if self.is_trusted(rating) else self._weights.get((rating.key, rating.user), 1.0)

    def strength(self, rating: Rating) -> float:
        """Returns the configured weight of the rating's kind of signal."""
        if rating.source == "judge":
            return self.signals.judge
        return float(getattr(self.signals, rating.signal)) if rating.signal else 1

    def why_excluded(self, rating: Rating) -> str | None:
        """Returns why the rating is excluded from training and from release decisions, if it is."""
        if self.standing(rating.key, rating.user) == "blocked":
            return "its rater is blocked"
        if not self.strength(rating):
            return f"signals.{'judge' if rating.source == 'judge' else rating.signal} is off"
        if rating.source == "judge" and rating.signal not in self._trusted_judges():
            return "its judge disagrees with the users, or the judge or the rubric has changed"
        if rating.quarantine:
            return f"it is in the quarantine {rating.quarantine}"
        return "the engine or a tool's server was down" if rating.outage else None

    def counted(self, ratings: Iterable[Rating]) -> list[Rating]:
        """Returns the ratings that count: those neither excluded nor outranked by another of the same target."""
        valid = [each for each in ratings if not self.why_excluded(each)]
        best = {(each.interaction, each.target, each.part): each.rank for each in sorted(valid, key=lambda o: o.rank)}
        return [each for each in valid if each.rank == best[each.interaction, each.target, each.part]]

    def _standing_of(self, subject: str, tenant: Tenant) -> Standing:
        """Returns the subject's standing for the narrowest tenant that has one."""
        marks = (self._standings.get(with_tenant(subject, each)) for each in tenant.enclosing())
        return next(filter(None, marks), "normal")
