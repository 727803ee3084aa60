"""Copies a SQLite store into Postgres."""

from contextlib import closing
from pathlib import Path

from pawl_core._config import Config
from pawl_core._errors import PawlError
from pawl_core._store import Store
from pawl_core._store.database import CONTROL, Database
from pawl_core._store.gateways import Gateways
from pawl_core._store.postgres import Postgres
from pawl_core._store.sqlite import FILE, Sqlite


def why_move_first(config: Config, store: Store) -> str | None:
    """Once an empty database has been served from, it is too late."""
    file = Path(config.data_dir) / FILE
    if config.store.url and file.exists() and _is_empty(store._db):
        return f"store.url is an empty database, and {file} is an earlier store; run `pawl move-store`, or remove it"
    return None


def move_to_postgres(folder: Path, url: str) -> dict[str, int]:
    """All or nothing, and the SQLite file stays. Returns the number of rows in each table."""
    if not (folder / FILE).exists():
        raise PawlError(f"data_dir: there is no store to move at {folder / FILE}")
    with (
        closing(Sqlite(folder)) as source,
        closing(Postgres(url)) as target,
        source.transaction(),
        target.transaction(CONTROL),
    ):
        if Gateways(source).present() or Gateways(target).present():
            raise PawlError("a gateway is running; stop Pawl first, or what it logs from now on would be left behind")
        if not _is_empty(target):
            raise PawlError("store.url: that database already holds Pawl's data; move into an empty one")
        counts = {}
        for table, columns in source.tables().items():
            target.write(f"delete from {table}")
            counts[table] = target.load(table, columns, source.scan(table))
        target.rows("select setval(pg_get_serial_sequence('feedback', 'serial'), max(serial)) from feedback")
    return counts


def _is_empty(database: Database) -> bool:
    tables = ("interactions", "feedback", "versions")
    return not any(database.rows(f"select 1 from {table} limit 1") for table in tables)
