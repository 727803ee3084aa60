"""Raters' current opinions."""

from dataclasses import fields, replace

import orjson

from pawl_core._records import Feedback
from pawl_core._store.database import Database, decoded, quoted

_COLUMNS = quoted(field.name for field in fields(Feedback))


class FeedbackLog:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, feedback: Feedback) -> None:
        """Wholly replaces the rater's last opinion of this target, and is new to the learner again.

        The same opinion again changes nothing. The interaction need not be logged yet: a reply can be rated while it
        streams.
        """
        row = vars(feedback) | {"correction": orjson.dumps(feedback.correction).decode()}
        # Under the lock, one interaction's feedback is committed in the order of its serial numbers.
        with self._db.transaction(feedback.interaction):
            if feedback in [replace(each, created=feedback.created) for each in self.of(feedback.interaction)]:
                return
            self._db.write(
                """delete from feedback where interaction = :interaction and target = :target and part = :part
                and key = :key and coalesce("user", '') = coalesce(:user, '') and source = :source""",
                row,
            )
            self._db.insert("feedback", row)

    def of(self, interaction_id: str) -> list[Feedback]:
        rows = self._db.rows(f"select {_COLUMNS} from feedback where interaction = ? order by serial", [interaction_id])
        return [Feedback(**decoded(row, "correction")) for row in rows]
