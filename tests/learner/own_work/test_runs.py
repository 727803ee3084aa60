"""Runs with `own_work`, from the config to a version."""

import json
import re
from dataclasses import replace
from itertools import count

import pytest

from _pawl_control import ErasureManager
from _pawl_core.chat import tool_call
from _pawl_learner.own_work.resting import has_own_work
from _pawl_learner.training.trainer import Trainer
from _pawl_store import HELD_OUT
from pawl_environments._tasks import Freeze, PersonalDetails, Recordings, TurnLog
from tests.learner.own_work.conftest import ASKING, IMITATING, INVENTING, prompts
from tests.support.learning import learn, rated
from tests.support.scripted import Fail, Say, call

# Where all attempts at a task score the same, this recipe takes no gradient step, which saves time.
UNTRAINED = {"recipe": "grpo"}


def tasks_of(pawl):
    return pawl.store.own_work.tasks("support")


def test_on_day_one_an_agent_practises_written_tasks_and_no_live_tool_is_called(start, engine, live_calls, command):
    pawl = start({"learner": {"promote": "gated"}}, new_tasks=18, episodes=4)
    run = learn(pawl)

    assert live_calls == []
    assert run.metrics["own_work"]["written"] == {engine.model: 18}
    assert (run.metrics["practice"]["episodes"], run.metrics["practice"]["passed"]) == (4, {"(written)": 0.5})
    assert pawl.store.registry.version("support", run.version).recipe.endswith("+model-labelled")
    results = [each["messages"][-1]["content"] for each in engine.requests if each["messages"][-1]["role"] == "tool"]
    assert results
    assert all(each.startswith('imitated {"order": "') for each in results)
    assert all("response_format" in each for each in engine.requests[:36])

    listed = command("tasks", "--json")
    assert {(each["tool"], each["model_labelled"]) for each in listed} == {("track", True), ("refund", True)}
    assert all(value in each["request"] for each in listed for value in each["arguments"].values())
    incomplete = [each for each in listed if each["incomplete"]]
    assert (len(incomplete), any("order" in each["arguments"] for each in incomplete)) == (6, False)
    assert {each["split"] for each in incomplete} == {"train", "test"}
    tests = {each["request"] for each in listed if each["split"] == "test"}
    assert len(tests) == 6
    assert not any(each["attempts"] for each in listed if each["request"] in tests)
    assert any(check["name"] == "(written)" for check in run.metrics["gate"]["checks"])
    assert command("eval", "written", "base", "--json")["tasks"] == 6
    assert live_calls == []

    assert all(each in command("tasks") for each in (listed[0]["id"], "ask for the order that track", "9 for track"))
    command("tasks", "--forget", listed[0]["id"])
    assert "no written task" in command("tasks", "--forget", listed[0]["id"], fails=True)
    assert command("tasks", "--forget", "all", "--json") == {"deleted": 17}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"words": lambda task, _: f"Please {task} it."}, "its request lacks a value of its call"),
        ({"is_right": lambda _: False}, "no attempt solved it"),
    ],
)
def test_a_task_that_cannot_be_checked_or_solved_is_not_kept(start, model, fault, reason):
    vars(model).update(fault)
    run = learn(pawl := start())
    assert (run.status, run.metrics["own_work"]["left_out"], tasks_of(pawl)) == ("skipped", {reason: 4}, [])
    assert run.reason.startswith(f"none of its own work can be practised: {reason}")

    def is_due():
        return has_own_work(pawl.config, pawl.store, pawl.store.registry.state("support"), "schedule")

    asked = pawl.ask().id
    assert not is_due()
    pawl.store.own_work.mark("support", [asked])
    assert is_due()


def test_an_agent_that_always_guesses_is_shown_how_to_ask_and_learns_that_without_the_hint(start, engine, model):
    model.is_right = lambda request: bool(re.search(r"A\d|Hint: ", request))
    run = learn(pawl := start(new_tasks=18, episodes=32, groups_per_batch=1))

    assert sum(each.incomplete for each in tasks_of(pawl)) == 6
    results = {(each.incomplete, each.passes / each.attempts) for each in tasks_of(pawl) if each.attempts}
    assert results == {(True, 0), (False, 1)}
    practice = run.metrics["practice"]
    assert practice["hinted"] == practice["hinted_passes"] > 0
    hints = [each["messages"][-1]["content"].partition("Hint: ") for each in engine.requests]
    assert all(" order" in hint and not re.search(r"A\d", request) for request, _, hint in hints if hint)


def test_an_agent_that_comes_to_ask_for_what_it_was_given_is_shown_the_call(start, engine, model):
    attempt = model._attempt
    model.is_right = lambda _: True
    # It solves each task once, so that the task is kept.
    model._attempt = lambda text: Say("Which?") if model.attempts[text] and "Hint: " not in text else attempt(text)
    practice = learn(start(new_tasks=18, episodes=32, groups_per_batch=1)).metrics["practice"]

    assert practice["hinted"] == practice["hinted_passes"] > 0
    hints = [each["messages"][-1]["content"].partition("Hint: ") for each in engine.requests]
    assert all(re.search(r"A\d+", request)[0] in hint for request, _, hint in hints if hint)


@pytest.mark.parametrize(("asks", "results"), [("always", ["failed", "ok"]), ("rightly", ["ok", "ok"])])
def test_asking_back_neither_hides_lost_calls_nor_skips_a_canary(start, engine, model, monkeypatch, asks, results):
    # A random model makes no valid call, so any change in that chance is noise.
    monkeypatch.setattr("_pawl_learner.training.trainer._VALID_CALLS_KEPT", 0)
    model.is_right = lambda request: bool(re.search(r"A\d|Hint: ", request))

    def answer(body):
        is_asking = asks == "always" or not re.search(r"A\d", str(body["messages"]))
        return Say("Which?") if body["model"] != engine.model and "tools" in body and is_asking else model(body)

    engine.improvises = answer
    run = learn(start({"learner": {"promote": "gated"}}, new_tasks=54, episodes=12))
    gate = run.metrics["gate"]
    checks = [each for each in gate["checks"] if each["name"].startswith("(written")]
    assert "it passes 100% of 6 test tasks, and the live version 0%" in checks[1]["text"]
    assert [each["result"] for each in checks] == results
    assert (gate["verdict"], gate["favoured"]) == ("rejected" if asks == "always" else "passed", False)


def test_a_version_that_is_not_live_yet_is_scored_by_default(start, model, command):
    model.is_right = lambda _: True
    run = learn(start(episodes=2))
    assert list(command("eval", "written", "--json")["versions"]) == ["base", run.version]


def test_the_writer_tries_again_and_a_tool_that_got_no_task_is_named(start, model):
    tries, words = count(), model.words
    model.words = lambda task, values: words(task, values) if task == "track" and next(tries) > 2 else "Do it."
    model.is_right = lambda request: "track" in request
    figures = learn(start(new_tasks=6, episodes=2, **UNTRAINED)).metrics["own_work"]
    assert figures["left_out"]["its request lacks a value of its call"] >= 2
    assert (sum(figures["written"].values()) >= 2, figures["problems"]) == (True, ["no task could be kept for refund"])


def test_more_is_written_of_what_fails(start, model):
    pawl = start(new_tasks=6, episodes=12, **UNTRAINED)
    model.is_right = lambda request: "track" in request or model.attempts[request] == 1
    learn(pawl)
    earlier = tasks_of(pawl)
    assert {(each.tool, each.passes > 0) for each in earlier if each.attempts} == {("track", True), ("refund", False)}

    learn(pawl)
    new = [each.tool for each in tasks_of(pawl) if each.id not in {task.id for task in earlier}]
    assert new.count("refund") >= 4
    assert "track" in new


def test_a_marked_correction_is_practised_and_gives_its_label_to_new_tasks(start, engine, model, command):
    pawl, model.is_right = start(new_tasks=1, episodes=4, **UNTRAINED), lambda _: True
    engine.will(call("refund", order="A7", reason="late"), "Sorry.")
    asked = pawl.ask("A7 came in pieces, refund it").id
    right = tool_call("c", "refund", json.dumps({"order": "A7", "reason": "broken"}))
    pawl.rate(asked, "down", correction={"role": "assistant", "tool_calls": [right]})
    assert "no such interaction" in command("tasks", "--more-like", "chatcmpl-0", fails=True)
    command("tasks", "--more-like", asked)
    model.words = lambda task, values: f"{values[0]} is smashed, so {task} it"
    run = learn(pawl)

    (task,) = tasks_of(pawl)
    assert (task.interaction, task.implied, task.arguments["reason"]) == (asked, ["reason"], "broken")
    assert task.arguments["order"] != "A7"
    assert run.metrics["own_work"]["tasks"] == {"(written)": 1, "(marked)": 1}
    assert pawl.store.own_work.marked("support") == []

    # The label goes when the correction does.
    pawl.rate(asked, "down", correction="")
    model.words = lambda *_: ""
    assert "(written)" not in learn(pawl).metrics["own_work"]["tasks"]


def test_a_version_that_practised_on_a_request_is_found_when_its_user_is_erased(start, engine, live_calls, store_url):
    pawl = start({"store": {"url": store_url}}, episodes=4)
    asked = pawl.ask("I am Ann Lee, ann@example.com. Please track A7", user="ann").id
    live_calls.clear()
    engine.requests.clear()
    run = learn(pawl)

    assert live_calls == []
    assert pawl.store.lineage.trained_on("support", run.version) == [asked]
    assert sorted(each.interaction or "" for each in tasks_of(pawl)) == ["", "", asked, asked]
    shown = json.dumps([prompts(engine, kind) for kind in (INVENTING, ASKING, IMITATING)])
    assert "Please track" in shown
    assert "is with [private]" in shown
    assert not re.search("Ann|Lee|ann@", shown)

    pawl.store.own_work.mark("support", [asked])
    assert ErasureManager(pawl.config, pawl.store).forget(user="ann")["versions"] == [f"support@{run.version}"]
    assert [each.interaction for each in tasks_of(pawl)] == [None, None]
    assert pawl.store.own_work.marked("support") == []


def test_requests_that_may_not_be_learned_from_reach_no_prompt(start, engine, command):
    pawl = start({"learner": {"promote": "gated"}, "gate": {"held_out": 0.5}}, episodes=4)
    held_out = rated(pawl, "down", "track A1, secretly")
    frozen = rated(pawl, "up", "track A2, secretly")
    Freeze(name="may", ids=[frozen]).execute(pawl.store, "support")
    opted_out = pawl.ask("track A3, secretly", extra_headers={"x-pawl-train": "false"}).id
    blocked = pawl.ask("track A4, secretly", user="eve").id
    command("raters", "--user", "eve", "--block")
    allowed = pawl.ask("track A5, openly").id
    assert pawl.store.own_work.mark("support", [held_out, frozen, opted_out, blocked]) == 3
    engine.requests.clear()
    run = learn(pawl)

    assert pawl.record(held_out)["learning"]["reason"] == HELD_OUT
    assert pawl.store.lineage.trained_on("support", run.version) == [allowed]
    # The gate asks its held-out prompts last, and greedily.
    before_the_gate = json.dumps([each for each in engine.requests if each["temperature"]] + prompts(engine, IMITATING))
    assert ("openly" in before_the_gate, "secretly" in before_the_gate) == (True, False)
    assert not re.search(r"A[1-4]\b", before_the_gate)


@pytest.mark.parametrize(
    ("role", "practice", "calls"),
    [
        ("teacher", {}, 8),
        ("teacher", {"writer_calls": 3}, 3),
        ("teacher", {"writer": "base"}, 0),
        ("teacher that may not be learned from", {}, 0),
        ("judge", {}, 5),
    ],
)
def test_a_hosted_model_writes_within_its_limits_and_then_the_base_model(start, hosted, model, role, practice, calls):
    teacher = {"teacher": hosted.settings | {"learn_unrated": role == "teacher"}}
    agent = {"judges": ["a"]} if role == "judge" else teacher
    sections = {"judges": {"a": hosted.settings | {"daily_calls": 10}}}
    pawl = start(sections, agent, episodes=2, **UNTRAINED, **practice)
    model.is_right = lambda _: True
    learn(pawl)
    assert len(hosted.requests) == calls
    assert len(tasks := tasks_of(pawl)) == 4
    assert sum(each.writer == "large" for each in tasks) == max(calls - 4, 0)


def test_a_hosted_writer_may_solve_what_the_agent_cannot_and_its_failure_is_reported(start, hosted, model):
    pawl = start(agent={"teacher": hosted.settings}, episodes=2, **UNTRAINED)
    model.is_right = lambda _: False
    assert learn(pawl).metrics["own_work"]["written"] == {"large": 4}

    hosted.improvises = lambda _: Fail(401, "the key sk-123 is wrong")
    model.is_right = lambda _: True
    figures = learn(pawl).metrics["own_work"]
    assert figures["problems"] == ["the teacher of support answered 502, so the base model wrote"]
    assert list(figures["written"].values()) == [4]


def test_a_recording_is_patched_after_a_wrong_step_and_each_step_trains_on_its_own_prompt(
    start, engine, live_calls, monkeypatch
):
    batches, train = [], Trainer.train

    def spying(self, samples, monitored, practice, **options):
        batches.extend(practice)
        return train(self, samples, monitored, batches, **options)

    monkeypatch.setattr(Trainer, "train", spying)
    pawl = start(own_work=False, requests=True, concurrency=1, episodes=2, recipe="grpo")
    first, second = call("track", order="A7"), call("refund", order="A7", reason="late")
    engine.will(first, second, "Refunded.")
    rated(pawl, "up", "Sort out A7.")
    live_calls.clear()
    engine.requests.clear()
    # Each attempt has one wrong step, so as wholes they tie.
    engine.will(Say("No idea."), second, "Done.", Say("Looking.", first.calls), call("track", order="B1"), "Done.")
    practice = learn(pawl).metrics["practice"]

    assert (live_calls, practice["passed"]) == ([], {"(requests)": 0})

    def history(number):
        messages = engine.requests[number]["messages"][1:]
        return [(m["content"], [each["function"]["name"] for each in m.get("tool_calls", [])]) for m in messages]

    found = ("A7 is with Ann Lee, ann@example.com", [])
    assert history(1) == [("", ["track"]), found]
    assert history(5) == [("Looking.", ["track"]), found, ("", ["refund"]), ("Refunded.", [])]
    # Each trained step, as the number of the first request that had its prompt, and whether it is made likelier.
    seen = [engine._tokens(each, Say())[0] for each in engine.requests]
    samples = [sample for batch in batches for sample in batch.samples]
    trained = [(seen.index(step.prompt), s.objective.advantages[0] > 0) for s in samples for step in s.completions]
    assert sorted(trained) == [(0, False), (0, True), (1, True), (4, False)]


def test_a_case_in_steps_passes_only_along_its_recording(start, engine, command, tmp_path):
    start()
    late = {"order": "A7", "reason": "late"}
    calls = [
        {"step": 2, "name": "refund", "arguments": late},
        *({"step": 1, "name": "track", "arguments": {"order": order}} for order in ("A7", "A8")),
    ]
    (file := tmp_path / "steps.jsonl").write_text(json.dumps({"prompt": "Go.", "calls": calls, "answer": "done"}))

    def passes(*replies):
        engine.will(*replies)
        scores = command("eval", str(file), "base", "--json")["versions"]["base"]
        assert not engine.script
        return scores["pass_at_1"]["value"]

    seven, eight, refund = call("track", order="A7"), call("track", order="A8"), call("refund", **late)
    assert passes(eight, seven, refund, "Done.") == passes(Say(calls=seven.calls + eight.calls), refund, "Done.") == 1
    assert passes(refund, refund, "Done.") == passes(seven, eight, refund, "No.") == 0

    file.write_text(json.dumps({"prompt": "Go.", "calls": [calls[0], {"name": "track"}]}))
    assert 'either every call has a "step"' in command("eval", str(file), "base", fails=True)


def test_a_keys_tasks_are_shown_only_that_keys_calls(start):
    pawl = start()
    ids = [pawl.ask(f"track A{number}").id for number in (1, 2)]
    ours, theirs = TurnLog(pawl.store, "support").read(ids)
    theirs = replace(theirs, asker=replace(theirs.asker, key="other"))
    recordings = Recordings([ours, theirs], PersonalDetails(pawl.config.privacy))
    assert [recordings.for_key(key)[1] for key in (ours.asker.key, "other", None)] == [{ids[0]}, {ids[1]}, set()]


def test_an_attempt_at_a_liked_request_is_left_out_if_it_repeats_a_name(start, engine):
    pawl = start(own_work=False, requests=True, concurrency=1, episodes=2, **UNTRAINED)
    engine.will("It is on its way.", "It is on its way, Ottoline.", "It is on its way.")
    rated(pawl, "up", "I am Ottoline Brandt. Where is my parcel?")
    assert learn(pawl).metrics["practice"]["missing"] == {"it holds a secret or a personal detail": 1}


def test_commands_say_why_there_is_nothing_to_list_or_score(start, command, tmp_path):
    start({"agents": {"first": {}, "support": {"mcp_servers": ["shop"], "practice": {"own_work": True}}}})
    assert "`pawl train` writes some" in command("tasks", "--agent", "support")
    assert "support has no written tasks" in command("eval", "written", fails=True)
    (file := tmp_path / "bare.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    assert "has only bare prompts" in command("eval", str(file), fails=True)
