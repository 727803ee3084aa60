"""What the store needs of a database. Its SQL is what SQLite and Postgres share, with `?` or `:name` for values."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import orjson

from _pawl_core import COMPLETION, RESPONSE, Json

Parameters: TypeAlias = Sequence[Any] | Json
SqlRow: TypeAlias = Sequence[Any]
T = TypeVar("T")

# The lock for versions, runs and what a run has seen. They change seldom, and often together.
CONTROL = "control"
# Those who log share this lock. An erasure takes it alone, so that it never deletes a link that is being reused.
LOG = "log"

# SQL: whether a process's announcement holds at `:now`. One far ahead was made before the clock stepped back.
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
        """Unix seconds on the database's clock, so that leases do not depend on machines agreeing."""

    @abstractmethod
    def scrub(self, *, at_length: bool = False) -> None:
        """Clears deleted rows out of the database's files. What would hold up writers is done only `at_length`."""

    def unscrubbed_since(self) -> float | None:
        """When a scrub first left something to be done at length."""
        return None

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """This thread's reads see one moment, and hold up no writer."""

    @abstractmethod
    def scan(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        """All its rows, a few in memory at a time."""

    @abstractmethod
    def load(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
        """Adds rows in bulk, and returns how many."""

    @abstractmethod
    def close(self) -> None: ...

    def rows_in(self, sql: str, values: Iterable[Any]) -> list[Json]:
        """`sql` has `{}` where a list of the values goes. They are sent a few hundred at a time."""
        return [row for some in _batches(values) for row in self.rows(sql.format(_marks(some)), some)]

    def write_in(self, sql: str, values: Iterable[Any]) -> int:
        return sum(self.write(sql.format(_marks(some)), some) for some in _batches(values))

    def insert(self, table: str, row: Json, *, replacing: str | None = None) -> None:
        """Lists, dicts and records are stored as JSON. The row replaces one with the same `replacing` column."""
        values = [value if isinstance(value, _PLAIN) else as_json(value) for value in row.values()]
        sql = f"insert into {table} ({quoted(row)}) values ({_marks(values)})"
        if replacing:
            updates = ", ".join(f'"{column}" = excluded."{column}"' for column in row)
            sql += f" on conflict ({replacing}) do update set {updates}"
        self.write(sql, values)

    def insert_many(
        self, table: str, columns: Sequence[str], rows: Sequence[SqlRow], *, unless_there: bool = False
    ) -> None:
        if rows:
            sql = f"insert into {table} ({quoted(columns)}) values {{}}{' on conflict do nothing' * unless_there}"
            self._insert_rows(sql, f"({_marks(columns)})", rows)

    def _insert_rows(self, sql: str, marks: str, rows: Sequence[SqlRow]) -> None:
        """`sql` has `{}` where the marks of one or more rows go."""
        self.write_many(sql.format(marks), rows)


def as_json(value: Any) -> str:
    return orjson.dumps(value).decode()


def _batches(values: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(values)
    while some := list(islice(remaining, _VALUES_PER_QUERY)):
        yield some


def _marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


def by_age(interaction_id: str) -> str:
    """SQL: a key that sorts ids by time, whatever their prefix. The indexes are on exactly this."""
    return f"replace({interaction_id}, '{RESPONSE}', '{COMPLETION}')"


def quoted(columns: Iterable[str]) -> str:
    return '"' + '", "'.join(columns) + '"'


def decoded(row: Json, *columns: str) -> Json:
    return row | {column: orjson.loads(row[column]) for column in columns}


def flagged(row: Json, *columns: str) -> Json:
    """SQLite has no booleans."""
    return row | {column: bool(row[column]) for column in columns}
