"""The store on one machine."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlite_utils
from filelock import FileLock

from pawl_core._errors import PawlError
from pawl_core._records import Json
from pawl_core._store.database import Database, Parameters
from pawl_core._store.sqlite_migrations import migrate

FILE = "pawl.db"

_BUSY_SECONDS = 30
# Rewriting the file holds up every writer. At this size it takes a few seconds.
_MAX_REWRITTEN_BYTES = 2**28


class Sqlite(Database):
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._local = threading.local()
        self._connections: list[sqlite3.Connection] = []
        # Threads queue here, rather than in SQLite's busy handler, which sleeps and polls.
        self._writing = threading.RLock()
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(folder / "migrate.lock"):
                self._db.enable_wal()
                migrate(self._db)
        except (OSError, sqlite3.Error) as error:
            raise PawlError(f"data_dir: cannot open {self._path}: {error}") from error

    @property
    def _db(self) -> sqlite_utils.Database:
        if not hasattr(self._local, "db"):
            connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, check_same_thread=False)
            connection.execute("pragma secure_delete = on")
            self._connections.append(connection)
            self._local.db = sqlite_utils.Database(connection, execute_plugins=False)
        db: sqlite_utils.Database = self._local.db
        return db

    @contextmanager
    def transaction(self, lock: str | None = None, *, sharing: str | None = None) -> Iterator[None]:
        """SQLite's one write lock stands for every named one, so it is taken at once."""
        with self._writing:
            db = self._db
            if db.conn.in_transaction:
                yield
                return
            db.execute("begin immediate")
            try:
                yield
                db.commit()
            finally:
                db.rollback()

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Json]:
        return list(self._db.query(sql, parameters))

    def write(self, sql: str, parameters: Parameters = ()) -> int:
        with self.transaction():
            return self._db.execute(sql, parameters).rowcount

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self._db.conn.executemany(sql, rows)

    def now(self) -> float:
        return time.time()

    def scrub(self) -> None:
        """Deleted rows are zeroed, but copies stay in the write-ahead log, and in pages that the rows once left."""
        with self._writing:
            if self._path.stat().st_size <= _MAX_REWRITTEN_BYTES:
                self._db.vacuum()
            if self._db.execute("pragma wal_checkpoint(truncate)").fetchone()[0]:
                raise PawlError(f"the data is deleted, but a long read keeps a copy in {FILE}-wal; try again")

    def tables(self) -> dict[str, list[str]]:
        """The columns of each table that holds Pawl's data."""
        tables = [table for table in self._db.tables if "sqlite_" not in table.name]
        return {table.name: list(table.columns_dict) for table in tables}

    def scan(self, table: str) -> Iterable[Sequence[Any]]:
        return self._db.execute(f"select * from {table}")

    def close(self) -> None:
        with self._writing:
            for connection in self._connections:
                connection.close()
