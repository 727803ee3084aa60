"""Raters' current opinions."""

from collections.abc import Collection
from dataclasses import fields, replace

import orjson

from pawl_core._records import Feedback, Json
from pawl_core._store.database import LOG, Database, Parameters, decoded, quoted

_COLUMNS = ", ".join(f"feedback.{quoted([field.name])}" for field in fields(Feedback))
_SAME_OPINION = """
    target = :target and part = :part and key = :key and coalesce("user", '') = coalesce(:user, '')
    and source = :source and coalesce(signal, '') = coalesce(:signal, '')
"""


class FeedbackLog:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, feedback: Feedback, earlier: Collection[str] = ()) -> int | None:
        """Wholly replaces the rater's last opinion of this target, and is new to the learner again.

        Returns its serial number, or None for the same opinion again, which changes nothing. The interaction need not
        be logged yet: a reply can be rated while it streams. An opinion of a conversation is kept with its latest
        interaction, so the last one may be with any of the `earlier`.
        """
        row = vars(feedback) | {name: _json(getattr(feedback, name)) for name in ("correction", "retry")}
        # Under the lock, one interaction's feedback is committed in the order of its serial numbers.
        with self._db.transaction(feedback.interaction):
            if feedback in [replace(each, created=feedback.created) for each in self.of(feedback.interaction)]:
                return None
            for each in (*earlier, feedback.interaction):
                self._db.write(f"delete from feedback where interaction = :of and {_SAME_OPINION}", row | {"of": each})
            self._db.insert("feedback", row)
            sql = f"select serial from feedback where interaction = :interaction and {_SAME_OPINION}"
            return int(self._db.rows(sql, row)[0]["serial"])

    def infer(self, feedback: Feedback) -> None:
        """For the learner, which must not bring back a user whom an erasure has just removed."""
        with self._db.transaction(sharing=LOG):
            if self._db.rows("select 1 from interactions where id = ?", [feedback.interaction]):
                self.put(feedback)

    def of(self, interaction_id: str) -> list[Feedback]:
        return list(self.by_serial(interaction_id).values())

    def by_serial(self, interaction_id: str) -> dict[int, Feedback]:
        return self._find("feedback where interaction = ? order by serial", [interaction_id])

    def new_comments(self, agent: str, limit: int) -> dict[int, Feedback]:
        """The latest that no run has seen, and that have no correction to make them needless."""
        sql = """
            feedback cross join interactions where id = interaction and run is null and agent = ? and not opted_out
            and comment != '' and correction = 'null' and retry = 'null' order by serial desc limit ?
        """
        return self._find(sql, [agent, limit])

    def note(self, serial: int, tone: float | None, retry: Json | None) -> None:
        self._db.write("update feedback set tone = ?, retry = ? where serial = ?", [tone, _json(retry), serial])

    def _find(self, source: str, parameters: Parameters) -> dict[int, Feedback]:
        rows = self._db.rows(f"select serial, {_COLUMNS} from {source}", parameters)
        return {row.pop("serial"): Feedback(**decoded(row, "correction", "retry")) for row in rows}


def _json(value: object) -> str:
    return orjson.dumps(value).decode()
