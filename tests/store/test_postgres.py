"""What is particular to Postgres: moving there, and losing it."""

import re

import pytest

from _pawl_core import ApiError, PawlError
from _pawl_core.config import load_config
from _pawl_store import GatewayPresence, move_to_postgres, why_move_first
from _pawl_store.db import postgres
from tests.formats.store_format_1 import CORRECTED, LIKED, SCORED, write_store
from tests.support.gateway import write_config
from tests.support.processes import pawl
from tests.support.records import interaction, opened, opinion


@pytest.fixture
def old_store(tmp_path):
    """A data folder with a SQLite store in format 1."""
    (data := tmp_path / "data").mkdir()
    write_store(data)
    return data


def contents(store):
    logged = [
        (store.interactions.get(each), store.feedback.of(each), store.training_queue.outcome(each))
        for each in (LIKED, CORRECTED, SCORED)
    ]
    return [
        store.id_secret,
        logged,
        store.interactions.items(CORRECTED, None),
        store.training_queue.replayable("support", 10),
        store.lessons.of("support"),
        store.raters.standings(),
        store.registry.state("support"),
        store.registry.versions("support"),
        store.decisions.newest("support", 10),
        store.runs.newest("support", 10),
        store.keys.all(),
        store.audit.newest(10),
    ]


def test_a_store_in_format_1_reads_the_same_as_on_sqlite(old_store, postgres_url):
    write_store(old_store, postgres_url)
    with opened(old_store) as expected, opened(old_store, postgres_url) as store:
        assert contents(store) == contents(expected)
        assert all(contents(store))


def test_a_moved_store_reads_the_same_and_goes_on(old_store, postgres_url, tmp_path):
    with opened(old_store) as store:
        store.feedback.put(opinion(LIKED, "nul\0", comment="\x01\0"))
        before = contents(store)
    write_config(tmp_path, {"store": {"url": postgres_url}})
    config = load_config(tmp_path / "pawl.toml")
    with opened(old_store, postgres_url) as store:
        assert "run `pawl move-store`" in why_move_first(config, store)
    assert pawl("move-store", cwd=tmp_path).stdout == "Moved to Postgres (interactions: 3, feedback: 4, versions: 1).\n"
    with opened(old_store, postgres_url) as store:
        assert why_move_first(config, store) is None
        assert contents(store) == before
        store.feedback.put(opinion(LIKED, "later", rating="up"))
        assert store.feedback.of(LIKED)[-1].user == "later"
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


def test_no_statement_is_prepared_since_a_pooler_would_lose_it(tmp_path, postgres_url):
    with opened(tmp_path, postgres_url) as store, store.transaction():
        for _ in range(10):
            store.registry.state("a")
            store._db.write_many("insert into heard values (?) on conflict do nothing", [("i",), ("j",)])
        assert store._db.rows("select name from pg_prepared_statements") == []


def test_no_query_is_compiled(tmp_path, postgres_url):
    with opened(tmp_path, postgres_url) as store:
        assert store._db.rows("show jit") == [{"jit": "off"}]
