"""How far each rater is believed: by the operator's word, or by agreement with the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, TypeAlias

from pawl_core._config import Config
from pawl_core._config.agents import SignalsConfig
from pawl_core._records import Feedback, Json
from pawl_core._store.database import CONTROL, Database
from pawl_core._store.judgements import Judgements
from pawl_core._store.opinions import Opinion
from pawl_core._store.subjects import Subjects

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
    ) -> None:
        self.signals = signals or SignalsConfig()
        self._trusted_judges = cache(trusted_judges)
        self._subjects = subjects
        self._standings = standings
        self._weights = {(each.key, each.user): each.weight for each in agreement}

    def standing(self, key: str, user: str | None) -> Standing:
        """Blocking either the key or the user blocks the rater. Trusting a key covers only ratings that name nobody."""
        if not self._standings:
            return "normal"
        of_key = self._standings.get(self._subjects.of("key", key), "normal")
        return self._standings.get(self._subjects.user(user), "normal") if user and of_key != "blocked" else of_key

    def is_trusted(self, opinion: Opinion) -> bool:
        return self.standing(opinion.key, opinion.user) == "trusted"

    def weight(self, opinion: Opinion) -> float:
        return 1.0 if self.is_trusted(opinion) else self._weights.get((opinion.key, opinion.user), 1.0)

    def strength(self, opinion: Opinion) -> float:
        """The weight of its kind of signal."""
        if opinion.source == "judge":
            return self.signals.judge
        return float(getattr(self.signals, opinion.signal)) if opinion.signal else 1

    def objection(self, opinion: Opinion) -> str | None:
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

    def admitted(self, opinions: Iterable[Opinion]) -> list[Opinion]:
        """Without those that another of the same target overrules."""
        sound = [each for each in opinions if not self.objection(each)]
        best = {(each.interaction, each.target, each.part): each.rank for each in sorted(sound, key=lambda o: o.rank)}
        return [each for each in sound if each.rank == best[each.interaction, each.target, each.part]]


class Raters:
    def __init__(self, db: Database, config: Config, subjects: Subjects, judgements: Judgements) -> None:
        self._db = db
        self._config = config
        self._judgements = judgements
        self._subjects = subjects

    def trust(self, agent: str) -> Trust:
        standings = {row["subject"]: row["standing"] for row in self._db.rows("select * from standings")}
        signals = self._config.agents[agent].signals if agent in self._config.agents else None
        trusted_judges = partial(self._judgements.trusted, agent)
        return Trust(self._subjects, standings, self.agreement(agent), signals, trusted_judges)

    def agreement(self, agent: str) -> list[Agreement]:
        sql = 'select key, "user", ratings, weight from agreement where agent = ? order by weight, ratings desc'
        return [Agreement(**row) for row in self._db.rows(sql, [agent])]

    def set_agreement(self, agent: str, raters: Iterable[Agreement], read_at: float) -> None:
        """A user who has been forgotten since `read_at` is left out."""
        rows = [(agent, self._subjects.user(r.user or ""), r.key, r.user, r.ratings, r.weight) for r in raters]
        with self._db.transaction(CONTROL):
            gone = {row["subject"] for row in self._db.rows("select subject from forgotten where at >= ?", [read_at])}
            self._db.write("delete from agreement where agent = ?", [agent])
            kept = [row for row in rows if row[1] not in gone]
            self._db.write_many("insert into agreement values (?, ?, ?, ?, ?, ?)", kept)

    def may_be_trusted(self, feedback: Feedback) -> bool:
        """Where it names nobody, its rater is the user of its conversation, who may not be on record yet."""
        subjects = [self._subjects.user(feedback.user)] if feedback.user else []
        sql = "select 1 from standings where standing = 'trusted'" + " and subject = ?" * len(subjects)
        return bool(self._db.rows(f"{sql} limit 1", subjects))

    def is_known(self, user: str) -> bool:
        tables = ("interactions", "feedback")
        return any(self._db.rows(f'select 1 from {table} where "user" = ? limit 1', [user]) for table in tables)

    def standings(self) -> list[Json]:
        return self._db.rows("select kind, name, standing from standings where name is not null order by kind, name")

    def set_standing(self, kind: Literal["user", "key"], name: str, standing: Standing) -> None:
        """For every agent."""
        subject = self._subjects.of(kind, name)
        if standing == "normal":
            self._db.write("delete from standings where subject = ?", [subject])
        else:
            row = {"subject": subject, "kind": kind, "name": name, "standing": standing}
            self._db.insert("standings", row, replacing="subject")

    def forget(self, user: str) -> None:
        """A block outlives the name, or being forgotten would lift it."""
        subject = self._subjects.user(user)
        self._db.write("delete from agreement where subject = ?", [subject])
        self._db.write("delete from standings where subject = ? and standing != 'blocked'", [subject])
        self._db.write("update standings set name = null where subject = ?", [subject])
