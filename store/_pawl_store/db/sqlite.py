"""The SQLite back end, for a store on one machine."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import sqlite_utils
from filelock import FileLock

from _pawl_core import Json, PawlError, StoreUnavailableError
from _pawl_store.db.base import Database, Parameters, SqlRow, quoted
from _pawl_store.db.schema import SQLITE

SQLITE_FILE = "pawl.db"

_BUSY_SECONDS = 30
# A vacuum blocks every writer: for a third of a second at the first size, and for a few seconds at the second.
REWRITTEN_AT_ONCE_BYTES, MAX_REWRITTEN_BYTES = 2**24, 2**28
_MAX_ROWS_PER_INSERT = 256
_PRAGMAS = (
    "secure_delete = on",
    # A commit is flushed to the disk before it returns, so it outlives a power cut too.
    "synchronous = full",
    # Busy pages are then copied out of the write-ahead log once for many commits.
    "wal_autocheckpoint = 8000",
    "journal_size_limit = 67108864",
    "temp_store = memory",
    "cache_size = -8000",
)
_MARK_SCRUBBED = "delete from settings where name = 'unscrubbed_since'"
_OUTAGES = {
    sqlite3.SQLITE_FULL: "Free some space on the disk of data_dir.",
    sqlite3.SQLITE_IOERR: "Check the disk of data_dir, and its free space.",
    sqlite3.SQLITE_CANTOPEN: "Check that data_dir is there, and that its disk has space.",
    sqlite3.SQLITE_READONLY: "Check that data_dir is there, and can be written.",
    sqlite3.SQLITE_BUSY: "Another program has been writing to it for too long.",
    sqlite3.SQLITE_CORRUPT: "Restore a backup.",
    sqlite3.SQLITE_NOTADB: "Restore a backup.",
}

# These change no value. They save sqlite3 a slow search for an adapter each time that it binds one of these types.
sqlite3.register_adapter(bytes, bytes)
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(type(None), {None: None}.get)


class Sqlite(Database):
    def __init__(self, folder: Path) -> None:
        self._path = folder / SQLITE_FILE
        self._local = threading.local()
        self._connections: list[tuple[threading.Thread, sqlite3.Connection]] = []
        # Threads queue here, rather than in SQLite's busy handler, which sleeps and polls.
        self._writing = threading.RLock()
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            _make_private(self._path)
            with FileLock(folder / "migrate.lock"):
                db = sqlite_utils.Database(self._connection, execute_plugins=False)
                db.enable_wal()
                _migrate(db)
        except (OSError, sqlite3.Error) as error:
            self.close()
            raise PawlError(f"data_dir: cannot open {self._path}: {error}") from error
        except PawlError as error:
            self.close()
            raise PawlError(f"data_dir: {error}") from error

    @property
    def _connection(self) -> sqlite3.Connection:
        if (connection := getattr(self._local, "connection", None)) is None:
            connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, check_same_thread=False)
            self._connections.append((threading.current_thread(), connection))
            for pragma in _PRAGMAS:
                connection.execute(f"pragma {pragma}")
            self._local.connection = connection
            self._close_connections_of_dead_threads()
        return connection

    @contextmanager
    def transaction(self, lock: str | None = None, *, sharing: str | None = None) -> Iterator[None]:
        """SQLite has a single write lock, which serves for every named lock and is taken up front."""
        with self._writing, self._transaction("immediate"):
            yield

    def snapshot(self) -> AbstractContextManager[None]:
        return self._transaction("deferred")

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Json]:
        with _reporting_outages():
            cursor = self._connection.execute(sql, parameters)
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor]

    def write(self, sql: str, parameters: Parameters = ()) -> int:
        with self.transaction():
            return self._connection.execute(sql, parameters).rowcount

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self._connection.executemany(sql, rows)

    def now(self) -> float:
        return time.time()

    def scrub(self, *, full: bool = False) -> None:
        """Deleted rows are zeroed, but copies stay in the write-ahead log, and in pages they were moved from."""
        with self._writing, _reporting_outages():
            size = self._path.stat().st_size
            if size <= (MAX_REWRITTEN_BYTES if full else REWRITTEN_AT_ONCE_BYTES):
                self._rewrite()
            elif size <= MAX_REWRITTEN_BYTES:
                self.write("insert or ignore into settings values ('unscrubbed_since', ?)", [b"%d" % self.now()])
            else:
                self.write(_MARK_SCRUBBED)
            if self._connection.execute("pragma wal_checkpoint(truncate)").fetchone()[0]:
                raise PawlError(f"the data is deleted, but a long read keeps a copy in {SQLITE_FILE}-wal; try again")

    def unscrubbed_since(self) -> float | None:
        rows = self.rows("select value from settings where name = 'unscrubbed_since'")
        return float(rows[0]["value"]) if rows else None

    def tables(self) -> dict[str, list[str]]:
        """Returns the columns of each table that holds Pawl's data."""
        tables = sqlite_utils.Database(self._connection, execute_plugins=False).tables
        return {table.name: list(table.columns_dict) for table in tables if "sqlite_" not in table.name}

    def scan(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        with _reporting_outages():
            yield from self._connection.execute(f"select {quoted(columns)} from {table}")

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
        sql = f"insert into {table} ({quoted(columns)}) values ({', '.join('?' * len(columns))})"
        with self.transaction():
            return self._connection.executemany(sql, rows).rowcount

    def close(self) -> None:
        with self._writing:
            for _, connection in self._connections:
                connection.close()

    def _rewrite(self) -> None:
        # Otherwise the vacuum would build its whole copy in memory.
        self._connection.execute("pragma temp_store = file")
        try:
            self._connection.execute("vacuum")
        finally:
            self._connection.execute("pragma temp_store = memory")
        self.write(_MARK_SCRUBBED)

    def _insert_rows(self, sql: str, placeholders: str, rows: Sequence[SqlRow]) -> None:
        """Inserts many rows with each statement, since every statement has to take the GIL again."""
        # A failure rolls the whole transaction back, so `or fail` can spare SQLite its statement journal.
        sql = sql.replace("insert", "insert or fail", 1)
        with self.transaction():
            while rows:
                # A power of two, so that a few prepared statements serve groups of every size.
                count = min(1 << len(rows).bit_length() - 1, _MAX_ROWS_PER_INSERT)
                some, rows = rows[:count], rows[count:]
                self._connection.execute(sql.format(", ".join([placeholders] * count)), list(chain.from_iterable(some)))

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[None]:
        with _reporting_outages():
            if (connection := self._connection).in_transaction:
                yield
                return
            connection.execute(f"begin {mode}")
            try:
                yield
                connection.commit()
            finally:
                connection.rollback()

    def _close_connections_of_dead_threads(self) -> None:
        for pair in [pair for pair in self._connections if not pair[0].is_alive()]:
            with suppress(ValueError):  # Another thread came first.
                self._connections.remove(pair)
                pair[1].close()


def _migrate(db: sqlite_utils.Database) -> None:
    migrations = sqlite_utils.Migrations("pawl")
    for name in SQLITE.pending([each.name for each in migrations.applied(db)]):

        @migrations(name=name)
        def run(db: sqlite_utils.Database, name: str = name) -> None:
            SQLITE.apply(name, db.execute)

    migrations.apply(db)


@contextmanager
def _reporting_outages() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if advice := _OUTAGES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise StoreUnavailableError(f"The store cannot be used ({error}). {advice}") from error
        raise


def _make_private(database: Path) -> None:
    """Lets only the owner read the database, whatever the folder's mode. SQLite gives new side files the same mode."""
    # Only if it is new: closing a descriptor of the file would drop this process's locks on it.
    with suppress(FileExistsError):
        database.touch(0o600, exist_ok=False)
    for ending in ("", "-wal", "-shm"):
        # Where another user owns it, the mode is theirs to choose.
        with suppress(FileNotFoundError, PermissionError):
            if (mode := (file := Path(f"{database}{ending}")).stat().st_mode) & 0o077:
                file.chmod(mode & 0o700)
