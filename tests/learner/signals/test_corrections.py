"""Corrections and comments, from the feedback route to the trainer."""

import json
import math

import openai
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from _pawl_core import Step
from _pawl_core.chat import Correction, tool_call
from _pawl_learner.objectives.likelihood import Likelihood
from _pawl_learner.signals import comments
from _pawl_learner.signals.backing import is_backed
from _pawl_learner.training.gradients import summed_gradient
from _pawl_learner.types import Sample
from tests.support.learning import learn
from tests.support.samples import read
from tests.support.scripted import Say, call
from tests.support.wire import ROUTE, function


def routing(desk):
    return {"tool_calls": [{"function": {"name": "route_ticket", "arguments": {"desk": desk}}}]}


def test_the_loss_and_its_gradient_are_those_of_plain_fine_tuning(policy):
    correction = read(policy, Say("Sent.", [("route_ticket", {"desk": "fraud"})]).raw)
    with torch.no_grad():
        for weight in policy.weights.values():
            weight += 0.1 * torch.randn_like(weight)
    loss, gradient = summed_gradient(policy, [Sample([correction], Likelihood())])

    policy.model.set_attn_implementation("sdpa")
    labels = torch.tensor([[-100] * len(correction.prompt) + correction.tokens])
    # transformers averages over tokens, and Pawl sums.
    expected = policy.model(torch.tensor([correction.sequence]), labels=labels).loss * len(correction.tokens)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    expected_gradient = parameters_to_vector(torch.autograd.grad(expected, list(policy.weights.values())))
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=1e-5 * gradient.abs().max().item())


def test_a_correction_is_the_target_even_of_a_broken_reply(start, engine, trained, text_of, store_url):
    pawl = start(store_url)
    cards, fraud = (call("route_ticket", desk=desk) for desk in ("cards", "fraud"))
    cases = [
        (cards, routing("fraud"), fraud.raw),
        (cards, "Fraud, please.", fraud.raw),
        (Say("<tool_call>\n{oops"), routing("fraud"), fraud.raw),
        (Say("We close at five."), "We close at six.", "We close at six."),
    ]
    ids = []
    for number, (said, correction, _) in enumerate(cases):
        engine.will(said)
        ids.append(pawl.ask(f"Ticket {number}", tools=[ROUTE]).id)
        pawl.rate(ids[-1], correction=correction)
    assert learn(pawl).metrics["amended"] == 4

    samples = {sample.interactions[0]: sample for sample in trained[0]}
    for name, (*_, wanted) in zip(ids, cases, strict=True):
        (reply,) = samples[name].completions
        assert (text_of(reply.tokens), samples[name].approval) == (wanted, 1)
        assert reply.prompt == pawl.record(name)["steps"][0]["prompt_token_ids"]


def test_a_correction_that_cannot_be_used_says_why(start, engine, trained):
    pawl = start()
    engine.will(*[call("route_ticket", desk="cards")] * 2)
    broken, outvoted = (pawl.ask(text, tools=[ROUTE]).id for text in "ab")
    pawl.rate(broken, correction=routing("nowhere"))
    pawl.rate(outvoted, correction=routing("fraud"), user="ann")
    for name in ("bob", "cy"):
        pawl.rate(outvoted, "up", user=name)
    learn(pawl)
    reason = "its correction cannot be used: a tool call's arguments broke its schema: see desk"
    assert pawl.record(broken)["learning"]["reason"] == reason
    assert [(each.interactions, each.corrected, each.approval) for each in trained[0]] == [
        ((outvoted,), False, pytest.approx(2 / 3))
    ]
    with pytest.raises(openai.BadRequestError, match=r"tool_calls\.0\.function"):
        pawl.rate(broken, correction={"tool_calls": [{"name": "route_ticket"}]})


def test_switched_off_a_correction_is_a_thumb(start, trained):
    pawl = start(signals={"correction": False})
    pawl.rate(pawl.ask().id, correction="Hello there!")
    learn(pawl)
    assert [(each.corrected, each.approval) for each in trained[0]] == [(False, 0)]


@pytest.mark.parametrize(
    ("hinted", "plain", "best"),
    [
        # The original, then its candidates. The hint lifts the second candidate's odds among them from 1/4 to 3.
        ([0.2, 0.2, 0.6], [0.5, 0.4, 0.1], 1),
        # It names the mistake too.
        ([0.6, 0.1, 0.3], [0.5, 0.4, 0.1], 1),
        # It says nothing: the first candidate is likely either way.
        ([0.1, 0.75, 0.15], [0.2, 0.64, 0.16], None),
        # It confirms the original.
        ([0.98, 0.002, 0.018], [0.5, 0.4, 0.1], None),
        ([0.3, 0.7], [0.8, 0.2], 0),
        ([0.7, 0.3], [0.8, 0.2], None),
    ],
)
def test_a_retry_counts_only_if_the_hint_brought_it_about(hinted, plain, best):
    assert comments.best_supported(torch.tensor(hinted).log(), torch.tensor(plain).log()) == best


def test_a_retry_is_learned_without_its_hint_and_runs_no_tool(start, engine, trained, text_of, tool_calls, monkeypatch):
    monkeypatch.setattr(comments, "MIN_LIFT", -math.inf)  # A random model follows no hint.
    pawl = start()
    engine.will(call("lookup", order="1"), "It has shipped.", "Hello there!")
    looked_up, greeted = pawl.ask("Where is order 2?").id, pawl.ask("Hi").id
    pawl.rate(looked_up, "down", comment="It was order 2.")
    pawl.rate(greeted, "down", comment="Say it again.")
    right = call("lookup", order="2")
    engine.improvises = lambda body: right if "was order 2" in body["messages"][-1]["content"] else Say("Hello there!")
    learn(pawl)

    samples = {sample.interactions[0]: sample for sample in trained[0]}
    (reply,) = samples[looked_up].completions
    assert (text_of(reply.tokens), tool_calls) == (right.raw, ["1"])
    assert reply.prompt == pawl.record(looked_up)["steps"][0]["prompt_token_ids"]
    assert pawl.record(looked_up)["feedback"][0]["retry"]["step"] == 0
    assert (samples[greeted].corrected, samples[greeted].approval) == (False, 0)


BOOK = function("book_table", city={"type": "string"}, seats={"enum": [2, 4]}, outdoors={"type": "boolean"})
BOOKED = {"city": "Jose", "seats": 2, "outdoors": True}


@pytest.mark.parametrize(
    ("comment", "before", "after", "expected"),
    [
        ("We are 4.", BOOKED, BOOKED | {"seats": 4}, True),
        ("The seats are wrong.", BOOKED, BOOKED | {"seats": 4}, False),
        ("I never said outdoors.", BOOKED, BOOKED | {"outdoors": False}, False),
        ("I never said outdoors.", BOOKED, {"city": "Jose", "seats": 2}, True),
        ("I never said outdoors.", BOOKED, {"city": "Jose"}, False),
        ("It is San Jose.", BOOKED, BOOKED | {"city": "San Jose"}, True),
        ("It is San Jose.", BOOKED, BOOKED | {"city": "San Jose", "seats": 4}, False),
        ("Give the city in full.", BOOKED, BOOKED | {"city": "San Jose"}, True),
        ("Give the city in full.", BOOKED, BOOKED | {"city": ""}, False),
        ("The city is San Jose, and the seats are 4.", BOOKED, BOOKED | {"seats": 4}, False),
        ("The city is San Jose, and the seats are 4.", BOOKED, BOOKED | {"city": "San Jose", "seats": 4}, True),
        ("Try harder.", BOOKED, BOOKED | {"city": "San Jose"}, False),
        ("There are more of us.", {"seats": 2}, {"seats": 4}, True),
        ("You should have booked the table.", None, BOOKED, True),
        ("You should have done something.", None, BOOKED, False),
    ],
)
def test_a_retry_counts_only_if_the_comment_bears_out_each_change(comment, before, after, expected):
    def calls(arguments):
        return [tool_call("c", "book_table", json.dumps(arguments))] if arguments else []

    step = Step("tiny", "base", "", {}, [], [BOOK], tool_calls=calls(before))
    assert is_backed(Correction(0, "", calls(after)), step, comment) == expected


def booking(**arguments):
    return {"tool_calls": [{"function": {"name": "book_table", "arguments": BOOKED | arguments}}]}


@pytest.mark.parametrize(
    ("correction", "note", "learned"),
    [
        (
            json.dumps(BOOKED | {"city": "Reno", "seats": 4}),
            "",
            call("book_table", **BOOKED | {"city": "Reno", "seats": 4}).raw,
        ),
        ("Which Jose?", "call no tool", "Which Jose?"),
        ('book_table(city="Reno", seats=2)', "written as text", None),
        (booking(City="Reno"), "none of its tool's: city, outdoors, seats", None),
        (booking(seats="four", outdoors=1), "broke its schema: see outdoors, seats.", None),
        ('{"city": "Reno", "seats": 2}', "broke its schema: see outdoors.", None),
    ],
)
def test_a_correction_of_a_call_is_learned_as_it_was_meant_or_gets_a_note(
    start, engine, trained, text_of, correction, note, learned
):
    pawl = start()
    engine.will(call("book_table", **BOOKED))
    reply = pawl.ask("A table, please", tools=[BOOK]).id
    posted = pawl.http.post("/v1/feedback", json={"id": reply, "correction": correction}).json()
    assert note in posted["note"] if note else not posted.get("note")
    learn(pawl)
    assert [text_of(each.completions[0].tokens) for run in trained for each in run] == [learned] * bool(learned)


@pytest.mark.parametrize("given", [{"city": "Jose"}, {"city": "Jose", "seats": 2}, {}])
def test_a_disliked_call_that_lacks_a_required_argument_teaches_only_to_go_on(start, engine, trained, text_of, given):
    pawl = start()
    engine.will(call("book_table", **given))
    pawl.rate(pawl.ask("A table, please", tools=[BOOK]).id, "down")
    assert learn(pawl).version == "v1"

    ((reply,),) = (each.completions for each in trained[0])
    broken, whole = (call("book_table", **each).raw for each in (given, BOOKED))
    assert reply.trained == [len(reply.tokens) - 1]
    assert broken.startswith(text_of(reply.tokens[:-1]))
    assert [text.startswith(text_of(reply.tokens)) for text in (broken, whole)] == [False, True]


def test_a_guess_at_what_a_comment_wants_is_not_learned_and_the_argument_is_blamed(start, engine, trained, monkeypatch):
    monkeypatch.setattr(comments, "MIN_LIFT", -math.inf)
    pawl = start()
    engine.will(call("book_table", **BOOKED))
    reply = pawl.ask("A table, please", tools=[BOOK]).id
    pawl.rate(reply, "down", comment="The seats are wrong.")
    engine.improvises = lambda _: call("book_table", **BOOKED | {"outdoors": False})
    learn(pawl)

    (example,) = trained[0]
    (positions,) = example.completions[0].criticised
    assert not example.corrected
    assert min(example.chances_right[0][at] for at in positions & example.chances_right[0].keys()) < 0.9


def test_without_an_engine_the_thumb_is_still_learned(start, engine, trained):
    pawl = start()
    pawl.rate(pawl.ask().id, "down", comment="Be warmer.")
    engine.model = "another"
    run = learn(pawl)
    assert (run.version, trained[0][0].approval) == ("v1", 0)
    assert run.metrics["signal_problems"][0].startswith("comments were not used as hints")
