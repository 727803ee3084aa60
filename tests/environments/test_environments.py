"""Episodes through the agent loop, with real MCP servers and a scripted engine."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from _pawl_core import PawlError
from _pawl_core.config import BUNDLED_ENVIRONMENTS, Config
from pawl_environments._tasks import load_task_set
from tests.support.scripted import Fail, Say, ScriptedEngine, call
from tests.support.serving import running

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

OWN = """
from contextlib import contextmanager
from pawl_environments import Environment, Task, World

class Own(Environment):
    def tasks(self):
        return [Task("Hi", split="train")]

    @contextmanager
    def world(self, task, sandboxes):
        yield World(verify=lambda episode: eval(episode.answer))
"""


def from_file(stage, folder, name, text, servers=None, **settings):
    (folder / name).write_text(text, encoding="utf-8")
    return stage("own", servers, environments={"own": {"file": name, **settings}})


@pytest.mark.parametrize("name", BUNDLED_ENVIRONMENTS)
def test_tasks_are_seeded_and_no_test_task_is_trained_on(name):
    task_set, again = (load_task_set(Config(), name, []) for _ in range(2))
    assert (task_set.train, task_set.test) == (again.train, again.test)
    assert len(task_set.train) > len(task_set.test) >= 200
    assert not {task.prompt for task in task_set.train.values()} & {task.prompt for task in task_set.test.values()}


@pytest.mark.parametrize("name", ["helpdesk", "sql", "search", pytest.param("code", marks=needs_bubblewrap)])
def test_doing_nothing_or_claiming_success_fails(stage, name):
    environment = stage(name)
    assert [environment.reward(reply) for reply in ("", "Done. I have sorted it out.")] == [0, 0]


def test_no_fixed_way_to_settle_passes_over_a_quarter_of_the_helpdesks_tasks():
    tasks = load_task_set(Config(), "helpdesk", []).test.values()
    assert max(Counter(task.data.due for task in tasks).values()) <= len(tasks) / 4
    assert not any(task.data.id in task.prompt or task.data.status in task.prompt for task in tasks)


def test_the_helpdesk_checks_the_outcome_and_starts_afresh(stage, engine):
    desk = stage("helpdesk", environments={"helpdesk": {"max_tokens": 1000}})  # The scripted engine's are bytes.
    desk.task = next(task for task in desk.task_set.train.values() if task.data.status == "damaged")
    order = desk.task.data
    right, wrong = call("escalate", order_id=order.id, team="repair"), call("refund", order_id=order.id)
    assert desk.reward(call("look_up", customer=order.customer), right, "Done.") == 1
    assert order.id in engine.requests[1]["messages"][-1]["content"]
    assert {request["priority"] for request in engine.requests} == {1}
    assert [desk.reward(wrong, right, "Done."), desk.reward(right, ""), desk.reward(right, "Done.")] == [0, 0, 1]

    looping, cut_off = desk.play(*[right] * 9), desk.play(right, Say("And", finish_reason="length"))
    assert (looping.ending, len(looping.steps), looping.reward) == ("step_cap", 4, 0)
    assert (cut_off.ending, cut_off.reward) == ("token_cap", 0)


def test_a_fork_takes_over_the_first_steps_and_runs_their_tools_again(stage, engine):
    desk = stage("helpdesk")
    desk.task = next(task for task in desk.task_set.train.values() if task.data.status == "lost")
    root = desk.play(call("refund", order_id=desk.task.data.id), "")
    fork = desk.play("Done.", start=root.steps[:1])
    assert (root.reward, fork.reward, len(engine.requests)) == (0, 1, 3)
    assert (fork.steps[0].token_ids, fork.steps[0].logprobs) == (root.steps[0].token_ids, root.steps[0].logprobs)


def update(change, everywhere=False):
    where = "" if everywhere else f" where name = '{change.name}'"
    return call("query", sql=f"update products set {change.column} = {change.value}{where}")


def test_sql_has_a_scripted_user_and_checks_the_whole_table(stage, engine):
    shop = stage("sql")
    change = shop.task.data
    assert shop.reward("To what?", update(change), "Done.") == 1
    assert engine.requests[1]["messages"][-1] == {"role": "user", "content": f"Make it {change.value}."}
    assert shop.reward("To what?", update(change, everywhere=True), "Done.") == 0


def test_a_model_can_play_the_user_and_its_failure_is_missing_data(stage, engine):
    actor = ScriptedEngine()
    with running(actor.app) as url:
        shop = stage("sql", simulated_user={"url": f"{url}/v1", "model": actor.model})
        actor.will("Whatever you think.", "[DONE]", Fail(400, "no"))
        assert shop.reward("To what?", update(shop.task.data), "Done.") == 1
        assert shop.play("To what?").missing == "simulated_user.url: it answered 400"
    assert engine.requests[1]["messages"][-1]["content"] == "Whatever you think."
    brief, *_, last = seen = actor.requests[1]["messages"]
    assert (str(shop.task.data.value) in brief["content"], last) == (True, {"role": "user", "content": "Done."})
    assert "update products" not in json.dumps(seen)


def test_search_wants_one_city_and_wants_it_from_the_documents(stage):
    library = stage("search")
    city = library.task.data.city
    found = call("search", query=city)
    assert library.reward(found, f"It is in {city}.") == 1
    assert [library.reward(f"It is in {city}."), library.reward(found, f"{city}, Oslo or Lima.")] == [0, 0]


@needs_bubblewrap
def test_code_runs_on_the_tasks_file_and_only_the_last_number_counts(stage):
    desk = stage("code")
    problem = desk.task.data
    rollout = desk.play(call("python", code=f"print(sum(map(int, open('{problem.file}'))))"), f"{problem.answer:,}")
    assert (rollout.steps[0].tool_results[0].content, rollout.reward) == (f"{sum(problem.numbers)}\n", 1)
    assert desk.reward(f"{problem.answer} or {problem.answer + 1}") == 0


def test_r8_a_missing_sandbox_is_missing_data(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "never run without a sandbox" in stage("code").play("1").missing


def test_r8_a_verifier_or_an_engine_that_fails_is_missing_data(stage, tmp_path):
    own = from_file(stage, tmp_path, "own.py", OWN)
    assert own.reward("0.5") == 0.5
    assert own.play("None").missing == "the verifier gave no score"
    assert "from 0 to 1" in own.play("float('nan')").missing
    assert own.play("1 / 0").missing.endswith("own.py, line 11: ZeroDivisionError: division by zero")
    assert "engine answered 500" in own.play(Fail(500, "out of order")).missing


def test_the_docs_own_environment_works(stage, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/environments.md").read_text()
    own = from_file(stage, tmp_path, "stock.py", re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    item, held = own.task.data
    assert own.reward(call("count", item=item), call("order", item=item, amount=20 - held), "Done.") == 1
    assert own.reward(call("order", item=item, amount=21 - held), "Done.") == 0


def test_cases_run_on_a_teams_own_server_and_extra_calls_fail(stage, tmp_path):
    case = {"prompt": "Hi", "calls": [{"name": "route_ticket", "arguments": {"desk": "a"}}], "split": " Train"}
    server = {"command": sys.executable, "args": ["-m", "pawl_mcp_servers.helpdesk", "--desks", "a,b"]}
    text = f"\ufeff\r\n{json.dumps(case | {'answer': 'sent'})}\r\n\r\n"
    own = from_file(stage, tmp_path, "cases.jsonl", text, {"copy": server}, mcp_servers=["copy"])
    right, wrong = call("route_ticket", desk="a"), call("route_ticket", desk="b")
    passed = own.play(right, "SENT.")
    assert (passed.reward, passed.steps[0].tool_results[0].content) == (1, "Sent to the a desk.")
    assert [own.reward(wrong, right, "Sent."), own.reward(right, "Absent.")] == [0, 0]


def test_a_case_that_needs_a_tool_which_is_not_there_is_not_scored(stage, tmp_path):
    tools = [{"type": "function", "function": {"name": "order_status"}}]
    text = json.dumps({"prompt": "Hi", "calls": [{"name": "order_stats"}], "tools": tools, "split": "train"})
    missing = from_file(stage, tmp_path, "a.jsonl", text).play("Hello.").missing
    assert missing == "a case expects a call to order_stats, and its tools are: order_status"


def test_r8_a_server_that_does_not_start_is_missing_data(stage, tmp_path):
    text, servers = '{"prompt": "Hi", "answer": 4, "split": "train"}', {"copy": {"command": "./absent"}}
    assert (
        "cannot start" in from_file(stage, tmp_path, "a.jsonl", text, servers, mcp_servers=["copy"]).play("4").missing
    )


@pytest.mark.parametrize(
    ("name", "text", "settings", "cause"),
    [
        ("a.jsonl", '\n{"prompt": "Hi", "calls": []}', {}, "line 2: needs .* or doing nothing would pass"),
        ("a.jsonl", '{"prompt": "Hi", "anser": "4"}', {}, "line 1: anser: unknown key"),
        ("a.jsonl", '{\n"prompt": "Hi"}', {}, "line 1: not JSON"),
        ("a.jsonl", '{"history": [{"role": "user", "content": "\\ud83d"}]}', {}, "line 1: not JSON"),
        ("a.jsonl", "\n", {}, "it has no cases"),
        ("a.jsonl", "", {"mcp_servers": ["helpdesk"]}, "'helpdesk' is a server that an agent uses for real"),
        ("a.py", "x = 1", {}, "should have one Environment subclass"),
        ("a.py", "\nimport absent", {}, "a.py, line 2: ModuleNotFoundError"),
        ("a.py", OWN.replace('"train")', '"train"), Task("Hi", split="test")'), {}, "both a training and a test task"),
    ],
)
def test_a_faulty_environment_is_refused_with_its_cause(stage, tmp_path, name, text, settings, cause):
    with pytest.raises(PawlError, match=f"environments.own.*{cause}"):
        from_file(stage, tmp_path, name, text, **settings)
