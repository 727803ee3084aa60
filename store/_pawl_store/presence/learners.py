"""The learners that are running, and what each is doing. This is for display: leases decide who trains."""

from dataclasses import dataclass

import orjson

from _pawl_store.db.base import PRESENT, Database


@dataclass(frozen=True)
class LearnerPresence:
    id: str
    agents: list[str]
    # When its schedule next looks for work.
    due: float | None = None
    run: str | None = None
    activity: str | None = None
    # How far the activity is, from 0 to 1.
    progress: float | None = None


class Learners:
    def __init__(self, db: Database) -> None:
        self._db = db

    def announce(self, presence: LearnerPresence, seconds: float) -> None:
        with self._db.transaction():
            self._db.write(f"delete from learners where not ({PRESENT})", {"now": (now := self._db.now())})
            row = {"id": presence.id, "expires": now + seconds, "occupation": presence}
            self._db.insert("learners", row, replacing="id")

    def of(self, agent: str) -> list[LearnerPresence]:
        rows = self._db.rows(f"select occupation from learners where {PRESENT} order by id", {"now": self._db.now()})
        present = [LearnerPresence(**orjson.loads(row["occupation"])) for row in rows]
        return [each for each in present if agent in each.agents]

    def leave(self, learner_id: str) -> None:
        self._db.write("delete from learners where id = ?", [learner_id])
