"""Raters' current opinions."""

from collections.abc import Collection
from dataclasses import fields, replace
from operator import attrgetter

import orjson

from _pawl_core import Feedback, Json
from _pawl_store.db.base import LOG, Database, Parameters, decoded, quoted
from _pawl_store.feedback.ratings import SEARCHED
from _pawl_store.privacy.subjects import Subjects

_COLUMNS = ", ".join(f"feedback.{quoted([field.name])}" for field in fields(Feedback))
_SAME_OPINION = """
    target = :target and part = :part and key = :key and coalesce("user", '') = coalesce(:user, '')
    and source = :source and coalesce(signal, '') = coalesce(:signal, '')
"""
_RATER_AND_TARGET = ("target", "part", "key", "user", "source", "signal")
_whose = attrgetter(*_RATER_AND_TARGET)


class FeedbackLog:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects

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
                if feedback.copied_from:
                    own = f"interaction = :interaction and {_SAME_OPINION}"
                    self._db.write(f"update feedback set copied_from = :copied_from where {own}", row)
                return None
            self._delete(feedback, earlier)
            self._db.insert("feedback", row)
            sql = f"select serial from feedback where interaction = :interaction and {_SAME_OPINION}"
            return int(self._db.rows(sql, row)[0]["serial"])

    def amend(self, posted: Feedback, earlier: Collection[str] = ()) -> tuple[Feedback, int | None]:
        """As `put`, but what `posted` does not name stays as it was. Returns the whole opinion too."""
        with self._db.transaction(posted.interaction):
            stored = (each for interaction in (posted.interaction, *earlier) for each in self.of(interaction))
            whole = _merged(posted, next((each for each in stored if _whose(each) == _whose(posted)), None))
            if whole.approval is None and whole.comment is None:
                self._delete(whole, earlier)
                self._remember_rater(whole.interaction, whole.user)
                return whole, None
            return whole, self.put(whole, earlier)

    def take_back(self, interaction_id: str, key: str, user: str | None, copied_from: str | None) -> list[int]:
        """All that the rater posted of it, or else their copies from that system. Returns the serial numbers.

        What others said is new to the learner again.
        """
        with self._db.transaction(interaction_id):
            serials = [
                serial
                for serial, each in self.by_serial(interaction_id).items()
                if (each.key, each.user) == (key, user) and (each.source == "user" or each.signal == "outcome")
                if copied_from in (None, each.copied_from)
            ]
            if self._db.write_in("delete from feedback where serial in ({})", serials):
                self._db.write("update feedback set run = null where interaction = ?", [interaction_id])
                self._db.write("delete from outcomes where interaction = ?", [interaction_id])
                self._remember_rater(interaction_id, user)
        return serials

    def copies(self, key: str, system: str) -> list[Json]:
        sql = """
            select distinct id, external_id, feedback."user" from feedback join interactions on id = interaction
            where feedback.key = ? and copied_from = ?
        """
        return self._db.rows(sql, [key, system])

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

    def latest_amendments(self, agent: str, limit: int) -> list[Feedback]:
        """Those with a correction or a retry. One that names nobody gets the user of its conversation."""
        sql = """
            feedback cross join interactions where id = interaction and agent = ? and not opted_out
            and (correction != 'null' or retry != 'null') and serial > (select max(serial) from feedback) - ?
            order by serial desc limit ?
        """
        columns = _COLUMNS.replace('feedback."user"', 'coalesce(feedback."user", interactions."user") as "user"')
        return list(self._find(sql, [agent, SEARCHED, limit], columns).values())

    def note(self, serial: int, tone: float | None, retry: Json | None) -> None:
        self._db.write("update feedback set tone = ?, retry = ? where serial = ?", [tone, _json(retry), serial])

    def _remember_rater(self, interaction_id: str, user: str | None) -> None:
        """By a hash, so that their erasure still finds the versions that learned from what they took back."""
        if user:
            sql = "insert into expired values (?, ?) on conflict do nothing"
            self._db.write(sql, [self._subjects.user(user), interaction_id])

    def _delete(self, feedback: Feedback, earlier: Collection[str]) -> None:
        for each in (*earlier, feedback.interaction):
            sql = f"delete from feedback where interaction = :of and {_SAME_OPINION}"
            self._db.write(sql, {name: getattr(feedback, name) for name in _RATER_AND_TARGET} | {"of": each})

    def _find(self, source: str, parameters: Parameters, columns: str = _COLUMNS) -> dict[int, Feedback]:
        rows = self._db.rows(f"select serial, {columns} from {source}", parameters)
        return {row.pop("serial"): Feedback(**decoded(row, "correction", "retry")) for row in rows}


def _merged(posted: Feedback, last: Feedback | None) -> Feedback:
    """Empty text takes a comment or a correction back. So does liking the reply for a correction, and the reverse."""
    whole = posted
    if last:
        is_rated = posted.rating is not None or posted.score is not None
        if not (is_rated or (posted.correction and _is_liked(last))):
            whole = replace(whole, rating=last.rating, score=last.score)
        if posted.correction is None and not _is_liked(posted):
            whole = replace(whole, correction=last.correction)
        if posted.comment is None:
            whole = replace(whole, comment=last.comment)
        if not (is_rated or posted.correction) and last.approval is not None:
            # Or a comment would carry a verdict from before a rule changed to after it.
            whole = replace(whole, created=last.created)
    return replace(whole, comment=whole.comment or None, correction=whole.correction or None)


def _is_liked(feedback: Feedback) -> bool:
    return feedback.rating == "up" if feedback.score is None else feedback.score > 0.5


def _json(value: object) -> str:
    return orjson.dumps(value).decode()
