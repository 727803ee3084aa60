import json
from dataclasses import astuple

import pytest

from pawl_environments._rollouts import Rollout
from pawl_environments._rollouts.evaluation import EvalResults, paired_difference, pass_at
from tests.support.gateway import gateway, publish, write_config
from tests.support.processes import pawl as command
from tests.support.scripted import Fail, call


def test_estimates():
    assert [pass_at(k, attempts=5, passes=2) for k in (1, 2, 4)] == pytest.approx([0.4, 0.7, 1])
    results = EvalResults([[Rollout(reward=reward)] for reward in [1] * 8 + [0] * 2])
    assert astuple(results.estimate(1)) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    # With the added win and loss, the differences are 1, 1, 0, 1 and -1: a mean of 0.4, and an error of 0.4.
    gain = paired_difference({0: 1, 1: 1, 2: 0, 3: 1}, {0: 0, 1: 0, 2: 0})
    assert astuple(gain) == pytest.approx((2 / 3, -0.384, 1), abs=1e-3)


def test_r8_a_missing_episode_is_not_a_failure():
    results = EvalResults([[Rollout(reward=1), Rollout(missing="gone")], [Rollout(reward=1), Rollout()]])
    assert (results.rates(1), results.rates(2), results.missing) == ({0: 1, 1: 0.5}, {1: 1}, {"gone": 1})


@pytest.mark.slow
def test_versions_are_scored_side_by_side_on_the_agents_tools_without_calling_them(engine, tmp_path):
    expected = {"name": "route_ticket", "arguments": {"desk": "cards"}, "result": "As recorded."}
    (tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": "Hi", "calls": [expected]}))
    with gateway(tmp_path, {"engine": {"model": engine.model, "urls": [engine.url]}}) as pawl:
        pawl.ended(publish(pawl.store))
        pawl.ask()
    right = call("route_ticket", desk="cards"), "Sent."
    engine.will(*right, "No.", "No.", *right, *right, Fail(500, "out of order"))
    result = command("eval", "cases.jsonl", "-k", 3, "--concurrency", 1, cwd=tmp_path)

    heading, columns, base, live = (line.split() for line in result.stdout.splitlines())
    assert " ".join(heading).startswith("support on cases.jsonl: 1 task at temperature 1")
    assert columns == ["version", "pass@1", "pass@3", "pass@1", "over", "base"]
    assert [[cell for cell in row if cell.endswith("%") and "(" not in cell] for row in (base, live)] == [
        ["33.3%", "100.0%"],
        ["100.0%", "+66.7%"],
    ]
    assert "v1: 1 not scored: The engine answered 500" in result.stderr
    assert [request["model"] for request in engine.requests[1:]] == [engine.model] * 4 + ["support-v1"] * 5
    assert engine.requests[2]["messages"][-1]["content"] == "As recorded."


@pytest.mark.slow
def test_it_starts_an_engine_where_none_runs(tiny_model, tmp_path):
    settings = {"engine": {"model": str(tiny_model)}, "environments": {"sql": {"max_tokens": 4}}}
    write_config(tmp_path, settings | {"agents": {"other": {}, "pupil": {"practice": {"environments": ["sql"]}}}})
    report = json.loads(command("eval", "sql", "--tasks", 3, "--json", cwd=tmp_path).stdout)
    assert (report["agent"], report["tasks"], list(report["versions"])) == ("pupil", 3, ["base"])
    assert (report["versions"]["base"]["pass_at_1"]["value"], report["versions"]["base"]["missing"]) == (0, {})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["chess"], "no environment 'chess'"), (["sql", "v9"], "no version 'v9'"), (["absent.jsonl"], "No such file")],
)
def test_a_mistake_gets_one_line(arguments, cause, tmp_path):
    result = command("eval", *arguments, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line) == (1, True)
