"""Ratings outlive edits of the agent, outages and whatever else once kept them from being learned."""

import tarfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from json import loads
from random import Random

import pytest
from click.testing import CliRunner
from mcp.server import MCPServer

from _pawl_control.release import commands as control
from _pawl_core import VersionState
from _pawl_core.config import load_config
from _pawl_store import CACHE_SECONDS, Key, Store
from pawl_cli._main import main
from pawl_cli._supervision.supervisor import free_port
from tests.conftest import SHARED_DATA
from tests.support import tiny
from tests.support.gateway import gateway, publish, write_config
from tests.support.learning import daemon, learn, rated
from tests.support.samples import completions_of
from tests.support.scripted import ScriptedEngine, call
from tests.support.serving import eventually, running
from tests.support.wire import ROUTE, user


def orders(description="Looks an order up.", kind=str, name="lookup"):
    def lookup(order):
        return "Shipped."

    lookup.__annotations__ = {"order": kind, "return": str}
    server = MCPServer("orders")
    server.add_tool(lookup, name, description=description)
    return server


@pytest.fixture
def start(tmp_path, engine):
    """Restarts the gateway. `server=None` is one that is down."""
    with ExitStack() as stack:

        def start(system="Be brief.", server=orders, store="", **learner):
            stack.close()
            url = stack.enter_context(running(server().streamable_http_app())) if server else None
            settings = {
                "store": {"url": store},
                "engine": {"model": engine.model, "urls": [engine.url]},
                "learner": {"promote": "manual", **learner},
                "agents": {"support": {"system": system, "mcp_servers": ["orders"]}},
            }
            servers = {"orders": {"url": f"{url or f'http://127.0.0.1:{free_port()}'}/mcp"}}
            pawl = stack.enter_context(gateway(tmp_path, settings, servers))
            pawl.admin("/agents/support")  # Its revision is then on record.
            pawl.command = lambda *words: CliRunner().invoke(main, [*words, "--config", str(tmp_path / "pawl.toml")])
            return pawl

        yield start


def looked_up(pawl, engine, rating="up", **fields):
    engine.will(call("lookup", order="A7"), "It has shipped.")
    return rated(pawl, rating, **fields)


def learning(pawl, reply):
    return pawl.record(reply)["learning"]


def test_r1_an_earlier_rating_is_learned_under_the_prompt_that_would_be_served_today(start, engine, trained, store_url):
    request = {"messages": [{"role": "system", "content": "The app's own."}, *user("Where is A7?")], "tools": [ROUTE]}
    pawl = start("Be breif.", store=store_url)
    replayed = looked_up(pawl, engine, **request)
    learn(pawl)
    waiting = looked_up(pawl, engine, **request)

    pawl = start("Be brief.", lambda: orders("Finds an order."), store=store_url)
    engine.will(call("lookup", order="A7"), "It has shipped.")
    today = pawl.record(pawl.ask(**request).id)["steps"][0]
    learn(pawl)
    assert {each.interactions for each in trained[-1]} == {(replayed,), (waiting,)}
    for example in trained[-1]:
        first = example.completions[0]
        assert (first.prompt, first.tokens) == (today["prompt_token_ids"], today["token_ids"])


@pytest.mark.parametrize(("before", "after"), [("", "New."), ("Old.", ""), ("Old <|end|> one.", "New <|end|> one.")])
@pytest.mark.parametrize(
    "own", [[], [{"role": "system", "content": "The app's own."}]], ids=["alone", "with the app's"]
)
def test_a_prompt_may_be_added_or_dropped(start, trained, before, after, own):
    rated(start(before), messages=[*own, *user("Hi")])
    pawl = start(after)
    today = pawl.record(pawl.ask([*own, *user("Hi")]).id)["steps"][0]
    learn(pawl)
    assert completions_of(trained[-1])[0].prompt == today["prompt_token_ids"]


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"name": "find"}, "it calls lookup, which the agent no longer has"),
        ({"kind": int}, "its call of lookup no longer fits that tool's schema"),
    ],
)
def test_a_call_that_no_longer_fits_is_set_aside_until_it_fits_again(start, engine, changed, reason):
    pawl = start()
    pawl.http.post("/admin/raters", json={"user": "expert", "standing": "trusted"}).raise_for_status()
    calling, plain = looked_up(pawl, engine, user="expert"), rated(pawl, user="expert")

    def lessons():
        return {each["interaction"]: each["reason"] for each in pawl.admin("/agents/support/lessons")["data"]}

    pawl = start(server=lambda: orders(**changed))
    learn(pawl)
    assert [learning(pawl, each)["reason"] for each in (calling, plain)] == [reason, None]
    assert lessons() == {calling: reason, plain: None}
    assert daemon(pawl).run_once() == []

    pawl = start()
    learn(pawl)
    assert (learning(pawl, calling)["status"], lessons()) == ("learned", {calling: None, plain: None})


def test_a_correction_of_a_call_to_a_tool_that_is_gone_is_still_learned(start, engine):
    pawl = start()
    reply = looked_up(pawl, engine, "down")
    pawl.rate(reply, correction="Ask the shop.", step=0)
    pawl = start(server=lambda: orders(name="find"))
    assert learn(pawl).metrics["amended"] == 1


def test_r2_a_server_that_is_down_at_a_restart_has_not_lost_its_tools(start, engine):
    pawl = start()
    before, revision = looked_up(pawl, engine), pawl.store.registry.state("support").revision
    pawl = start(server=None)
    meanwhile = rated(pawl)
    assert "MCP server orders is not connected" in pawl.command("status").output
    assert pawl.store.registry.state("support").revision == revision
    learn(pawl)
    assert [learning(pawl, each)["status"] for each in (before, meanwhile)] == ["learned"] * 2


def test_r4_a_gateway_speaks_for_its_agent_again_once_another_has_gone(start, engine, tmp_path):
    pawl = start()
    own = pawl.store.registry.state("support").revision
    (other := tmp_path / "other").mkdir()
    settings = {"data_dir": str(pawl.config.data_dir), "engine": {"model": engine.model, "urls": [engine.url]}}
    with gateway(other, settings | {"agents": {"support": {"system": "Another."}}}) as second:
        assert second.admin("/agents/support")["revision"] == pawl.store.registry.state("support").revision != own
    eventually(lambda: pawl.store.registry.state("support").revision == own)
    reply = looked_up(pawl, engine)
    learn(pawl)
    assert learning(pawl, reply)["status"] == "learned"


def test_r5_r6_a_skip_is_reported_and_lasts_only_as_long_as_its_cause(start, store_url):
    pawl = start(store=store_url, max_sample_tokens=16)
    replies = [rated(pawl, "up", f"Question {number}") for number in range(4)]
    learn(pawl)
    said = "4 of the last 4 rated replies are not learned from: 4 because it is longer than the 16 tokens allowed"
    assert said in pawl.admin("/agents/support/status")["unlearned"]["summary"]
    assert said in pawl.command("status").output
    assert f"failed  feedback on support: {said}" in pawl.command("doctor").output
    assert 'pawl_unlearned_share{agent="support"} 1.0' in pawl.http.get("/metrics").text

    pawl = start(store=store_url)
    assert learn(pawl).metrics["new"] == len(replies)
    assert pawl.admin("/agents/support/status")["unlearned"] == {"rated": 4, "share": 0, "reasons": {}, "summary": None}


def test_pawl_train_follows_a_run_to_its_version(start):
    pawl = start(promote="always")
    rated(pawl)
    with ThreadPoolExecutor() as pool:
        command = pool.submit(pawl.command, "train", "--json")
        eventually(lambda: pawl.admin("/agents/support/runs")["data"])
        learn(pawl)
        run = loads(command.result().stdout.splitlines()[-1])
    assert (run["trigger"], run["version"]) == ("request", "v1")
    assert "asked for the run" in pawl.command("train", "--no-wait").output


@pytest.mark.parametrize(
    ("state", "fate"),
    [(VersionState.STAGED, "live"), (VersionState.REJECTED, "rejected"), (VersionState.CANDIDATE, "")],
)
def test_pawl_train_says_whether_its_version_is_live_or_rejected(start, engine, state, fate):
    pawl = start()
    with ThreadPoolExecutor() as pool:
        command = pool.submit(pawl.command, "train")
        eventually(lambda: pawl.admin("/agents/support/runs")["data"])
        publish(pawl.store, state=state, model=engine.model)
        said = command.result().stdout
    assert ("made v1" in said, said.partition("; it is ")[2].strip()) == (True, fate)


def test_pawl_train_says_so_when_nothing_is_running(tmp_path):
    Store(load_config(file := write_config(tmp_path, {}))).close()
    result = CliRunner().invoke(main, ["train", "--config", str(file)])
    assert (result.exit_code, "start it with `pawl up`" in result.output) == (1, True)


def test_r11_status_says_how_much_is_lost_to_store_false_and_which_key_changes_that(start):
    pawl = start()
    for stored in (False, False, False, True):
        rated(pawl, store=stored)
    pawl.rate(pawl.ask(store=False).id, correction="Better.")
    said = pawl.command("status").output
    assert "4 of the last 5 rated replies are not learned from" in said
    assert "always_store" in said


def test_an_unblocked_raters_ratings_are_learned(start):
    pawl = start()
    pawl.http.post("/admin/raters", json={"user": "u", "standing": "blocked"}).raise_for_status()
    reply = rated(pawl, user="u")
    assert learn(pawl).status == "skipped"
    pawl.http.post("/admin/raters", json={"user": "u", "standing": "normal"}).raise_for_status()
    learn(pawl)
    assert learning(pawl, reply)["status"] == "learned"


def test_r7_what_the_others_taught_is_learned_again_after_an_edit_and_an_erasure(start):
    pawl = start("Be breif.")
    replies = {name: rated(pawl, user=name) for name in "abc"}
    learn(pawl)
    pawl = start("Be brief.")
    pawl.http.post("/admin/forget", json={"user": "a", "now": True}).raise_for_status()
    assert learn(pawl).version == "v2"
    assert set(pawl.admin("/agents/support/versions/v2")["trained_on"]) == {replies["b"], replies["c"]}


def test_saying_that_the_rule_changed_sets_earlier_ratings_aside_but_not_later_ones_of_earlier_replies(start):
    pawl = start()
    replayed, rated_again = rated(pawl), rated(pawl)
    learn(pawl)
    waiting = rated(pawl)
    assert "called 'refnud'" in pawl.command("rule-changed", "--tool", "refnud").output
    assert pawl.store.quarantines.of("support") == []
    assert "set aside: 3" in pawl.command("rule-changed").output
    pawl.rate(rated_again, "down")
    assert learn(pawl).metrics["since_rule_change"] == 1
    assert pawl.admin("/agents/support/versions/v2")["trained_on"] == [rated_again]
    assert "quarantine" in learning(pawl, waiting)["reason"]
    assert learning(pawl, replayed)["versions"] == ["v1"]
    assert "in the future" in pawl.command("rule-changed", "--at", str(time.time() + 3600)).output


@pytest.mark.parametrize("seed", range(3))
def test_after_any_order_of_changes_every_rating_is_learned_unless_a_cause_still_holds(start, engine, seed):
    rng, pawl = Random(seed), start()
    # Each rating's user and whether it calls the tool; and how things stand.
    ratings, blocked, erased, tool, is_up = {}, set(), set(), "lookup", True

    def order(path, **fields):
        assert pawl.http.post(f"/admin{path}", json=fields).is_success

    for number in range(14):
        name, calls = f"u{number}", is_up and tool == "lookup" and rng.random() < 0.5
        asking = {"model": "support@base", "user": name}
        ratings[looked_up(pawl, engine, **asking) if calls else rated(pawl, **asking)] = name, calls
        someone = rng.choice([each for each, _ in ratings.values()])
        match rng.choice(["edit", "rename", "outage", "run", "run", "promote", "roll back", "erase", "mark"]):
            case "edit" | "rename" as change:
                tool, is_up = rng.choice(["lookup", "find"]) if change == "rename" else tool, True
                pawl = start(f"Prompt {number}.", lambda name=tool, n=number: orders(f"Text {n}.", name=name))
            case "outage":
                pawl, is_up = start(f"Prompt {number}.", server=None), False
            case "run":
                daemon(pawl).run_once()
            case "promote":
                # On the store, since the scripted engine cannot prove real weights.
                if made := [each for each in pawl.store.registry.versions("support") if each.has_files]:
                    control.promote(pawl.store, "support", rng.choice(made).name)
            case "roll back":
                if before := next(pawl.store.registry.predecessors("support"), None):
                    control.roll_back(pawl.store, "support", before, "a test", keep_ratings=rng.random() < 0.5)
            case "erase":
                order("/forget", user=someone, now=True)
                erased.add(someone)
            case "mark":
                blocked ^= {someone}
                order("/raters", user=someone, standing="blocked" if someone in blocked else "normal")

    daemon(pawl).run_once()
    store = pawl.store
    learned = store.lineage.taught_since("support", store.registry.state("support").head, "base")
    quarantined = set().union(*(store.quarantines.covered(each.id) for each in store.quarantines.of("support")))
    owed = {
        reply
        for reply, (name, calls) in ratings.items()
        if name not in blocked | erased and reply not in quarantined and not (calls and tool != "lookup")
    }
    assert owed
    assert owed <= learned
    assert not {reply for reply in learned if ratings[reply][0] in erased}


def test_the_ratings_that_the_release_skipped_are_learned(tmp_path):
    if not (archive := SHARED_DATA.parent / "format-1.tar.gz").exists():
        pytest.skip(f"the released folder is not at {archive}")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    folder = tmp_path / "format-1"
    expected, settings = (
        loads((folder / "expected.json").read_text()),
        tomllib.loads((folder / "pawl.toml").read_text()),
    )
    engine = ScriptedEngine("model", tiny.load(folder / "model")[1])
    settings["learner"]["promote"] = "manual"
    with (
        running(engine.app) as url,
        gateway(folder, settings | {"engine": {"model": "model", "urls": [url]}}) as pawl,
    ):
        assert pawl.store.keys.with_secret(expected["key"]).state == "active"
        pawl.http.headers["authorization"] = f"Bearer {pawl.store.keys.create(Key('tests', 'admin'))}"
        time.sleep(CACHE_SECONDS)
        assert pawl.admin("/agents/probe")["live"] == "v1"
        assert pawl.http.get(f"/v1/responses/{expected['response']}").is_success
        assert pawl.store.erasure.is_erased(expected["forgotten"])
        for each in expected["learned"] + expected["skipped"]:
            record = pawl.record(each["id"])
            assert (record["reply"]["content"], record["feedback"][0]["rating"]) == (each["text"], each["rating"])
        assert [learning(pawl, each["id"])["status"] for each in expected["skipped"]] == ["skipped"] * 8
        assert learn(pawl).version == "v2"
        assert [learning(pawl, each["id"])["status"] for each in expected["skipped"]] == ["learned"] * 8
