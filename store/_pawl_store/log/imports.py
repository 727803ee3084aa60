"""Which rows have been imported. Their hashes outlive erasure and expiry, so a file cannot bring one back."""

from contextlib import AbstractContextManager

from _pawl_store.db.base import LOG, Database
from _pawl_store.privacy.subjects import Subjects, Tenant, with_tenant


class Imports:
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
