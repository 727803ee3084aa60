"""SQLite connections and transactions."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import sqlite_utils
from filelock import FileLock

from pawl_core._errors import PawlError
from pawl_core._records import Json
from pawl_core._store.migrations import migrate

_BUSY_SECONDS = 30


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "pawl.db"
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
            self._connections.append(connection)
            self._local.db = sqlite_utils.Database(connection, execute_plugins=False)
        db: sqlite_utils.Database = self._local.db
        return db

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Takes the write lock at once, so that what is read inside still holds at the commit. May be nested."""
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

    def rows(self, sql: str, parameters: Sequence[Any] | Json = ()) -> list[Json]:
        return list(self._db.query(sql, parameters))

    def write(self, sql: str, parameters: Sequence[Any] | Json = ()) -> int:
        """Returns how many rows changed."""
        with self.transaction():
            return self._db.execute(sql, parameters).rowcount

    def insert(self, table: str, row: Json) -> None:
        """Lists, dicts and records are stored as JSON."""
        plain = str | bytes | int | float | None
        values = [value if isinstance(value, plain) else orjson.dumps(value).decode() for value in row.values()]
        self.write(f"insert into {table} ({', '.join(row)}) values ({', '.join('?' * len(row))})", values)

    def close(self) -> None:
        with self._writing:
            for connection in self._connections:
                connection.close()


def decoded(row: Json, *columns: str) -> Json:
    return row | {column: orjson.loads(row[column]) for column in columns}
