"""The bundled servers, over stdio. `tests/sandboxes` has `code`."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pawl_mcp_servers import search, sql
from tests.support.tools import bundled, connected


def test_the_desk_remembers_what_it_settled(tmp_path):
    orders = [{"id": f"A{at}", "customer": "7", "item": "lamp", "status": "lost"} for at in (1, 2)]
    (tmp_path / "orders.json").write_text(json.dumps(orders))
    with bundled("helpdesk", "--orders", tmp_path / "orders.json") as desk:
        assert desk.names() == ["route_ticket", "look_up", "refund", "escalate"]
        desk.works("refund", order_id="A1")
        assert "already refunded" in desk.fails("escalate", order_id="A1", team="legal")
        assert "no order A3" in desk.fails("refund", order_id="A3")
        assert "no customer 8" in desk.fails("look_up", customer="8")
        desk.fails("escalate", order_id="A2", team="nobody")
        desk.works("escalate", order_id="A2", team="legal")
        listed = map(json.loads, desk.works("look_up", customer="7").splitlines())
        assert [order["done"] for order in listed] == ["refunded", "passed to legal"]


@pytest.fixture
def shop(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a shop?.db")) as database, database:
        database.execute("create table products (name, price)")
        database.executemany("insert into products values (?, ?)", [(f"item {at}", at) for at in range(150)])
    return tmp_path / "a shop?.db"


def test_sql_only_reads_unless_told_otherwise(shop):
    with bundled("sql", shop) as tools:
        assert tools.works("schema") == "CREATE TABLE products (name, price)"
        assert tools.works("query", sql="select * from products where price = 7") == '["name","price"]\n["item 7",7]'
        assert "only the first 100 rows" in tools.works("query", sql="select * from products")
        assert "Only SELECT is allowed" in tools.fails("query", sql="delete from products")
        assert "no such column: cost" in tools.fails("query", sql="select cost from products")


def test_sql_that_may_write_changes_rows_and_nothing_else(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("pawl_mcp_servers._sqlite._MAX_SECONDS", 0.3)
    other = tmp_path / "other.db"
    with (
        closing(sqlite3.connect(shop, check_same_thread=False)) as database,
        connected(sql.create_server(database, writable=True)) as tools,
    ):
        assert tools.works("query", sql="delete from products where price >= 3") == "Rows changed: 147."
        for statement in (
            "drop table products",
            f"attach '{other}' as b",
            f"vacuum into '{other}'",
            "pragma page_size",
        ):
            assert "are allowed" in tools.fails("query", sql=statement)
        endless = "with recursive n(i) as (select 1 union all select i + 1 from n limit 1e9) select count(*) from n"
        assert "ran for more than" in tools.fails("query", sql=endless)
        assert "too big" in tools.fails("query", sql="select zeroblob(1e8)")
    assert not other.exists()
    with closing(sqlite3.connect(shop)) as database:
        assert database.execute("select count(*) from products").fetchone() == (3,)


def test_search_covers_a_folders_own_text_files(tmp_path):
    (folder := tmp_path / "docs/policies").mkdir(parents=True)
    (folder / "refunds.md").write_text("Lamps are refunded within 30 days.")
    (folder / ".env").write_text("refund")
    (folder / "logo.png").write_bytes(b"\x89PNG refund")
    (tmp_path / "outside.md").write_text("refund")
    (folder / "link.md").symlink_to(tmp_path / "outside.md")
    with bundled("search", tmp_path / "docs") as tools:
        assert tools.works("search", query="REFUNDING") == "policies/refunds.md: Lamps are refunded within 30 days."
        assert tools.works("read", name="policies/refunds.md") == "Lamps are refunded within 30 days."
        assert "no document" in tools.fails("read", name="../outside.md")


def test_search_finds_words_that_no_space_sets_apart():
    with connected(search.create_server([("a", "退款将在30天内到账。"), ("b", "营业时间是九点。")])) as tools:
        assert tools.works("search", query="如何退款") == "a: 退款将在30天内到账。"
        assert tools.works("read", name="b") == "营业时间是九点。"


def test_a_query_is_only_words_and_a_long_document_comes_in_pages():
    with connected(search.create_server([("a", "near " * 2000), ("b", "other")])) as tools:
        assert tools.works("search", query='NEAR("x" *').startswith("a: near")
        assert tools.works("search", query='"') == "Nothing matches."
        assert tools.works("read", name="a", page=2) == "near " * 400 + "\n[page 2 of 2]"
        assert "1 to 2" in tools.fails("read", name="a", page=3)


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["sql"], "not a database"), (["helpdesk", "--orders"], "0.customer: Field required")]
)
def test_a_wrong_file_gets_one_line(arguments, cause, tmp_path):
    (tmp_path / "file").write_text('[{"id": "A1"}]' + " " * 200)
    command = [sys.executable, "-m", f"pawl_mcp_servers.{arguments[0]}", *arguments[1:], tmp_path / "file"]
    (line,) = subprocess.run(command, capture_output=True, text=True, input="").stderr.splitlines()
    assert cause in line
