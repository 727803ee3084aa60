"""Writes a store in format 1 without any of Pawl's code. `build_format_1.py` adds the rest of a data folder."""

import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

SQLITE_DUMP = Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8")
POSTGRES_SCHEMA = Path(__file__).with_name("format_1_postgres.sql").read_text(encoding="utf-8")

LIKED = "chatcmpl-06639b70dcb014edf094762b04d5e1de2d3feeb1"
CORRECTED = "resp_06639b70e04527edf094248596e9b0fca161f992"
SCORED = "chatcmpl-06639b70ec27a4edf0949b2465fab781f40eeae5"


def write_store(data_dir, url="", changes=""):
    """Writes it to Postgres if there is a `url`, and otherwise to `data_dir`. `changes` is SQLite's SQL, run first."""
    with closing(sqlite3.connect(":memory:" if url else data_dir / "pawl.db")) as source:
        source.executescript(SQLITE_DUMP + changes)
        if url:
            _copy_to_postgres(source, url)


def _copy_to_postgres(source, url):
    with psycopg.connect(url) as target:
        target.execute(POSTGRES_SCHEMA)
        for (table,) in source.execute("select name from sqlite_master where type = 'table'"):
            if "sqlite_" not in table:
                rows = source.execute(f"select * from {table}")
                columns = ", ".join(f'"{column[0]}"' for column in rows.description)
                with target.cursor().copy(f"copy {table} ({columns}) from stdin") as copy:
                    for row in rows:
                        copy.write_row(row)
        target.execute("select setval('feedback_serial_seq', max(serial)) from feedback")
