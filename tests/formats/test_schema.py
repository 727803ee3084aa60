"""The schema, its migrations and the page that describes it, on SQLite and on Postgres."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from _pawl_core import PawlError
from _pawl_store import HELD_OUT
from tests.formats.store_format_1 import CORRECTED, LIKED, SCORED, write_store
from tests.support.records import opened

PAGE = (Path(__file__).parents[2] / "docs/schema.md").read_text()
POSTGRES_CATALOGUE = """
    select concat_ws(' ', table_name, column_name, data_type, collation_name, is_nullable, column_default,
        identity_generation) from information_schema.columns where table_schema = 'public'
    union all select indexdef from pg_indexes where schemaname = 'public'
    union all select conname || pg_get_constraintdef(oid) from pg_constraint where connamespace = 'public'::regnamespace
"""


def query(folder, url, sql):
    """Goes around Pawl, as a person with a database client does."""
    connection = psycopg.connect(url) if url else sqlite3.connect(folder / "pawl.db")
    with closing(connection), connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def migrate(folder, url):
    with opened(folder, url):
        pass


def schema(folder, url):
    rows = query(folder, url, POSTGRES_CATALOGUE if url else "select sql from sqlite_master where sql is not null")
    return {re.sub(r'[\s"]', "", definition.lower()) for (definition,) in rows}


def columns(folder, url):
    if url:
        sql = "select table_name, column_name from information_schema.columns where table_schema = 'public'"
    else:
        sql = "select t.name, c.name from sqlite_master as t, pragma_table_info(t.name) as c where t.type = 'table'"
    return set(query(folder, url, sql))


def migrations_table(url):
    return "pawl_migrations" if url else "_sqlite_migrations"


def test_a_new_store_and_a_migrated_one_have_the_same_schema(tmp_path, store_url, request):
    write_store(tmp_path, store_url)
    released = schema(tmp_path, store_url)
    new = tmp_path / "new", store_url and request.getfixturevalue("postgres_server").new_database()
    migrate(tmp_path, store_url)
    migrate(*new)
    assert schema(*new) == schema(tmp_path, store_url) != released


def test_both_databases_have_the_same_columns(tmp_path, postgres_url):
    migrate(tmp_path, "")
    migrate(tmp_path, postgres_url)
    on_sqlite = {(table, column) for table, column in columns(tmp_path, "") if "sqlite_" not in table}
    assert on_sqlite == columns(tmp_path, postgres_url) - {("pawl_migrations", "name")}


def test_migration_reopens_skipped_ratings_and_marks_the_gates_quarantines(tmp_path, store_url):
    changes = f"""
        update outcomes set reason = '{HELD_OUT}' where interaction = '{LIKED}';
        update outcomes set reason = 'it is too long' where interaction = '{CORRECTED}';
        insert into outcomes values ('{SCORED}', 'support', 'r', 'run', null, 1, 0);
        insert into quarantines (id, created, agent, version, reason) values
            ('gate', 1, 'support', 'v2', 'its canary was worse'),
            ('operator', 2, 'support', 'v3', 'the operator rolled it back'),
            ('rule', 3, 'support', null, 'an outage');
    """
    write_store(tmp_path, store_url, changes)
    with opened(tmp_path, store_url) as store:
        assert store.training_queue.skipped_under_other_setup("support", "today", 10) == [CORRECTED]
        assert [each.id for each in store.quarantines.of("support") if each.by_gate] == ["gate"]


def test_a_store_from_before_format_1_is_refused_and_left_as_it_is(tmp_path, store_url):
    write_store(tmp_path, store_url)
    query(tmp_path, store_url, f"delete from {migrations_table(store_url)} where name like '%_learners'")
    before = schema(tmp_path, store_url)
    with pytest.raises(PawlError, match=r"^(data_dir|store.url): this store is from before Pawl's first release"):
        migrate(tmp_path, store_url)
    assert schema(tmp_path, store_url) == before


def test_a_store_from_a_newer_release_is_refused(tmp_path, store_url):
    migrate(tmp_path, store_url)
    row = "(name) values ('p999')" if store_url else "(migration_set, name) values ('pawl', 'm999')"
    query(tmp_path, store_url, f"insert into {migrations_table(store_url)} {row}")
    with pytest.raises(PawlError, match=r"^(data_dir|store.url): a newer Pawl wrote this store \(migration .999\)"):
        migrate(tmp_path, store_url)


def test_the_page_names_every_table_and_only_real_columns(tmp_path, store_url):
    migrate(tmp_path, store_url)
    real = columns(tmp_path, store_url)
    assert {table for table, _ in real} - {"sqlite_sequence"} <= set(re.findall(r"`(\w+)`", PAGE))
    described = re.findall(r"(?m)^\| `(\w+)` \|[^|]+\|([^|]+)\|$", PAGE)
    named = {(table, column) for table, cell in described for column in re.findall(r"`(\w+)`", cell)}
    assert len(named) > 50
    assert named <= real


def test_the_pages_queries_run(tmp_path, store_url):
    # Both were skipped at first, and one has been trained on since.
    skip = f"update outcomes set reason = 'it is too long' where interaction in ('{LIKED}', '{CORRECTED}');"
    write_store(tmp_path, store_url, f"{skip} delete from trained_on where interaction = '{CORRECTED}';")
    migrate(tmp_path, store_url)
    thumbs, corrections, trained_on, skipped = (
        query(tmp_path, store_url, sql) for sql in re.findall(r"(?ms)^```sql\n(.*?)^```", PAGE)
    )
    assert thumbs == [("support", "base", 1, 1), ("support", "v1", 0, 0)]
    assert [(row[0], row[-1]) for row in corrections] == [(CORRECTED, '"Hello!"')]
    assert trained_on == [("support", "v1", "live", 1)]
    assert skipped == [("support", "it is too long", 1)]
