"""Which rows have been imported. The marks outlive erasure and expiry, so that a file cannot bring a row back."""

from contextlib import AbstractContextManager

from _pawl_store.db.base import LOG, Database
from _pawl_store.privacy.subjects import Subjects, Tenant, within


class Imports:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects

    def transaction(self) -> AbstractContextManager[None]:
        """No erasure or other import comes between a look at the marks and what is written."""
        return self._db.transaction(LOG)

    def name(self, *facts: str | None) -> str:
        return self._subjects.of("import", *facts)

    def find(self, name: str) -> str | None:
        """The id that was given to the row of this name."""
        rows = self._db.rows("select interaction from imports where hash = ?", [name])
        return next((row["interaction"] for row in rows), None)

    def mark(self, name: str, interaction_id: str) -> None:
        self._db.insert("imports", {"hash": name, "interaction": interaction_id})

    def agent_of(self, interaction_id: str) -> str | None:
        """None where it is gone."""
        rows = self._db.rows("select agent from interactions where id = ?", [interaction_id])
        return next((row["agent"] for row in rows), None)

    def is_forgotten(self, user: str, tenant: Tenant, since: float) -> bool:
        subjects = [within(self._subjects.user(user), each) for each in tenant.and_wider()]
        rows = self._db.rows_in("select at from forgotten where subject in ({})", subjects)
        return any(row["at"] >= since for row in rows)
