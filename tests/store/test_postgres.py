"""What is particular to Postgres: moving there, and losing it."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from _pawl_core import ApiError, PawlError
from _pawl_core.config import load_config
from _pawl_store import GatewayPresence, move_to_postgres, why_move_first
from _pawl_store.db import postgres, postgres_migrations
from tests.support.gateway import write_config
from tests.support.processes import pawl
from tests.support.records import interaction, opened, opinion

FIRST_FORMAT = Path(__file__).with_name("store_m001.sql")


@pytest.fixture
def old_store(tmp_path):
    """As the code of the first schema wrote it: one rated interaction, and a live version trained on it."""
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data/pawl.db")) as connection:
        connection.executescript(FIRST_FORMAT.read_text())
    return tmp_path / "data"


def contents(store):
    return [
        store.id_secret,
        store.interactions.get("i"),
        store.feedback.of("i"),
        store.training_queue.outcome("i"),
        store.training_queue.replayable("a", 10),
        store.registry.state("a"),
        store.registry.versions("a"),
        store.runs.newest("a", 10),
    ]


def test_a_store_of_the_first_format_opens_whole(old_store):
    with opened(old_store) as store:
        (step,) = store.interactions.get("i").steps
        assert (step.prompt_token_ids, step.token_ids, step.content) == ([*range(70)], [7, 8], "Hi\tthere\\")
        assert (store.registry.state("a").live, store.training_queue.outcome("i")["versions"]) == ("v1", ["v1"])
        assert store.runs.take(["a"], 60).run.trigger == "schedule"  # It was under way at the upgrade.


def test_so_does_one_on_postgres(old_store, postgres_url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(postgres_migrations, "_MIGRATIONS", {"p001_first_tables": postgres_migrations._FIRST_TABLES})
        with closing(postgres.Postgres(postgres_url)) as old, closing(sqlite3.connect(old_store / "pawl.db")) as file:
            for (table,) in file.execute("select name from sqlite_master where type = 'table'"):
                if "sqlite_" not in table:
                    rows = file.execute(f"select * from {table}")
                    old.write(f"delete from {table}")
                    old.load(table, [column[0] for column in rows.description], rows)
    with opened(old_store) as expected, opened(old_store, postgres_url) as store:
        assert contents(store) == contents(expected)


def test_a_moved_store_reads_the_same_and_goes_on(old_store, postgres_url, tmp_path):
    with opened(old_store) as store:
        store.feedback.put(opinion("i", "nul\0", comment="\x01\0"))
        before, columns = contents(store), store._db.tables()
    write_config(tmp_path, {"store": {"url": postgres_url}})
    config = load_config(tmp_path / "pawl.toml")
    with opened(old_store, postgres_url) as store:
        assert "run `pawl move-store`" in why_move_first(config, store)
    assert pawl("move-store", cwd=tmp_path).stdout == "Moved to Postgres (interactions: 1, feedback: 2, versions: 1).\n"
    with opened(old_store, postgres_url) as store:
        assert why_move_first(config, store) is None
        assert contents(store) == before
        store.feedback.put(opinion("i", "later", rating="up"))
        assert store.feedback.of("i")[-1].user == "later"
        sql = "select table_name, column_name from information_schema.columns where table_schema = 'public'"
        schema = {tuple(row.values()) for row in store._db.rows(sql)} - {("pawl_migrations", "name")}
    assert schema == {(table, column) for table in columns for column in columns[table]}
    with pytest.raises(PawlError, match="already holds Pawl's data"):
        move_to_postgres(old_store, postgres_url)


def test_a_store_is_not_moved_from_under_a_gateway(old_store, postgres_url):
    with opened(old_store) as store:
        store.gateways.announce(GatewayPresence("g", "", {}, [], {}, {}), 60)
    with pytest.raises(PawlError, match="stop Pawl first"):
        move_to_postgres(old_store, postgres_url)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda url: url + "x", "does not exist"),
        (lambda url: url.replace("@", "x@"), "password authentication failed"),
        (lambda url: url.replace("@", "%zz@"), "cannot read this URL"),
    ],
)
def test_a_wrong_url_names_the_setting_and_not_the_password(postgres_server, postgres_url, tmp_path, spoil, cause):
    with pytest.raises(PawlError, match=f"^store.url: .*{re.escape(cause)}") as raised:
        opened(tmp_path, spoil(postgres_url))
    assert postgres_server.password not in str(raised.value)


def test_a_server_that_goes_away_is_an_error_until_it_is_back(postgres_server, postgres_url, tmp_path, monkeypatch):
    monkeypatch.setattr(postgres, "_WAIT_SECONDS", 3)
    with opened(tmp_path, postgres_url) as store:
        postgres_server.stop()
        try:
            with pytest.raises(ApiError, match="The store is not answering"):
                store.interactions.add(interaction("i"))
        finally:
            postgres_server.start()
        store.interactions.add(interaction("i"))
        assert store.interactions.get("i") == interaction("i")


def test_o8_no_statement_is_prepared_since_a_pooler_would_lose_it(tmp_path, postgres_url):
    with opened(tmp_path, postgres_url) as store, store.transaction():
        for _ in range(10):
            store.registry.state("a")
            store._db.write_many("insert into heard values (?) on conflict do nothing", [("i",), ("j",)])
        assert store._db.rows("select name from pg_prepared_statements") == []
