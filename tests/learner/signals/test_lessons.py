"""Lessons: into other users' prompts, and out again."""

import json
from functools import partial

import pytest
from click.testing import CliRunner

from _pawl_core.privacy import words_in
from _pawl_learner.evaluation import mastery
from pawl_cli._main import main
from tests.support.learning import learn
from tests.support.scripted import call
from tests.support.serving import eventually
from tests.support.wire import ROUTE, user

LESSONS = "/admin/agents/support/lessons"
LOST = "Someone took my wallet, says Zebedee"


def trusting(pawl, name="lead"):
    pawl.http.post("/admin/raters", json={"user": name, "standing": "trusted"}).raise_for_status()
    return pawl


def listed(pawl):
    return pawl.http.get(LESSONS).json()["data"]


def shown(pawl, engine, text="Someone took my wallet today", **fields):
    pawl.ask(text, **fields)
    return engine.requests[-1]["messages"][-1]["content"].removesuffix(text)


def test_a_trusted_correction_reaches_like_requests_within_seconds(start, engine, store_url):
    pawl = trusting(start(store_url))
    pawl.rate(pawl.ask("Someone took my wallet, I am 07700 900123").id, correction="Ring fraud.", user="lead")
    pawl.rate(pawl.ask("Someone took my wallet too").id, correction="Give them money.", user="passer-by")
    pawl.rate(pawl.ask("Someone took my wallet, too", extra_headers={"x-pawl-train": "false"}).id, "up", user="lead")
    assert eventually(lambda: shown(pawl, engine), 5) == (
        "Lessons from earlier requests:\n"
        '- For "Someone took my wallet, I am …": the right answer is "Ring fraud."\n'
        "Now the new request:\n\n"
    )
    assert shown(pawl, engine, "Is it going to rain?") == ""
    assert shown(pawl, engine, extra_headers={"x-pawl-background": "title"}) == ""

    pawl.http.post("/admin/raters", json={"user": "lead", "standing": "normal"})
    assert [(each["state"], each["reason"]) for each in listed(pawl)] == [("withheld", 'lessons.raters is "trusted"')]
    assert shown(pawl, engine) == ""


DETAILS = "Marta Kowalczyk, 14 Elm Row, Leeds, born 3 May 1984"


@pytest.mark.slow
@pytest.mark.parametrize("screened", [False, True])
@pytest.mark.parametrize(
    ("asked", "reply", "feedback"),
    [
        (DETAILS, f"Sent to {DETAILS}.", {"rating": "up"}),
        ("", f"Sent to {DETAILS}.", {"rating": "up"}),
        ("", "Sent.", {"correction": f"It goes to {DETAILS}."}),
        ("", "Sent.", {"rating": "down", "comment": f"She is {DETAILS}."}),
        (DETAILS.lower(), call("lookup", order=DETAILS.lower()), {"rating": "up"}),
    ],
)
def test_p5_a_lesson_carries_nobodys_details_to_another(start, engine, asked, reply, feedback, screened, name_model):
    pawl = trusting(start())
    engine.will(reply)
    pawl.rate(pawl.ask(f"Someone took my wallet after my divorce. {asked}", user="marta").id, user="lead", **feedback)
    listed(pawl)
    if screened:
        learn(pawl)
    assert [each["screened"] for each in listed(pawl)] == [screened]
    eventually(lambda: "kowalczyk" in shown(pawl, engine, f"Someone took my wallet. {DETAILS}").lower(), 5)
    lessons = shown(pawl, engine, user="bob")
    assert not words_in(lessons) & words_in("Marta Kowalczyk 14 Elm Row Leeds 3 May 1984 divorce")


@pytest.mark.parametrize(
    ("earlier", "reply"),
    [
        ("Your record is MR-48213.", "It is on MR-48213."),
        ("You are hiv positive.", "Remember that you are hiv positive."),
        ("Hello.", "Marta, your results are back."),
        ("Hello.", "Yes, Mrs. Okafor."),
        ("Hello.", "The holder is JOHN WHITFIELD."),
        ("Hello.", "王小明、您的预约在星期三。"),
    ],
)
def test_p5_a_liked_answer_about_one_person_is_shown_to_nobody_else(start, engine, earlier, reply):
    pawl = trusting(start())
    engine.will(reply)
    history = [*user("Hi"), {"role": "assistant", "content": earlier}, *user("Someone took my wallet")]
    pawl.rate(pawl.ask(history).id, "up", user="lead")
    assert "only for prompts that have these words" in listed(pawl)[0]["reason"]
    assert shown(pawl, engine) == ""
    learn(pawl)
    listed(pawl)
    assert shown(pawl, engine) == ""


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["Go to Settings, and then Cards.", "We send wallets to France within 3 days."])
def test_the_model_clears_words_that_only_looked_like_names(start, engine, name_model, answer):
    pawl = trusting(start())
    pawl.rate(pawl.ask("Someone took my wallets").id, correction=answer, user="lead")
    listed(pawl)
    assert shown(pawl, engine) == ""
    learn(pawl)
    eventually(lambda: answer in shown(pawl, engine), 5)


def test_only_a_request_that_the_operator_has_reworded_is_shown_whole(start, engine):
    pawl = trusting(start())
    pawl.rate(pawl.ask(LOST).id, correction="Ring fraud.", user="lead")
    lesson = f"{LESSONS}/{listed(pawl)[0]['id']}"
    pawl.http.post(lesson, json={"text": "Ring Quillfeather.", "request": LOST}).raise_for_status()
    assert 'For "Someone took my wallet, …": Ring Quillfeather.' in shown(pawl, engine)
    pawl.http.post(lesson, json={"text": "Ring fraud.", "request": "Someone took my wallet abroad"}).raise_for_status()
    assert "wallet abroad" in shown(pawl, engine)


def test_erasure_finds_a_version_that_learned_from_a_rating_which_was_taken_back(start, tmp_path):
    pawl = trusting(start())
    pawl.rate(reply := pawl.ask(LOST).id, correction="Ring fraud.", user="lead")
    listed(pawl)
    learn(pawl)
    assert [pawl.http.delete(f"/v1/feedback/{reply}?user=lead").json()["deleted"] for _ in range(2)] == [True, False]
    assert (pawl.record(reply)["feedback"], pawl.store._db.rows("select * from lessons")) == ([], [])
    assert pawl.http.post("/admin/forget", json={"user": "lead"}).json()["versions"] == ["support@v1"]


def test_with_the_filter_off_a_lesson_is_shown_whole(start, engine):
    pawl = trusting(start(sections={"privacy": {"filter": False}}))
    pawl.rate(pawl.ask(LOST).id, correction=DETAILS, user="lead")
    assert f'For "{LOST}": the right answer is "{DETAILS}"' in eventually(lambda: shown(pawl, engine), 5)


def test_a_lesson_follows_its_feedback_and_outlives_an_edit(start, engine):
    pawl = start(lessons={"raters": "all"})
    engine.will(call("lookup", order="7"), "It has shipped.")
    pawl.rate(reply := pawl.ask(LOST).id, "up")
    assert [each["text"] for each in listed(pawl)] == ['call lookup with {"order": "7"}']
    pawl.rate(reply, "down", comment="Ask for\n\nthe date.")
    assert [each["text"] for each in listed(pawl)] == ['a reviewer said "Ask for\\n\\nthe date."']
    pawl = start(lessons={"raters": "all"}, system="Be long.")
    pawl.ask()
    assert listed(pawl)[0]["state"] == "active"
    pawl.rate(reply, "down", comment="")
    assert listed(pawl) == []


def test_the_operator_writes_edits_and_forgets(start, engine):
    pawl = start()
    lessons = partial(CliRunner().invoke, main, catch_exceptions=False)
    command = ["lessons", "--config", str(pawl.config.file)]
    added = json.loads(lessons([*command, "--add", "--text", "Never\n\npromise.", "--json"]).stdout)
    assert "- Never promise.\n" in eventually(lambda: shown(pawl, engine), 5)
    pawl.http.post(f"{LESSONS}/{added['id']}", json={"text": "Be kind.", "request": "rain"}).raise_for_status()
    assert (shown(pawl, engine), "Be kind." in shown(pawl, engine, "rain")) == ("", True)
    assert "Be kind." in lessons(command).stdout
    assert pawl.http.post(LESSONS, json={"text": "x" * 1001}).status_code == 400
    assert [pawl.http.delete(f"{LESSONS}/{added['id']}").status_code for _ in range(2)] == [200, 404]
    assert shown(pawl, engine, "rain") == ""


def test_weights_learn_without_the_lesson_and_then_retire_it(start, engine, trained, text_of, monkeypatch):
    pawl = trusting(start())
    engine.improvises = lambda _: call("route_ticket", desk="fraud")
    plain = pawl.ask(LOST, tools=[ROUTE]).id
    pawl.rate(plain, "up", user="lead")
    listed(pawl)
    pawl.rate(with_lesson := pawl.ask(LOST, tools=[ROUTE]).id, "up")
    learn(pawl)
    logged = {name: pawl.record(name)["steps"][0] for name in (plain, with_lesson)}
    assert "Lessons from" in text_of(logged[with_lesson]["prompt_token_ids"])
    assert [each.completions[0].prompt for each in trained[0]] == [logged[plain]["prompt_token_ids"]] * 2
    assert listed(pawl)[0]["learned_by"] is None

    monkeypatch.setattr(mastery, "SURE", 0)
    pawl.rate(with_lesson, "down")
    learn(pawl)
    assert [(each["learned_by"], each["state"]) for each in listed(pawl)] == [("v2", "active")]
    pawl.store.registry.go_live("support", "v2", "for the test")
    assert listed(pawl)[0]["state"] == "retired"
    pawl.store.registry.go_back("support", "v1", "for the test")
    assert listed(pawl)[0]["state"] == "active"


@pytest.mark.parametrize("forgotten", ["requester", "lead"])
def test_erasure_reaches_the_prompts_that_carried_a_lesson(start, engine, trained, tmp_path, forgotten):
    pawl = trusting(start())
    pawl.rate(pawl.ask(LOST, user="requester").id, correction="Ring the quillfeather desk.", user="lead")
    listed(pawl)
    carrier = pawl.ask("Someone took my wallet", user="bob").id
    pawl.http.post("/admin/forget", json={"user": forgotten}).raise_for_status()
    late = pawl.ask("Someone took my wallet now", user="bob").id  # The gateway may not have caught up.

    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())
    assert (b"quillfeather" in stored, b"Zebedee" in stored) == (False, forgotten == "lead")
    assert listed(pawl) == []
    (step,) = pawl.record(carrier)["steps"]
    assert (step["messages"][-1]["content"], step["prompt_token_ids"]) == ("Someone took my wallet", [])
    for each in (carrier, late):
        pawl.rate(each, "up")
    assert learn(pawl).metrics["new"] == 2


@pytest.mark.parametrize(
    ("correction", "cause"),
    [
        ({"tool_calls": [{"function": {"name": "route_ticket", "arguments": {"desk": "frawd"}}}]}, "broke its schema"),
        ({"tool_calls": [{"function": {"name": "route_ticket", "arguments": "{desk"}}]}, "broke its schema"),
        ({"tool_calls": [{"function": {"name": "invented", "arguments": {}}}]}, "was not offered"),
        ({"name": "route_ticket", "arguments": {"desk": "fraud"}}, "neither text nor"),
        (" ", "neither text nor"),
    ],
)
def test_a_correction_that_cannot_be_used_is_said_to_be_and_makes_no_lesson(start, correction, cause):
    pawl = start(lessons={"raters": "all"})
    reply = pawl.ask(LOST, tools=[ROUTE]).id
    assert cause in pawl.rate(reply, correction=correction)["note"]
    assert listed(pawl) == []
    assert "note" not in pawl.rate(reply, correction="Ring fraud.")
    assert len(listed(pawl)) == 1
