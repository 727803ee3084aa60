"""Copies a SQLite store into Postgres."""

from contextlib import closing
from pathlib import Path

from _pawl_core import PawlError
from _pawl_core.config import Config
from _pawl_store.db.base import CONTROL, Database
from _pawl_store.db.sqlite import SQLITE_FILE, Sqlite
from _pawl_store.presence import Gateways
from _pawl_store.store import Store


def why_move_first(config: Config, store: Store) -> str | None:
    """Returns why Pawl must not start on an empty Postgres yet: once that has data, nothing can be moved into it."""
    file = Path(config.data_dir) / SQLITE_FILE
    if config.store.url and file.exists() and is_empty(store._db):
        return f"store.url is an empty database, and {file} is an earlier store; run `pawl move-store`, or remove it"
    return None


def move_to_postgres(folder: Path, url: str) -> dict[str, int]:
    """Copies in one transaction, and leaves the SQLite file. Returns the number of rows in each table."""
    from _pawl_store.db.postgres import Postgres

    if not (folder / SQLITE_FILE).exists():
        raise PawlError(f"data_dir: there is no store to move at {folder / SQLITE_FILE}")
    with (
        closing(Sqlite(folder)) as source,
        closing(Postgres(url)) as target,
        source.transaction(),
        target.transaction(CONTROL),
    ):
        if Gateways(source).present() or Gateways(target).present():
            raise PawlError("a gateway is running; stop Pawl first, or what it logs from now on would be left behind")
        if not is_empty(target):
            raise PawlError("store.url: that database already holds Pawl's data; move into an empty one")
        return copy_tables(source, target, source.tables())


def copy_tables(source: Database, target: Database, tables: dict[str, list[str]]) -> dict[str, int]:
    """Replaces the target's rows with the source's. Returns the number of rows in each table."""
    for table in tables:
        target.write(f"delete from {table}")
    return {table: target.load(table, columns, source.scan(table, columns)) for table, columns in tables.items()}


def is_empty(database: Database) -> bool:
    tables = ("interactions", "feedback", "versions")
    return not any(database.rows(f"select 1 from {table} limit 1") for table in tables)
