"""Corrections and other models' replies: what the gateway says of them, the learner trains and an export holds."""

import json
from contextlib import ExitStack
from functools import cache
from math import prod

import pytest
from trl import apply_chat_template

from _pawl_core.formats import format_of
from _pawl_dataio.exporting import export_data
from tests.learner.test_thinking import RIGHT, TICKET, TO_FRAUD, WRONG, corrected, routes, trained_text
from tests.support import tiny
from tests.support.families import FAMILIES, build_family
from tests.support.gateway import gateway
from tests.support.learning import learn
from tests.support.scripted import Say, ScriptedEngine
from tests.support.serving import running
from tests.support.wire import ROUTE

CONTROL, AS_TEXT = "spells one of the base model's control tokens", "a tool call written as text"
FRAUD_THEN_CARDS = [("route_ticket", {"desk": "fraud"}), ("route_ticket", {"desk": "cards"})]


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_models):
    return cache(lambda name: build_family(tmp_path_factory.mktemp(name), FAMILIES[name]))


@pytest.fixture
def start(tmp_path, models):
    """Restarts the gateway on a family's model."""
    with ExitStack() as stack:

        def start(family, **agent):
            stack.close()
            engine = ScriptedEngine(str(models(family)), tiny.load(models(family))[1])
            settings = {
                "engine": {"model": engine.model, "urls": [stack.enter_context(running(engine.app))]},
                "learner": {"promote": "manual"},
                "privacy": {"name_model": ""},
                "agents": {"support": agent},
            }
            pawl = stack.enter_context(gateway(tmp_path, settings))
            pawl.store.model_formats.publish(format_of(engine.tokenizer))
            return pawl, engine

        yield start


def correct(pawl, correction):
    reply = pawl.ask(TICKET, tools=[ROUTE]).id
    return reply, pawl.http.post("/v1/feedback", json={"id": reply, "correction": correction}).json().get("note")


def calling(calls):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]}


@pytest.mark.parametrize(
    ("family", "faults"),
    [
        ("qwen3", {"It is on. </think> It is hot.": CONTROL, "<tool_response>": CONTROL, "<tool_call> a": AS_TEXT}),
        ("llama3", {"a <|eot_id|> b": CONTROL, '{"name": "route_ticket", "parameters": {"desk": "fraud"}}': AS_TEXT}),
    ],
)
def test_the_gateway_and_the_learner_give_one_reason_for_a_correction_with_markup(start, trained, family, faults):
    pawl, _ = start(family, thinking=False)
    posted = [(*correct(pawl, text), fault) for text, fault in faults.items()]
    learn(pawl)
    assert not trained
    for reply, note, fault in posted:
        assert fault in (reason := pawl.record(reply)["learning"]["reason"])
        assert reason in note


def test_a_model_that_makes_one_call_at_a_time_learns_the_first(start, trained):
    pawl, engine = start("qwen3", thinking=False)
    engine.will(Say(calls=FRAUD_THEN_CARDS))
    pawl.rate(pawl.ask(TICKET, tools=[ROUTE]).id, "up")
    assert correct(pawl, calling(FRAUD_THEN_CARDS))[1] is None

    pawl, engine = start("llama3")
    engine.will(Say(calls=FRAUD_THEN_CARDS))
    pawl.rate(pawl.ask(TICKET, tools=[ROUTE]).id, "up")
    assert "only the correction's first call" in correct(pawl, calling(FRAUD_THEN_CARDS))[1]
    learn(pawl)
    first = FAMILIES["llama3"].calls("route_ticket", "desk", "fraud")
    assert [trained_text(engine, each.completions) for each in trained[0]] == [first] * 4


def test_likes_of_a_reply_count_for_less_once_others_have_corrected_it(start, trained):
    pawl, engine = start("llama3")
    sure = Say("Try again tomorrow.", logprob=-0.001)

    def chance_that_a_like_is_right():
        engine.will(sure)
        pawl.rate(liked := pawl.ask(TICKET).id, "up")
        learn(pawl)
        (example,) = (each for each in trained[-1] if each.interactions == (liked,))
        return prod(example.chances_right[0].values())

    before = chance_that_a_like_is_right()
    for _ in range(12):
        engine.will(sure)
        correct(pawl, "Call us.")
    assert chance_that_a_like_is_right() < before / 2


def test_a_status_is_about_the_present_model_and_a_reply_with_its_markup_can_be_corrected(start):
    pawl, engine = start("llama3")
    (plain, _), (tagged, _), (ended, _) = (correct(pawl, each) for each in ("Hello", "a </think> b", "a <|eot_id|> b"))
    engine.will("Well </think> no.")
    mended, _ = correct(pawl, "Hello")

    def learning():
        records = (pawl.record(each)["learning"] for each in (plain, tagged, ended, mended))
        return [(each["status"], bool(each["reason"]), each["versions"]) for each in records]

    learn(pawl)
    skipped, by_first, by_second = ("skipped", True, []), ("learned", False, ["v1"]), ("learned", False, ["v2"])
    assert learning() == [by_first, by_first, skipped, by_first]
    pawl, engine = start("qwen3", thinking=False)
    assert learning()[0] == ("waiting", False, [])
    learn(pawl)
    assert learning() == [by_second, skipped, by_second, by_second]


def test_an_export_has_the_thought_that_leads_to_a_correction_or_leaves_its_row_out(start, tmp_path):
    pawl, engine = start("qwen3")

    def export(kind, masked=True):
        path, options = tmp_path / "rows.jsonl", {"force": True, "masked": masked, "advance": lambda: None}
        report = export_data(pawl.config, pawl.store, "support", kind, path, **options)
        return list(map(json.loads, path.read_text().splitlines())), report["left_out"]

    corrected(pawl, engine)
    engine.will(Say(calls=FRAUD_THEN_CARDS[1:]))
    off = pawl.ask("Other", tools=[ROUTE], extra_body={"chat_template_kwargs": {"enable_thinking": False}}).id
    pawl.rate(off, correction=TO_FRAUD)
    missing = {"the model thinks, and the learner has stored no thought that leads to its reply": 1}
    for kind, count in {"sft": 1, "dpo": 1, "kto": 3}.items():
        rows, left_out = export(kind)
        assert (len(rows), rows[-1]["id"], left_out) == (count, off, missing)

    engine.will(routes("fraud", f"{RIGHT} Tell ann@example.com now."))
    learn(pawl)
    (row, plain), left_out = export("dpo")
    assert (row["private"], left_out) == (True, {})
    thinks, direct = (apply_chat_template(each, engine.tokenizer, [ROUTE]) for each in (row, plain))
    assert thinks["chosen"].startswith(f"<think>\n{RIGHT} Tell [private] now.\n</think>")
    assert thinks["rejected"].startswith(f"<think>\n{WRONG}\n</think>")
    assert direct["prompt"].endswith("<think>\n\n</think>\n\n")
    assert direct["chosen"].startswith("<tool_call>")
    assert "ann@example.com" in export("sft", masked=False)[0][0]["completion"][0]["reasoning_content"]
