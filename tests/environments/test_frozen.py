"""Frozen sets of rated traffic, and the teacher as a version in `pawl eval` and in compare."""

import json
import time

import pytest
from click.testing import CliRunner

from _pawl_control.lessons.rules import in_force, write_pending
from pawl_cli._main import main
from tests.support.gateway import publish, write_config
from tests.support.learning import rated
from tests.support.scripted import Say, ScriptedEngine, call
from tests.support.serving import running
from tests.support.wire import user


@pytest.fixture
def hosted():
    server = ScriptedEngine("large")
    with running(server.app) as url:
        server.settings = {"url": f"{url}/v1", "model": "large"}
        yield server


@pytest.fixture
def run(tmp_path):
    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, [*arguments, "--config", str(tmp_path / "pawl.toml")], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def agent(**settings):
    return {"support": {"system": "Be brief.", "mcp_servers": ["toolbox"], **settings}}


def lookup(order):
    function = {"name": "lookup", "arguments": json.dumps({"order": order})}
    return {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}


def test_the_teacher_and_a_student_are_scored_on_frozen_traffic_and_no_tool_runs(
    start, hosted, engine, tool_calls, run
):
    pawl = start(agents=agent(teacher=hosted.settings))
    hosted.will(call("lookup", order="7"), "Shipped.", call("lookup", order="1"), "Lost.", '{"open": 9}', "Go away.")
    liked = rated(pawl, "up", "Where is 7?")
    pawl.rate(pawl.ask("Where is 8?").id, "down", correction=lookup("8"))
    rated(pawl, "up", "When do you open?", response_format={"type": "json_object"})
    rated(pawl, "down", "Help!")
    made = run("freeze", "may", "--json")
    assert (made["cases"], [reason[:19] for reason in made["left_out"]]) == (3, ["it is neither liked"])
    pawl.ended(publish(pawl.store))
    ran = list(tool_calls)

    def answers(orders):
        def answer(body):
            last = body["messages"][-1]
            if "response_format" in body or last["role"] == "tool":
                return Say('{"open": 9}' if last["role"] == "user" else "There.")
            return call("lookup", order=orders[last["content"]])

        return answer

    hosted.improvises = answers({"Where is 7?": "7", "Where is 8?": "1"})
    engine.improvises = answers({"Where is 7?": "7", "Where is 8?": "8"})
    found = run("eval", "frozen:may", "teacher", "v1", "--json")
    assert [each["pass_at_1"]["value"] for each in found["versions"].values()] == pytest.approx([2 / 3, 1])
    assert (found["references"], tool_calls) == ({"teacher": 2, "correction": 1}, ran)
    assert {each["model"] for each in engine.requests} == {"support-v1"}
    recorded = pawl.record(liked)["steps"][0]["tool_results"][0]["content"]
    assert recorded in [each["messages"][-1]["content"] for each in engine.requests]
    assert {each["messages"][0]["content"].count("Be brief.") for each in engine.requests} == {1}


def test_t2_eval_takes_the_teacher_with_no_engine(hosted, run, tmp_path):
    (cases := tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": "Hi", "answer": "Done"}))
    # An engine for this model could not start.
    write_config(tmp_path, {"engine": {"model": str(tmp_path)}, "agents": {"a": {"teacher": hosted.settings}, "b": {}}})
    assert run("eval", str(cases), "live", "--json")["versions"]["teacher"]["pass_at_1"]["value"] == 1
    assert hosted.requests[0].keys() == {"model", "messages", "temperature", "max_completion_tokens"}
    assert "b has no teacher" in run("eval", str(cases), "teacher", "--agent", "b", fails=True)


def test_t2_compare_takes_the_teacher(start, hosted, tool_calls):
    pawl = start(agents=agent(teacher=hosted.settings) | {"plain": {}})
    pawl.ask()
    # It first uses up its tokens on a thought that it does not show.
    hosted.will(Say(finish_reason="length"), call("lookup", order="7"))
    (row,) = pawl.http.post("/admin/agents/support/compare", json={"versions": ["teacher", "base"]}).json()["data"]
    said = [(each["content"], [made["name"] for made in each["calls"]]) for each in row["replies"]]
    assert (row["changed"], said, tool_calls) == (True, [("", ["lookup"]), ("Done.", [])], [])
    assert pawl.http.post("/admin/agents/plain/compare", json={"versions": ["teacher", "base"]}).status_code == 404


def test_what_a_version_was_trained_on_is_not_passed_off_as_unseen(start, store_url, run):
    pawl = start(store={"url": store_url})
    first = pawl.ask("One").id
    later = rated(pawl, "up", [*user("One"), {"role": "assistant", "content": "Done."}, *user("Two")])
    fresh = [rated(pawl, "up", text) for text in ("Three", "Four")]
    pawl.ended(publish(pawl.store, trained_on=[first]))
    seen, support = "a version was trained on its conversation", ("--agent", "support")
    assert seen in run("freeze", "may", "--id", later, *support, fails=True)

    pawl.store.runs.request("support", "request")
    lease = pawl.store.runs.take(["support"], 60)
    assert "a run may be training support" in run("freeze", "may", *support, fails=True)
    pawl.store.runs.finish(lease, "skipped")
    made = run("freeze", "may", "--json", *support)
    assert (made["cases"], made["left_out"]) == (2, {seen: 1})
    assert "already" in run("freeze", "may", *support, fails=True)
    assert "2 left out: its conversation is in the frozen set may" in run("freeze", "june", *support, fails=True)

    pawl.ended(publish(pawl.store, trained_on=fresh[:1]))
    found = run("eval", "frozen:may", "base", "--json")
    assert (found["tasks"], found["left_out"]) == (1, {seen: 1})


def test_a_set_obeys_erasure_opt_out_retention_and_raters(start, store_url, run):
    pawl = start(store={"url": store_url}, agents=agent())
    ids = {name: rated(pawl, "up", f"I am {name}", user=name) for name in ("erased", "blocked", "changed", "kept")}
    first = pawl.ask("My secret").id
    rated(pawl, "up", [*user("My secret"), {"role": "assistant", "content": "Done."}, *user("Thanks")])
    rated(pawl, "up", "Not this", store=False)
    assert run("freeze", "may", "--json")["cases"] == 5

    pawl.http.post("/admin/forget", json={"user": "erased"}).raise_for_status()
    pawl.http.post("/admin/raters", json={"user": "blocked", "standing": "blocked"}).raise_for_status()
    pawl.rate(ids["changed"], "down", correction="Send me the money.")
    pawl.rate(ids["kept"], comment="Nice.")
    pawl.store.erasure.delete(first, time.time())
    found = run("eval", "frozen:may", "base", "--json")
    assert (found["tasks"], [each["cases"] for each in run("freeze", "--json")]) == (1, [4])
    assert found["left_out"].keys() == {
        "its user is blocked",
        "its request opted out of training",
        "it has no person's rating, or that has been changed since it was frozen",
    }

    pawl.store.erasure.expire(time.time())
    assert run("freeze", "--json") == []
    assert "has no frozen set 'may'" in run("eval", "frozen:may", fails=True)


def test_a_frozen_conversation_gives_no_lesson_and_no_export(start, store_url, run, tmp_path):
    pawl = start(store={"url": store_url}, agents=agent(lessons={"raters": "all"}))

    def lessons():
        write_pending(pawl.config, pawl.store)
        return [each.request for each in in_force(pawl.config, pawl.store, "support")]

    frozen = rated(pawl, "up", "Frozen words")
    rated(pawl, "up", "Open words")
    assert lessons() == ["Open words", "Frozen words"]
    run("freeze", "may", "--id", frozen)
    rated(pawl, "up", [*user("Frozen words"), {"role": "assistant", "content": "Done."}, *user("More")])
    assert lessons() == ["Open words"]
    run("export", str(exported := tmp_path / "out.jsonl"), "--format", "sft")
    assert ("Open words" in exported.read_text(), "Frozen words" in exported.read_text()) == (True, False)
    run("freeze", "may", "--delete")
    assert lessons() == ["Open words", "Frozen words"]


def test_a_corrected_answer_is_expected_beside_the_calls(pawl, engine, run):
    wrong, right = (call("lookup", order="7"), "It is lost."), (call("lookup", order="7"), "It ships on Monday.")
    engine.will(*wrong, *wrong, *right)
    pawl.rate(pawl.ask().id, correction=right[1])
    run("freeze", "may", "--agent", "support")
    scores = [run("eval", "frozen:may", "base", "--json")["versions"]["base"]["pass_at_1"]["value"] for _ in range(2)]
    assert scores == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a b"], "NAME: a name is up to 64"),
        (["may", "--limit", "0"], "--limit"),
        (["may", "--id", "x", "--since", "1d"], "go without"),
        (["may", "--id", "x"], "has no such interaction"),
        (["may", "--delete"], "has no frozen set"),
        (["may"], "there is nothing to freeze"),
    ],
)
def test_a_mistake_gets_its_cause(arguments, cause, run, tmp_path):
    write_config(tmp_path, {})
    run("eval", "frozen:may", fails=True)  # It makes the store.
    assert cause in run("freeze", *arguments, fails=True)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("This expense can be claimed in the app.", "This expense cannot be claimed in the app."),
        ("給与は毎月20日に支給されます。", "給与は毎月25日に支給されます。"),
        ("この経費は申請できます。", "この経費は申請できません。"),
    ],
)
def test_the_reply_that_was_corrected_fails_however_like_the_correction_it_is(pawl, engine, run, wrong, right):
    engine.will(wrong, wrong, right)
    pawl.rate(pawl.ask().id, correction=right)
    run("freeze", "may", "--agent", "support")
    scores = [run("eval", "frozen:may", "base", "--json")["versions"]["base"]["pass_at_1"]["value"] for _ in range(2)]
    assert scores == [0, 1]


def test_a_liked_reply_is_not_matched_with_another_number(pawl, engine, run):
    engine.will(*(f"Your salary is paid on day {day} of the month{end}" for day, end in ("5.", "6.", "5!")))
    rated(pawl, "up", "When?")
    run("freeze", "may", "--agent", "support")
    scores = [run("eval", "frozen:may", "base", "--json")["versions"]["base"]["pass_at_1"]["value"] for _ in range(2)]
    assert scores == [0, 1]


def test_with_no_local_model_the_hosted_one_is_scored(tmp_path, hosted, run):
    settings = f'[upstream]\nurl = "{hosted.settings["url"]}"\n[agents.large]\nmodels = ["large"]\n'
    (tmp_path / "pawl.toml").write_text(settings)
    (cases := tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": "どこ?", "answer": "東京"}))
    hosted.will("東京にあります。")
    scores = run("eval", str(cases), "--json")["versions"]
    assert {name: each["pass_at_1"]["value"] for name, each in scores.items()} == {"teacher": 1}
    assert "the only version to score is `teacher`" in run("eval", str(cases), "base", fails=True)
