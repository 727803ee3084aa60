"""Requests that have begun to run tools and have not been answered. One stays if it failed, or its gateway died."""

from pawl_core._records import Json
from pawl_core._store.database import Database

_KEPT_SECONDS = 86_400


class Claims:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, digest: str, interaction_id: str) -> None:
        with self._db.transaction():
            self._db.write("delete from claims where created < ?", [(now := self._db.now()) - _KEPT_SECONDS])
            self._db.insert("claims", {"interaction": interaction_id, "digest": digest, "created": now})

    def latest(self, digest: str) -> Json | None:
        """Its `interaction`, and when it was `created`."""
        return next(iter(self._db.rows("select * from claims where digest = ? order by created desc", [digest])), None)

    def release(self, interaction_id: str) -> None:
        self._db.write("delete from claims where interaction = ?", [interaction_id])
