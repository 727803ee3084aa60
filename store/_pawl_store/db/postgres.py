"""The Postgres back end, for a store that several machines share."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import IdleInTransactionSessionTimeout, ReadOnlySqlTransaction
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from _pawl_core import Json, PawlError, StoreUnavailableError, first_line
from _pawl_store.db.base import Database, Parameters, quoted
from _pawl_store.db.schema import POSTGRES

MAX_CONNECTIONS = 8

_WAIT_SECONDS = 10
# A process that freezes or loses its network inside a transaction must not keep its locks.
_IDLE_IN_TRANSACTION = "30s"


class Postgres(Database):
    def __init__(self, url: str) -> None:
        self._local = threading.local()
        try:
            settings: Json = {"connect_timeout": _WAIT_SECONDS, "application_name": "pawl", **conninfo_to_dict(url)}
        except psycopg.Error:
            # The parser's message would quote the password.
            raise PawlError("store.url: Postgres cannot read this URL") from None
        try:
            # The pool would report only that it timed out, not why.
            psycopg.connect(**settings).close()
        except psycopg.Error as error:
            raise PawlError(f"store.url: {first_line(error)}") from None
        self._pool = ConnectionPool(
            # A pooler such as PgBouncer may give each transaction another server, which has nothing prepared.
            kwargs=settings | {"autocommit": True, "prepare_threshold": None},
            min_size=1,
            max_size=MAX_CONNECTIONS,
            timeout=_WAIT_SECONDS,
            reconnect_timeout=_WAIT_SECONDS,
            configure=_without_jit,
            check=ConnectionPool.check_connection,
            open=True,
        )
        try:
            self._migrate()
        except (psycopg.Error, PawlError) as error:
            self.close()
            raise PawlError(f"store.url: {first_line(error)}") from error

    def _migrate(self) -> None:
        with self.transaction("migrations"):
            self.write("create table if not exists pawl_migrations (name text primary key)")
            for name in POSTGRES.pending([row["name"] for row in self.rows("select name from pawl_migrations")]):
                POSTGRES.apply(name, self.write)
                self.insert("pawl_migrations", {"name": name})

    @contextmanager
    def _cursor(self) -> Iterator[psycopg.Cursor[Json]]:
        """Yields the cursor of this thread's transaction, or else one on a connection from the pool."""
        if cursor := getattr(self._local, "cursor", None):
            yield cursor
            return
        try:
            with self._pool.connection() as connection, connection.cursor(row_factory=dict_row) as cursor:
                yield cursor
        except (psycopg.OperationalError, ReadOnlySqlTransaction, IdleInTransactionSessionTimeout) as error:
            problem = f"refused ({error.diag.message_primary})" if error.sqlstate else "is not answering"
            raise StoreUnavailableError(f"The store {problem}. Check store.url.") from error

    @contextmanager
    def transaction(self, lock: str | None = None, *, sharing: str | None = None) -> Iterator[None]:
        outer = getattr(self._local, "cursor", None)
        with self._cursor() as cursor, cursor.connection.transaction():
            self._local.cursor = cursor
            try:
                if not outer:
                    cursor.execute(f"set local idle_in_transaction_session_timeout = '{_IDLE_IN_TRANSACTION}'")
                for name, function in ((lock, "pg_advisory_xact_lock"), (sharing, "pg_advisory_xact_lock_shared")):
                    if name:
                        cursor.execute(f"select {function}(hashtextextended(%s, 0))", [f"pawl {name}"])
                yield
            finally:
                self._local.cursor = outer

    def rows(self, sql: str, parameters: Parameters = ()) -> list[Json]:
        with self._cursor() as cursor:
            rows = cursor.execute(_for_psycopg(sql), _escaped(parameters)).fetchall()
        return [{column: _unescape(value) for column, value in row.items()} for row in rows]

    def write(self, sql: str, parameters: Parameters = ()) -> int:
        with self._cursor() as cursor:
            return cursor.execute(_for_psycopg(sql), _escaped(parameters)).rowcount

    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self._cursor() as cursor:
            cursor.executemany(_for_psycopg(sql), map(_escaped, rows))

    def now(self) -> float:
        return float(self.rows("select extract(epoch from clock_timestamp()) as now")[0]["now"])

    def scrub(self, *, full: bool = False) -> None:
        """Does nothing: dead rows, the write-ahead log and backups are left to the server."""

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.transaction():
            self.write("set transaction isolation level repeatable read")
            yield

    def scan(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        with self.transaction(), self._cursor() as outer, outer.connection.cursor(name="scan") as cursor:
            for row in cursor.execute(f"select {quoted(columns)} from {table}"):
                yield list(map(_unescape, row))

    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
        with self._cursor() as cursor:
            with cursor.copy(f"copy {table} ({quoted(columns)}) from stdin") as copy:
                for row in rows:
                    copy.write_row(list(map(_escape, row)))
            count = cursor.rowcount
            if "serial" in columns:
                cursor.execute(f"select setval(pg_get_serial_sequence('{table}', 'serial'), max(serial)) from {table}")
            return count

    def close(self) -> None:
        self._pool.close()


def _without_jit(connection: psycopg.Connection) -> None:
    """Postgres overestimates the queries for ratings, and would compile each for ten times as long as it runs."""
    connection.execute("set jit = off")


@lru_cache(maxsize=512)
def _for_psycopg(sql: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", sql.replace("?", "%s"))


def _escaped(parameters: Parameters) -> Parameters:
    if isinstance(parameters, dict):
        return {name: _escape(value) for name, value in parameters.items()}
    return list(map(_escape, parameters))


def _escape(value: Any) -> Any:
    """Postgres text cannot hold NUL, and users' text can. U+0001 escapes it, and itself."""
    return str(value).replace("\x01", "\x011").replace("\0", "\x010") if isinstance(value, str) else value


def _unescape(value: Any) -> Any:
    return value.replace("\x010", "\0").replace("\x011", "\x01") if isinstance(value, str) else value
