"""Feedback as it was posted or inferred. A rater has at most one row for each target, source and signal."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from operator import attrgetter

from _pawl_core import Feedback, Json
from _pawl_store.db.base import LOG, Database, Parameters, as_json, decoded, quoted
from _pawl_store.feedback.ratings import IS_CORRECTED, MAX_SCANNED_RATINGS
from _pawl_store.privacy.ledger import Ledger
from _pawl_store.privacy.subjects import Subjects

_COLUMNS = ", ".join(f"feedback.{quoted([field.name])}" for field in fields(Feedback))
_SAME_RATER_AND_TARGET = """
    target = :target and part = :part and key = :key and coalesce("user", '') = coalesce(:user, '')
    and source = :source and coalesce(signal, '') = coalesce(:signal, '')
"""
_RATER_AND_TARGET = ("target", "part", "key", "user", "source", "signal")
_rater_and_target = attrgetter(*_RATER_AND_TARGET)


class FeedbackLog:
    def __init__(self, db: Database, subjects: Subjects, ledger: Ledger) -> None:
        self._db = db
        self._ledger = ledger
        self._subjects = subjects

    def put(self, feedback: Feedback, earlier: Collection[str] = ()) -> int | None:
        """Replaces the rater's previous feedback on this target, and queues it for training.

        Returns its serial number, or None if it only repeats what is stored. The interaction need not be logged yet:
        a reply can be rated while it streams. Feedback on a conversation is stored with its latest interaction, so
        the row to replace may belong to any of the `earlier` interactions.
        """
        row = vars(feedback) | {name: as_json(getattr(feedback, name)) for name in ("correction", "retry")}
        # Under the lock, one interaction's feedback is committed in the order of its serial numbers.
        with self._db.transaction(feedback.interaction):
            if feedback in [replace(each, created=feedback.created) for each in self.of(feedback.interaction)]:
                if feedback.copied_from:
                    own = f"interaction = :interaction and {_SAME_RATER_AND_TARGET}"
                    self._db.write(f"update feedback set copied_from = :copied_from where {own}", row)
                return None
            self._delete(feedback, earlier)
            self._db.insert("feedback", row)
            sql = f"select serial from feedback where interaction = :interaction and {_SAME_RATER_AND_TARGET}"
            return int(self._db.rows(sql, row)[0]["serial"])

    def amend(self, posted: Feedback, earlier: Collection[str] = ()) -> tuple[Feedback, int | None]:
        """Like `put`, but fields that `posted` leaves out keep their values. Also returns the merged feedback."""
        with self._db.transaction(posted.interaction):
            stored = (each for interaction in (posted.interaction, *earlier) for each in self.of(interaction))
            merged = _merged(
                posted, next((each for each in stored if _rater_and_target(each) == _rater_and_target(posted)), None)
            )
            if merged.approval is None and merged.comment is None:
                self._delete(merged, earlier)
                self._remember_rater(merged.interaction, merged.user)
                return merged, None
            return merged, self.put(merged, earlier)

    def prefer(self, chosen: Feedback, others: Collection[str]) -> bool:
        """Stores a pair for each of the `others`, in place of the rater's earlier choices among these replies.

        Returns whether any pair is new.
        """
        with ExitStack() as locks:
            # In one order, so that two opposite choices cannot wait for each other.
            for each in (named := sorted({chosen.interaction, *others})):
                locks.enter_context(self._db.transaction(each))
            for each in others:
                self.withdraw(each, chosen.key, chosen.user, lambda own: own.target == "pair" and own.part in named)
            pairs = [replace(chosen, target="pair", part=each, signal="preference") for each in others]
            return [self.put(each) for each in pairs] != [None] * len(pairs)

    def withdraw(
        self, interaction_id: str, key: str, user: str | None, only: Callable[[Feedback], bool] | None = None
    ) -> list[int]:
        """Deletes what the rater posted of a reply, or `only` some of it. Returns the serial numbers."""

        def is_meant(each: Feedback) -> bool:
            is_posted = each.source == "user" or each.signal == "outcome"
            return is_posted and (each.key, each.user) == (key, user) and (only is None or only(each))

        withdrawn = self._withdraw(interaction_id, is_meant)
        for each in withdrawn.values():
            self._ledger.add("withdrawn", interaction_id, self._hash(each), time.time())
        return list(withdrawn)

    def replay_withdrawal(self, interaction_id: str, hashed: str, at: float) -> list[int]:
        """Repeats a withdrawal from the ledger. What the rater has posted since then stays."""
        return list(self._withdraw(interaction_id, lambda each: self._hash(each) == hashed and each.created <= at))

    def _withdraw(self, interaction_id: str, is_meant: Callable[[Feedback], bool]) -> dict[int, Feedback]:
        with self._db.transaction(interaction_id):
            found = {serial: each for serial, each in self.by_serial(interaction_id).items() if is_meant(each)}
            withdraw_feedback(self._db, dict.fromkeys(found, interaction_id))
            for each in found.values():
                self._remember_rater(interaction_id, each.user)
        return found

    def _hash(self, feedback: Feedback) -> str:
        return self._subjects.of("feedback", *(each or "" for each in _rater_and_target(feedback)))

    def copies(self, key: str, system: str) -> list[Json]:
        sql = """
            select distinct id, external_id, feedback."user" from feedback join interactions on id = interaction
            where feedback.key = ? and copied_from = ?
        """
        return self._db.rows(sql, [key, system])

    def infer(self, feedback: Feedback) -> None:
        """Stores the learner's inferred feedback, unless the interaction has just been erased."""
        with self._db.transaction(sharing=LOG):
            if self._db.rows("select 1 from interactions where id = ?", [feedback.interaction]):
                self.put(feedback)

    def of(self, interaction_id: str) -> list[Feedback]:
        return list(self.by_serial(interaction_id).values())

    def by_serial(self, interaction_id: str) -> dict[int, Feedback]:
        return self._find("feedback where interaction = ? order by serial", [interaction_id])

    def remarks(self, serials: Collection[int]) -> dict[int, Feedback]:
        """Returns those of them that have a comment or a correction."""
        condition = "serial in ({}) and (comment != '' or correction != 'null')"
        rows = self._db.rows_in(f"select serial, {_COLUMNS} from feedback where {condition}", serials)
        return {row.pop("serial"): Feedback(**decoded(row, "correction", "retry")) for row in rows}

    def new_comments(self, agent: str, limit: int) -> dict[int, Feedback]:
        """Returns the latest comments that no run has read and that have no correction or retry, by serial number."""
        sql = """
            feedback cross join interactions where id = interaction and run is null and agent = ? and not opted_out
            and comment != '' and correction = 'null' and retry = 'null' order by serial desc limit ?
        """
        return self._find(sql, [agent, limit])

    def latest_corrections(self, agent: str, limit: int) -> list[Feedback]:
        """Returns the latest feedback with a correction or a retry. Its user defaults to the interaction's."""
        sql = f"""
            feedback cross join interactions where id = interaction and agent = ? and not opted_out
            and {IS_CORRECTED} and serial > (select max(serial) from feedback) - ?
            order by serial desc limit ?
        """
        columns = _COLUMNS.replace('feedback."user"', 'coalesce(feedback."user", interactions."user") as "user"')
        return list(self._find(sql, [agent, MAX_SCANNED_RATINGS, limit], columns).values())

    def note(self, serial: int, tone: float | None, retry: Json | None) -> None:
        self._db.write("update feedback set tone = ?, retry = ? where serial = ?", [tone, as_json(retry), serial])

    def thoughts(self, serial: int) -> Json:
        """Returns what the learner has sampled to lead to this feedback's replies, by the learner's own keys."""
        rows = self._db.rows("select thoughts from feedback where serial = ?", [serial])
        return (rows and decoded(rows[0], "thoughts")["thoughts"]) or {}

    def note_thought(self, serial: int, key: str, entry: Json) -> None:
        thoughts = as_json(self.thoughts(serial) | {key: entry})
        self._db.write("update feedback set thoughts = ? where serial = ?", [thoughts, serial])

    def _remember_rater(self, interaction_id: str, user: str | None) -> None:
        """Keeps a hash of the user, so that erasing them still finds versions trained on feedback they deleted."""
        if user:
            sql = "insert into expired values (?, ?) on conflict do nothing"
            self._db.write(sql, [self._subjects.user(user), interaction_id])

    def _delete(self, feedback: Feedback, earlier: Collection[str]) -> None:
        for each in (*earlier, feedback.interaction):
            sql = f"delete from feedback where interaction = :of and {_SAME_RATER_AND_TARGET}"
            self._db.write(sql, {name: getattr(feedback, name) for name in _RATER_AND_TARGET} | {"of": each})

    def _find(self, source: str, parameters: Parameters, columns: str = _COLUMNS) -> dict[int, Feedback]:
        rows = self._db.rows(f"select serial, {columns} from {source}", parameters)
        return {row.pop("serial"): Feedback(**decoded(row, "correction", "retry")) for row in rows}


def withdraw_feedback(db: Database, interaction_by_serial: Mapping[int, str]) -> int:
    """Deletes feedback, and requeues the rest of the feedback on those interactions. Returns how many rows went."""
    interactions = set(interaction_by_serial.values())
    count = db.write_in("delete from feedback where serial in ({})", interaction_by_serial)
    db.write_in("update feedback set run = null where interaction in ({})", interactions)
    db.write_in("delete from outcomes where interaction in ({})", interactions)
    return count


def _merged(posted: Feedback, last: Feedback | None) -> Feedback:
    """Empty text clears a comment or a correction. A like clears an earlier correction, and a correction a like."""
    merged = posted
    if last:
        is_rated = posted.rating is not None or posted.score is not None
        if not (is_rated or (posted.correction and _is_liked(last))):
            merged = replace(merged, rating=last.rating, score=last.score)
        if posted.correction is None and not _is_liked(posted):
            merged = replace(merged, correction=last.correction)
        if posted.comment is None:
            merged = replace(merged, comment=last.comment)
        elif posted.copied_from and not posted.comment and last.comment and not last.copied_from:
            # The other system never had this comment, so it can neither clear it nor later delete it.
            merged = replace(merged, comment=last.comment, copied_from=None)
        if not (is_rated or posted.correction) and last.approval is not None:
            # Otherwise adding a comment would move an old rating past a quarantine's `rated_before`.
            merged = replace(merged, created=last.created)
    return replace(merged, comment=merged.comment or None, correction=merged.correction or None)


def _is_liked(feedback: Feedback) -> bool:
    return feedback.rating == "up" if feedback.score is None else feedback.score > 0.5
