"""Raters' current opinions."""

from dataclasses import fields

import orjson

from pawl_core._records import Feedback
from pawl_core._store.database import Database, decoded

_COLUMNS = ", ".join(field.name for field in fields(Feedback))


class FeedbackLog:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, feedback: Feedback) -> None:
        """Wholly replaces the rater's last opinion of this target, and is new to the learner again.

        The interaction need not be logged yet: a reply can be rated while it streams.
        """
        row = vars(feedback) | {"correction": orjson.dumps(feedback.correction).decode()}
        self._db.write(f"insert or replace into feedback ({_COLUMNS}) values ({', '.join(f':{c}' for c in row)})", row)

    def of(self, interaction_id: str) -> list[Feedback]:
        rows = self._db.rows(f"select {_COLUMNS} from feedback where interaction = ? order by serial", [interaction_id])
        return [Feedback(**decoded(row, "correction")) for row in rows]
