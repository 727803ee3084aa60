"""What the store needs of a database. Its SQL is what SQLite and Postgres share, with `?` or `:name` for values."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import orjson

from pawl_core._records import Json

Parameters: TypeAlias = Sequence[Any] | Json

# The lock for versions, runs and what a run has seen. They change seldom, and often together.
CONTROL = "control"


class Database(ABC):
    @abstractmethod
    def transaction(self, lock: str | None = None) -> AbstractContextManager[None]:
        """Transactions that name the same lock run one after another. They may be nested."""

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
    def close(self) -> None: ...

    def insert(self, table: str, row: Json, *, replacing: str | None = None) -> None:
        """Lists, dicts and records are stored as JSON. The row replaces one with the same `replacing` column."""
        plain = str | bytes | int | float | None
        values = [value if isinstance(value, plain) else orjson.dumps(value).decode() for value in row.values()]
        sql = f"insert into {table} ({quoted(row)}) values ({', '.join('?' * len(row))})"
        if replacing:
            updates = ", ".join(f'"{column}" = excluded."{column}"' for column in row)
            sql += f" on conflict ({replacing}) do update set {updates}"
        self.write(sql, values)


def quoted(columns: Iterable[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def decoded(row: Json, *columns: str) -> Json:
    return row | {column: orjson.loads(row[column]) for column in columns}
