"""How far each rater is believed: by the operator's word, or by agreement with the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from _pawl_core.config import SignalsConfig
from _pawl_store.feedback.ratings import Rating
from _pawl_store.privacy.subjects import Subjects, Tenant, within

Standing: TypeAlias = Literal["trusted", "blocked", "normal"]


@dataclass(frozen=True)
class Agreement:
    key: str
    # None: all of the key's ratings that name nobody.
    user: str | None
    ratings: int
    weight: float


class Trust:
    """As it stood when it was read."""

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
        of_key = self._mark(self._subjects.of("key", key), Tenant(self._agent))
        if not user or of_key == "blocked":
            return of_key
        return self._mark(self._subjects.user(user), Tenant(self._agent, key))

    def is_trusted(self, opinion: Rating) -> bool:
        return self.standing(opinion.key, opinion.user) == "trusted"

    def weight(self, opinion: Rating) -> float:
        return 1.0 if self.is_trusted(opinion) else self._weights.get((opinion.key, opinion.user), 1.0)

    def strength(self, opinion: Rating) -> float:
        """The weight of its kind of signal."""
        if opinion.source == "judge":
            return self.signals.judge
        return float(getattr(self.signals, opinion.signal)) if opinion.signal else 1

    def objection(self, opinion: Rating) -> str | None:
        """Why it counts for nothing, in learning and in decisions."""
        if self.standing(opinion.key, opinion.user) == "blocked":
            return "its rater is blocked"
        if not self.strength(opinion):
            return f"signals.{'judge' if opinion.source == 'judge' else opinion.signal} is off"
        if opinion.source == "judge" and opinion.signal not in self._trusted_judges():
            return "its judge disagrees with the users, or the judge or the rubric has changed"
        if opinion.quarantine:
            return f"it is in the quarantine {opinion.quarantine}"
        return "the engine or a tool's server was down" if opinion.outage else None

    def admitted(self, opinions: Iterable[Rating]) -> list[Rating]:
        """Without those that another of the same target overrules."""
        sound = [each for each in opinions if not self.objection(each)]
        best = {(each.interaction, each.target, each.part): each.rank for each in sorted(sound, key=lambda o: o.rank)}
        return [each for each in sound if each.rank == best[each.interaction, each.target, each.part]]

    def _mark(self, subject: str, tenant: Tenant) -> Standing:
        """The narrowest that applies."""
        marks = (self._standings.get(within(subject, each)) for each in tenant.and_wider())
        return next(filter(None, marks), "normal")
