"""The interface to a database. Queries use SQL that both SQLite and Postgres accept, with `?` or `:name` values."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import orjson

from _pawl_core import COMPLETION_PREFIX, RESPONSE_PREFIX, Json

Parameters: TypeAlias = Sequence[Any] | Json
SqlRow: TypeAlias = Sequence[Any]
T = TypeVar("T")

# The lock for versions, runs and the training queue. They change seldom, and often together.
CONTROL = "control"
# Log writers share this lock. An erasure takes it exclusively, so that it never deletes a link that is being reused.
LOG = "log"

# SQL: whether a process's heartbeat is valid at `:now`. One that expires far ahead predates a backward clock step.
PRESENT = "expires > :now and expires <= :now + 60"

_VALUES_PER_QUERY = 500
_PLAIN = (str, type(None), int, bytes, float)


class Database(ABC):
    @abstractmethod
    def transaction(self, lock: str | None = None, *, sharing: str | None = None) -> AbstractContextManager[None]:
        """Transactions that name the same lock run one after another, unless both only share it. They may be nested."""

    @abstractmethod
    def rows(self, sql: str, parameters: Parameters = ()) -> list[Json]: ...

    @abstractmethod
    def write(self, sql: str, parameters: Parameters = ()) -> int:
        """Returns how many rows changed."""

    @abstractmethod
    def write_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def now(self) -> float:
        """Returns Unix seconds on the database's clock, so that leases do not depend on machines agreeing."""

    @abstractmethod
    def scrub(self, *, full: bool = False) -> None:
        """Removes traces of deleted rows from the database's files. Only a `full` scrub may block writers for long."""

    def unscrubbed_since(self) -> float | None:
        """Returns the time since which a full scrub has been due, if one is."""
        return None

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Gives this thread's reads a consistent snapshot, without blocking writers."""

    @abstractmethod
    def scan(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        """Streams all of a table's rows."""

    @abstractmethod
    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
        """Adds rows in bulk, and returns how many."""

    @abstractmethod
    def close(self) -> None: ...

    def rows_in(self, sql: str, values: Iterable[Any]) -> list[Json]:
        """Runs a query that has `in ({})` for the values, on a few hundred of them at a time."""
        return [row for some in _batches(values) for row in self.rows(sql.format(_placeholders(some)), some)]

    def write_in(self, sql: str, values: Iterable[Any]) -> int:
        return sum(self.write(sql.format(_placeholders(some)), some) for some in _batches(values))

    def insert(self, table: str, row: Json, *, replacing: str | None = None) -> None:
        """Lists, dicts and records are stored as JSON. With `replacing`, it is an upsert on that column."""
        values = [value if isinstance(value, _PLAIN) else as_json(value) for value in row.values()]
        sql = f"insert into {table} ({quoted(row)}) values ({_placeholders(values)})"
        if replacing:
            updates = ", ".join(f'"{column}" = excluded."{column}"' for column in row)
            sql += f" on conflict ({replacing}) do update set {updates}"
        self.write(sql, values)

    def insert_many(
        self, table: str, columns: Sequence[str], rows: Sequence[SqlRow], *, ignore_duplicates: bool = False
    ) -> None:
        if rows:
            sql = f"insert into {table} ({quoted(columns)}) values {{}}{' on conflict do nothing' * ignore_duplicates}"
            self._insert_rows(sql, f"({_placeholders(columns)})", rows)

    def _insert_rows(self, sql: str, placeholders: str, rows: Sequence[SqlRow]) -> None:
        """`sql` has `{}` where the placeholders of one or more rows go."""
        self.write_many(sql.format(placeholders), rows)


class Queries:
    """The base of a group of queries that needs nothing but the database."""

    def __init__(self, db: Database) -> None:
        self._db = db


def as_json(value: Any) -> str:
    return orjson.dumps(value).decode()


def _batches(values: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(values)
    while some := list(islice(remaining, _VALUES_PER_QUERY)):
        yield some


def _placeholders(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def by_age(interaction_id: str) -> str:
    """Returns SQL that sorts interaction ids by time, whatever their prefix. The indexes are on this expression."""
    return f"replace({interaction_id}, '{RESPONSE_PREFIX}', '{COMPLETION_PREFIX}')"


def quoted(columns: Iterable[str]) -> str:
    return '"' + '", "'.join(columns) + '"'


def decoded(row: Json, *columns: str) -> Json:
    return row | {column: orjson.loads(row[column]) for column in columns}


def flagged(row: Json, *columns: str) -> Json:
    """Turns those columns into booleans, which SQLite stores as integers."""
    return row | {column: bool(row[column]) for column in columns}
