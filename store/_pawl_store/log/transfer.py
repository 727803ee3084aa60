"""What `pawl import` and `pawl export` need of the store."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from _pawl_store.db.base import LOG, Database, Queries, by_age, flagged
from _pawl_store.feedback.quarantines import COVERS
from _pawl_store.privacy.subjects import Subjects, Tenant, with_tenant

_PAGE = 500


class Imports:
    """Which rows have been imported. Their hashes outlive erasure and expiry, so a file cannot bring one back."""

    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects

    def transaction(self) -> AbstractContextManager[None]:
        """Opens a transaction that excludes erasures and other imports, so that a row can be checked and added."""
        return self._db.transaction(LOG)

    def name(self, *facts: str | None) -> str:
        return self._subjects.of("import", *facts)

    def find(self, name: str) -> str | None:
        """Returns the interaction that the row with this hash was imported as."""
        rows = self._db.rows("select interaction from imports where hash = ?", [name])
        return next((row["interaction"] for row in rows), None)

    def mark(self, name: str, interaction_id: str) -> None:
        self._db.insert("imports", {"hash": name, "interaction": interaction_id})

    def agent_of(self, interaction_id: str) -> str | None:
        """Returns None if the interaction no longer exists."""
        rows = self._db.rows("select agent from interactions where id = ?", [interaction_id])
        return next((row["agent"] for row in rows), None)

    def is_forgotten(self, user: str, tenant: Tenant, since: float) -> bool:
        subjects = [with_tenant(self._subjects.user(user), each) for each in tenant.enclosing()]
        rows = self._db.rows_in("select at from forgotten where subject in ({})", subjects)
        return any(row["at"] >= since for row in rows)


@dataclass(frozen=True)
class ExportEntry:
    id: str
    has_feedback: bool


class Exports(Queries):
    def entries(self, agent: str) -> Iterator[ExportEntry]:
        """Yields the agent's interactions, earliest first, by pages so that no read holds up an erasure."""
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
