"""`pawl report` and its route."""

import json
import time
from contextlib import closing
from random import Random

import pytest
from click.testing import CliRunner

from _pawl_control.release import MarkRater
from _pawl_control.release.rater_caps import summed
from _pawl_control.release.statistics import Arm
from _pawl_control.report import ReportRequest, quality
from _pawl_core import CONSOLE_USER
from _pawl_core.config import Config, PricesConfig
from _pawl_store import Quarantine, Store
from pawl_cli._main import main
from tests.support.scripted import call
from tests.support.traffic import DAY, USAGE, rate, served

LARGE = {"input": 2.0, "cached_input": 0.5, "output": 10.0}


on_both_databases = pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def store(tmp_path, request):
    url = request.getfixturevalue("postgres_url") if getattr(request, "param", "") == "postgres" else ""
    config = Config(data_dir=str(tmp_path), store={"url": url}, agents={"support": {}, "other": {}})
    with closing(Store(config)) as opened:
        opened.config = config
        yield opened


def report(store, *versions, prices=None, **period):
    config = store.config.model_copy(update={"prices": PricesConfig(**prices or {})})
    found = ReportRequest(versions=versions, **period).execute(config, store, "support")
    return found | {each["name"]: each for each in found["versions"]}


@on_both_databases
def test_traffic_latency_tokens_and_money_are_as_worked_out_on_paper(store):
    served(store, "teacher", 18, usage=USAGE | {"prompt_tokens_details": {"cached_tokens": 400}}, seconds=2.0)
    # Its 900 tokens of thought are only in the total.
    served(store, "teacher", usage=USAGE | {"total_tokens": 2000}, seconds=9.0)
    served(store, "teacher", usage={}, status="failed", seconds=60.0)
    served(store, "v1", 5)
    served(store, "v1", 7, days_ago=31)
    served(store, "imported", 3)
    served(store, "v1", 2, agent="other")
    found = report(store, prices={"models": {"gpt-*": {"input": 99.0, "output": 99.0}, "gpt-l*": LARGE}})

    teacher, student = found["versions"]
    assert [(each["name"], each["requests"], each["share"], each["failed"]) for each in (teacher, student)] == [
        ("teacher", 20, 0.8, 1),
        ("v1", 5, 0.2, 0),
    ]
    assert teacher["latency"] == {"median": 2, "p95": 9}
    assert teacher["tokens"] == {"input": 19_000, "cached_input": 7200, "output": 2800}
    dollars = (11_800 * 2 + 7200 * 0.5 + 2800 * 10) / 1e6
    assert [teacher["cost"][key] for key in ("total", "per_1000_requests", "margin")] == pytest.approx(
        [dollars, 50 * dollars, 0]
    )
    assert (student["cost"]["total"], student["cost"]["per_1000_requests"]) == (None, None)
    assert "The cost of v1 is unknown: [prices.models] has no price for scripted." in found["notes"]
    assert report(store, since="40d", until="30d")["served"] == {"v1": 7}


def test_usage_that_was_not_reported_is_not_free(store):
    prices = {"models": {"gpt-large": {"input": 1.0, "output": 0.0}}}
    served(store, "teacher", 3, usage={})
    served(store, "teacher", usage={}, status="failed")
    teacher = report(store, prices=prices)["teacher"]
    assert (teacher["tokens"], teacher["cost"]["why_unknown"]) == (None, "its model reported no usage")

    served(store, "teacher", 3, days_ago=3, usage=USAGE | {"prompt_tokens_details": {"cached_tokens": 500}})
    served(store, "teacher", days_ago=3, usage={}, status="aborted")
    found = report(store, prices=prices, until="2d")
    assert found["teacher"]["cost"]["total"] == pytest.approx(0.004)
    assert "25.0% of the requests of teacher have no usage, and count as average ones." in found["notes"]


def test_the_engines_hours_are_shared_among_versions_and_agents(store):
    served(store, "base", 2, days_ago=2, seconds=1.0)
    served(store, "v1", 3, days_ago=1.5, seconds=2.0)
    served(store, "base", 1, days_ago=1.01, seconds=8.0, agent="other")
    served(store, "teacher", 4, days_ago=9)
    found = report(store, prices={"engine_per_hour": 2.0})
    assert [found[name]["cost"]["total"] for name in ("teacher", "base", "v1")] == [None, 48 * 2 / 16, 48 * 6 / 16]


def test_only_users_ratings_that_the_gate_would_count_are_counted(store):
    rate(store, served(store, "v1", 10), ups=8)
    rate(store, served(store, "v1", 5), ups=0, user="troll")
    rate(store, served(store, "v1", 5), ups=0, key="flood")
    rate(store, served(store, "v1", 5), ups=0, user=CONSOLE_USER)
    rate(store, served(store, "v1", 5), ups=0, source="judge", signal="j")
    assert report(store)["v1"]["approval"]["ratings"] == 20

    MarkRater(user="troll", standing="blocked").execute(store.config, store)
    store.quarantines.add(Quarantine("support", key="flood"))
    approval = report(store)["v1"]["approval"]
    assert (approval["ratings"], approval["raters"], approval["mean"]) == (10, 10, pytest.approx(0.8))
    # Wilson's interval for 8 of 10 is 49% to 94%. Estimating the raters' variance costs one of them.
    assert (approval["low"], approval["high"]) == pytest.approx((0.473, 0.947), abs=1e-3)


def test_raters_are_counted_whole_though_their_key_is_capped(store):
    rate(store, served(store, "v1", 60), ups=60)
    rate(store, served(store, "v1"), ups=1, key="second")
    assert report(store)["v1"]["approval"]["raters"] == 61


def test_one_raters_many_ratings_do_not_make_an_interval_narrow(store):
    rate(store, served(store, "v1", 60), ups=60, user="fan")
    assert report(store)["v1"]["approval"]["low"] is None
    rate(store, served(store, "v1", 5), ups=0)
    approval = report(store)["v1"]["approval"]
    assert approval["mean"] < 0.5
    assert approval["high"] - approval["low"] > 0.5


@pytest.mark.parametrize("likeness", [0.1, 0.9])
def test_the_interval_holds_the_true_approval_when_each_raters_ratings_are_alike(likeness):
    rng, size = Random(0), 1 / likeness - 1

    def holds():
        raters = [(rng.choice([1, 2, 20]), rng.betavariate(0.7 * size, 0.3 * size)) for _ in range(30)]
        arm = summed(Arm.of_rater(n, sum(rng.random() < own for _ in range(n)) / n) for n, own in raters)
        found = quality.approval_of(arm)
        return found["low"] <= 0.7 <= found["high"]

    assert sum(holds() for _ in range(400)) / 400 >= 0.93


@on_both_databases
def test_versions_are_compared_only_where_a_canary_split_their_traffic(store):
    # Users were harder to please before. By all their ratings, v1 would seem far the better.
    rate(store, served(store, "teacher", 300, days_ago=9), ups=30)
    rate(store, served(store, "teacher", 100, days_ago=5, canary="c1"), ups=95)
    rate(store, served(store, "v1", 100, days_ago=5, canary="c1"), ups=60)
    rate(store, served(store, "v2", 50, days_ago=2, canary="c2"), ups=50)
    served(store, "v1", 1, days_ago=2, canary="c2")
    rate(store, served(store, "base", 50, days_ago=7, pinned=True), ups=50)
    found = report(store)

    assert found["v1"]["approval"]["low"] > found["teacher"]["approval"]["high"]
    gap = found["v1"]["comparison"]["difference"]
    assert gap["low"] < gap["value"] == pytest.approx(-0.35)
    assert gap["high"] < 0
    assert [(each["comparison"]["basis"], each["comparison"]["verdict"]) for each in found["versions"][1:]] == [
        ("not_randomised", "not_comparable"),
        ("canary", "worse"),
        ("different_periods", "not_comparable"),
    ]
    assert found["v2"]["comparison"]["difference"] is None
    assert "they served in different periods (v2 from" in found["v2"]["comparison"]["summary"]
    assert report(store, "v1", "v2")["v2"]["comparison"]["verdict"] == "too_few_ratings"


@on_both_databases
def test_a_busy_version_is_sampled_from_its_whole_period_and_a_rare_one_is_read_in_full(store, monkeypatch):
    monkeypatch.setattr("_pawl_control.report.request.MAX_REQUESTS", 200)
    monkeypatch.setattr(quality, "MAX_RATINGS", 100)
    ids = served(store, "teacher", 1000, usage=lambda number: {"prompt_tokens": number, "completion_tokens": 0})
    rate(store, ids[::2], ups=250)
    rate(store, served(store, "v1", 9), ups=9)
    teacher, student = report(store, prices={"models": {"*": {"input": 1e6, "output": 0.0}}})["versions"]

    assert (teacher["requests"], 160 < teacher["sampled"] < 240, teacher["approval"]["sampled"]) == (1000, True, True)
    assert abs(teacher["cost"]["total"] - sum(range(1000))) < teacher["cost"]["margin"] < 50_000
    assert teacher["approval"]["ratings"] < 130
    assert teacher["approval"]["low"] < 0.5 < teacher["approval"]["high"]
    assert (student["sampled"], student["cost"]["total"], student["approval"]["ratings"]) == (None, 9000, 9)


def test_the_route_and_the_command_agree_on_real_traffic(start, engine, tmp_path):
    teacher = {"url": f"{engine.url}/v1", "model": engine.model}
    agents = {"support": {"teacher": teacher, "mcp_servers": ["toolbox"]}}
    pawl = start(agents=agents, prices={"currency": "EUR", "models": {engine.model: LARGE}})
    engine.will(call("lookup", order="7"))
    reply = pawl.ask(n=2)
    pawl.rate(reply.id, "up")
    pawl.ask(model="support@base")
    served(pawl.store, "teacher", agent="gpt-large")
    since, until = time.time() - DAY, time.time()

    def run(*arguments):
        return CliRunner().invoke(main, ["report", "--config", str(tmp_path / "pawl.toml"), *map(str, arguments)])

    found = pawl.admin(f"/agents/support/report?versions=live&versions=base&since={since}&until={until}")
    assert json.loads(run("teacher", "base", "--since", since, "--until", until, "--json").output) == found
    # The second choice shares the first one's tool step, which was paid for once.
    sent = sum(len(json.dumps(each["messages"])) for each in engine.requests[:3])
    assert found["versions"][0]["tokens"]["input"] == sent
    lines = [" ".join(line.split()) for line in run().output.splitlines()]
    assert {"teacher base", "share of traffic 66.7% 33.3%", "approval 100.0% unrated"} <= set(lines)
    assert any(line.startswith("cost, EUR 0.00") for line in lines)
    assert "unknown" in run("--agent", "gpt-large").output

    for arguments, cause in [
        (["v9"], "has no version 'v9'"),
        (["--since", "soon"], "--since: 'soon' is not a time"),
        (["--since", "1d", "--until", "2d"], "since should be earlier than until"),
        (["--agent", "nobody"], "there is no agent 'nobody'"),
    ]:
        assert ((result := run(*arguments)).exit_code, cause in result.output) == (1, True), result.output
    queries = ("versions=v9", "since=soon", "until=1e300", "sinse=1d", "since=1d&until=2d")
    statuses = [pawl.http.get(f"/admin/agents/support/report?{query}").status_code for query in queries]
    assert statuses == [404, 400, 400, 400, 400]
