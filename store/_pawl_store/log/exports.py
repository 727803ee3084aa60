"""Walks an agent's whole log, a page at a time, so that no read is long enough to hold up an erasure."""

from collections.abc import Iterator
from dataclasses import dataclass

from _pawl_store.db.base import Database, by_age, flagged
from _pawl_store.feedback.quarantines import COVERS

_PAGE = 500


@dataclass(frozen=True)
class ExportEntry:
    id: str
    has_feedback: bool


class Exports:
    def __init__(self, db: Database) -> None:
        self._db = db

    def entries(self, agent: str) -> Iterator[ExportEntry]:
        """Yields the agent's interactions, earliest first."""
        sql = f"""
            select id, exists (select 1 from feedback where interaction = id) as has_feedback from interactions
            where agent = :agent and {by_age("id")} > {by_age(":after")} order by {by_age("id")} limit :limit
        """
        after = ""
        while rows := self._db.rows(sql, {"agent": agent, "after": after, "limit": _PAGE}):
            yield from (ExportEntry(**flagged(row, "has_feedback")) for row in rows)
            after = rows[-1]["id"]

    def is_quarantined(self, interaction_id: str) -> bool:
        """Returns whether a quarantine covers any feedback on it, or would do so if it had some."""
        sql = f"""
            select 1 from interactions left join feedback on feedback.interaction = interactions.id
            cross join quarantines as rule where interactions.id = ? and {COVERS} limit 1
        """
        return bool(self._db.rows(sql, [interaction_id]))
