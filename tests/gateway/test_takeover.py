"""A student is compared in shadow, and then answers where it is sure. The hosted model is the provider's stand-in."""

import json
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import pytest
import torch
from click.testing import CliRunner

from _pawl_core import BASE, Version, VersionState
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training import checkpoints
from _pawl_learner.training.trainer import Trainer
from pawl_cli._main import main
from tests.control.test_canary import offer, state
from tests.engine.served import serve
from tests.support.airline import answering, create_airline
from tests.support.gateway import gateway
from tests.support.messages import named_events, post
from tests.support.provider import KEY, Provider, refusal
from tests.support.scripted import MODEL, Fail, Say, ScriptedEngine
from tests.support.serving import eventually, running
from tests.support.toolbox import create_toolbox
from tests.support.wire import user

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": ORDER}}]
SURE, UNSURE = -0.001, -0.05
_numbers = count()


def student(body):
    """It is right and sure on an easy request, and wrong and unsure on a hard one."""
    is_easy = "easy" in json.dumps(body["messages"])
    if body["messages"][-1]["role"] == "tool":
        return Say(body["messages"][-1]["content"], logprob=SURE if "unclear" not in str(body["messages"]) else UNSURE)
    return Say(calls=[("lookup", {"order": "7" if is_easy else "8"})], logprob=SURE if is_easy else UNSURE)


@pytest.fixture
def provider():
    with running((provider := Provider()).app) as provider.url:
        yield provider


@pytest.fixture
def front(tmp_path, provider, engine):
    with ExitStack() as stack:

        def start(agent=None, servers=None, **settings):
            engine.improvises = student
            settings = {
                "upstream": {"url": f"{provider.url}/v1"},
                "engine": {"model": MODEL, "urls": [engine.url]},
                "agents": {"support": {"models": ["gpt-4o"], **(agent or {})}},
            } | settings
            pawl = stack.enter_context(gateway(tmp_path, settings, servers))
            pawl.openai.api_key = KEY
            return pawl

        yield start


def ask(pawl, word="easy", tools=TOOLS, **fields):
    """Returns the log's record."""
    fields |= {"tools": tools} if tools else {}
    return pawl.record(pawl.ask(f"An {word} one, {next(_numbers)}", model="gpt-4o", **fields).id)


def pairs_of(pawl, *versions):
    return pawl.store.shadow_pairs.latest("support", versions or ["v1"], 1000, pawl.store.raters.trust("support"))


def shadow(pawl, words, version="v1", steps=1, **fields):
    """Offers a version, and sends requests that it sees in shadow."""
    offer(pawl)
    eventually(lambda: state(pawl, version) == "shadow")
    records = [ask(pawl, word, **fields) for word in words]
    taught = sum(each["version"] == "teacher" for each in records)
    eventually(lambda: len(pairs_of(pawl, version)) == steps * taught)
    return records


def take_over(pawl, **options):
    shadow(pawl, ["hard"] * 8 + ["easy"] * 36, **options)
    eventually(lambda: ask(pawl, tools=options.get("tools", TOOLS))["version"] == "v1")


def standing(pawl):
    return eventually(lambda: pawl.admin("/agents/support")["shadow"])["standing"]


def test_a_student_answers_where_it_is_sure_and_its_teacher_the_rest(front, provider, engine):
    pawl = front()
    take_over(pawl)
    canary = pawl.admin("/agents/support")["canary"]
    for stream in (False, True):
        hard = ask(pawl, "hard", stream=stream, service_tier="flex")
        assert (hard["version"], hard["canary"], len(hard["steps"])) == ("teacher", None, 1)
        assert "7" in hard["reply"]["tool_calls"][0]["function"]["arguments"]
        assert provider.bodies[-1]["service_tier"] == "flex"

    # The random slice has requests that the student was sure of, and only it costs a call.
    before, easy = len(provider.requests), [ask(pawl, stream=bool(number % 2)) for number in range(100)]
    in_slice = sum(each["version"] == "teacher" for each in easy)
    assert 0 < in_slice == len(provider.requests) - before < 25
    assert {each["canary"] for each in easy} == {canary["id"]}
    eventually(lambda: {each.weight for each in pairs_of(pawl)} == {1, 10})
    assert ask(pawl, n=2)["version"] == "teacher"

    shown = [
        CliRunner().invoke(main, [name, "--config", str(pawl.config.file)]).output for name in ("status", "versions")
    ]
    assert all("v1 answers about" in each and "where it is sure" in each for each in shown)
    (decision, *_) = pawl.admin("/agents/support/versions/v1")["decisions"]
    assert "in shadow it gave its teacher's reply" in decision["reason"]

    # A hopeless draft is stopped at its first token.
    engine.will(Say("Never seen by anyone", logprob=-9, gate=threading.Event()))
    assert ask(pawl, "hard", extra_headers={"x-pawl-train": "false"})["version"] == "teacher"

    # A limit that was chosen for the teacher's context does not keep the student from answering.
    engine.context_tokens, key = 4000, {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
    assert "v1" in (ask(pawl, max_tokens=32_000)["version"] for _ in range(10))
    fields = {"model": "gpt-4o", "max_tokens": 32_000, "tools": [{"name": "lookup", "input_schema": ORDER}]}
    streams = [post(pawl, headers=key, messages=user("easy"), stream=True, **fields) for _ in range(30)]
    assert all(each.is_success for each in streams)  # Those in the random slice too.
    own = next(each for each in streams if each.headers["x-pawl-version"] == "v1")
    assert named_events(own)[-2]["delta"]["stop_reason"] == "tool_use"

    # A chain of responses goes on, whoever wrote the last.
    replies = (
        pawl.openai.responses.create(model="gpt-4o", input="easy", tools=[{"type": "function", **TOOLS[0]["function"]}])
        for _ in count()
    )
    first = next(each for each in replies if each.output[0].type == "function_call")
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Shipped."}
    assert (
        pawl.openai.responses.create(model="gpt-4o", input=[result], previous_response_id=first.id).output_text
        == "Shipped."
    )


def test_a_student_does_not_pass_on_the_latest_burst_while_other_requests_wait(front, engine):
    pawl, held = front(), threading.Event()
    engine.improvises = lambda body: replace(student(body), logprob=SURE, gate=held)
    offer(pawl)
    eventually(lambda: state(pawl) == "shadow")
    for word in ["hard"] * 48 + ["easy"] * 48:
        ask(pawl, word)
    added, add = [], pawl.store.shadow_pairs.add
    pawl.store.shadow_pairs.add = lambda agent, pairs: (added.extend(pairs), add(agent, pairs))
    held.set()
    eventually(lambda: len(added) >= 48)
    # The first eight were drawn before the burst.
    assert 4 < sum(each.agrees for each in added[8:48]) < 36
    assert state(pawl) == "shadow"


def test_a_promoted_student_answers_within_its_own_context(front, engine):
    pawl, engine.context_tokens = front(), 4000
    offer(pawl)
    pawl.http.post("/admin/agents/support/promote", json={"version": "v1"}).raise_for_status()
    assert ask(pawl, max_tokens=32_000)["version"] == "v1"


def test_the_provider_is_not_asked_for_items_that_a_local_model_wrote(front, provider, engine):
    create = front().openai.responses.create
    engine.will(Say("Mine.", reasoning="Hm."))
    items = create(model="support@base", input="Hi").output
    create(model="gpt-4o", input=[*user("Hi"), *(each.to_dict() for each in items), *user("More")])
    sent = provider.bodies[-1]["input"]
    assert [(each["role"], "id" in each) for each in sent] == [("user", False), ("assistant", False), ("user", False)]

    references = [{"type": "item_reference", "id": each.id} for each in items]
    create(model="gpt-4o", input=[*user("Hi"), *references, *user("More")])
    assert [each["content"] for each in provider.bodies[-1]["messages"]] == ["Hi", "Mine.", "More"]


def test_a_reply_that_only_passes_on_a_question_does_not_wait_for_the_shadow(front):
    with running(create_airline([]).streamable_http_app()) as url:
        agent = {"mcp_servers": ["airline"], "allow_tools": ["rebook"], "require_approval": ["rebook"]}
        pawl = front(agent, {"airline": {"url": f"{url}/mcp"}})
        offer(pawl)
        question = pawl.ask(answering(user("Hi"), pawl.ask(model="gpt-4o")), model="gpt-4o")
        assert pawl.record(question.id)["steps"] == []
        eventually(lambda: not pawl.store.shadow_pairs.unpaired(pawl.store.registry.version("support", "v1"), 1))


def test_if_either_side_is_down_the_other_answers_but_only_once_the_student_has_passed(front, provider, engine):
    pawl = front()
    offer(pawl)
    provider.script = [refusal(503, "Overloaded.")]
    body = {"model": "gpt-4o", "messages": user("hard"), "tools": TOOLS}
    headers = {"authorization": f"Bearer {KEY}", "x-pawl-train": "false"}
    assert pawl.post_chat(headers, **body).status_code == 503

    for word in ["hard"] * 8 + ["easy"] * 36:
        ask(pawl, word)
    eventually(lambda: ask(pawl)["version"] == "v1")
    eventually(lambda: not pawl.store.shadow_pairs.unpaired(pawl.store.registry.version("support", "v1"), 1))
    for stream in (False, True):
        provider.script = [refusal(429, "Slow down.")]
        record = ask(pawl, "hard", stream=stream)
        assert (record["version"], record["canary"], len(record["steps"])) == ("v1", None, 1)
    provider.script, engine.improvises = [refusal(429, "Slow down.")], lambda _: Say("Perhaps.", logprob=-9)
    assert ask(pawl, "hard")["reply"]["content"] == "Perhaps."
    provider.script, engine.improvises = [refusal(400, "No good.")], student
    assert pawl.post_chat(headers, **body).status_code == 400

    engine.will(Fail(500, "Out of memory."), Fail(500, "Out of memory."))
    provider.script = [refusal(503, "Overloaded.", retry_after="7")]
    response = pawl.post_chat(headers, **body)
    assert (response.status_code, response.headers["retry-after"]) == (503, "7")
    engine.will(Say("Half a", logprob=SURE, breaks_off=True))
    assert ask(pawl, stream=True)["reply"]["content"] is None


def test_no_tool_runs_in_shadow_or_for_a_dropped_draft_and_a_turn_can_mix_both(front, tool_calls):
    with running(create_toolbox(tool_calls).streamable_http_app()) as url:
        pawl = front(
            {"mcp_servers": ["box"], "allow_tools": ["lookup"]}, {"box": {"url": f"{url}/mcp"}}, gate={"max_loss": 0.1}
        )
        records = shadow(pawl, ["hard"] * 4 + ["easy"] * 36, steps=2, tools=None)
        assert tool_calls == ["7"] * len(records)
        eventually(lambda: ask(pawl, tools=None)["version"] == "v1")
        tool_calls.clear()
        assert (ask(pawl, "hard", tools=None)["version"], tool_calls) == ("teacher", ["7"])
        mixed = eventually(lambda: (each := ask(pawl, "easy, unclear", tools=None))["version"] == "v1" and each)
        assert [step["version"] for step in mixed["steps"]] == ["v1", "teacher"]
        assert (mixed["reply"]["content"], bool(mixed["canary"])) == ("order 7 has shipped", True)


def test_a_student_that_never_calls_tools_answers_nobody(front, engine, provider):
    """Even where it is sure, and most requests need no tool, and it gives just its teacher's reply to those."""
    pawl = front()
    engine.improvises = lambda _: Say("Hello there.", logprob=SURE)
    ask(pawl)
    offer(pawl)
    records = [ask(pawl, tools=TOOLS if number == 63 else None) for number in range(64)]
    eventually(lambda: "in 64 steps in shadow it made no valid call" in standing(pawl))
    assert {each["version"] for each in [*records, ask(pawl, tools=None)]} == {"teacher"}
    provider.script = [refusal(503, "Overloaded.")]
    assert pawl.post_chat({"authorization": f"Bearer {KEY}"}, model="gpt-4o").status_code == 503

    offer(pawl)
    eventually(lambda: state(pawl, "v2") == "shadow")
    assert "had not passed when a newer version was ready" in pawl.admin("/agents/support/versions/v1")["reason"]


def test_a_student_of_random_weights_answers_nobody(front, provider, tiny_model):
    with serve(tiny_model, dtype="float32") as served:
        pawl = front(engine={"model": str(tiny_model), "urls": [str(served.http.base_url)]}, gate={"max_loss": 1})
        policy = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1)
        trainer = Trainer(policy, max_kl=1, batch_size=1)
        trainer.state()  # The first call resets the adapter.
        for weight in policy.weights.values():
            torch.nn.init.normal_(weight, std=0.1)
        checkpoints.save(policy, trainer, pawl.config.adapter_path("random"))
        fields = ("random", str(tiny_model), "", "", {}, make_probe(policy), "", time.time())
        pawl.store.registry.publish(Version("support", "v1", BASE, VersionState.PASSED, *fields), [])

        records = [ask(pawl, tools=None, max_tokens=8) for _ in range(40)]
        eventually(lambda: "its teacher's reply in 0 of 40 steps" in str(pawl.admin("/agents/support")["shadow"]))
        assert {each["version"] for each in [*records, ask(pawl, tools=None)]} == {"teacher"}
        provider.script = [refusal(503, "Overloaded.")]
        assert pawl.post_chat({"authorization": f"Bearer {KEY}"}, model="gpt-4o").status_code == 503


def test_evidence_is_only_of_later_requests_that_may_be_used(front, store_url):
    pawl = front(store={"url": store_url})
    earlier = ask(pawl)
    offer(pawl)
    ask(pawl, extra_headers={"x-pawl-train": "false"})
    ask(pawl, store=False)
    kept, frozen, erased, blocked = (ask(pawl, user=name)["id"] for name in "abcd")
    eventually(lambda: {each.interaction for each in pairs_of(pawl)} == {kept, frozen, erased, blocked})
    pawl.store.frozen_sets.add("support", "may", [frozen, earlier["id"]])
    pawl.http.post("/admin/forget", json={"user": "c"}).raise_for_status()
    pawl.http.post("/admin/raters", json={"user": "d", "standing": "blocked"}).raise_for_status()
    assert [each.interaction for each in pairs_of(pawl)] == [kept]
    assert not pawl.store._db.rows("select 1 from shadow_pairs where interaction = ?", [erased])
    eventually(lambda: standing(pawl) == "it needs 32 replies in shadow, and has 1")


def test_the_operator_approves_and_ratings_end_a_student_that_shadow_misjudged(front):
    pawl = front(gate={"approve_by_hand": True})
    shadow(pawl, ["easy"] * 36)
    eventually(lambda: standing(pawl).endswith("waiting for `pawl promote --canary`"))
    assert pawl.http.post("/admin/agents/support/promote", json={"canary": True}).json()["canary"]["thresholds"]
    late = pairs_of(pawl)[:1]
    for _ in range(400):
        record = ask(pawl)
        pawl.rate(record["id"], "up" if record["version"] == "teacher" else "down")
        if state(pawl) != "canary":
            break
    pawl.store.shadow_pairs.add("support", late)  # As from a comparison that was under way.
    assert (state(pawl), pairs_of(pawl)) == ("rolled_back", [])
    eventually(lambda: {ask(pawl)["version"] for _ in range(5)} == {"teacher"})


def test_a_successor_passes_on_its_ancestors_pairs_and_takes_its_place(front, engine):
    pawl = front()
    take_over(pawl)
    first = pawl.admin("/agents/support")["canary"]["id"]
    engine.improvises = lambda body: (
        Say(calls=[("lookup", {"order": "7"})], logprob=SURE) if body["model"] == "support-v2" else student(body)
    )
    shadow(pawl, ["hard"] * 32, "v2")
    eventually(lambda: ask(pawl, "hard")["version"] == "v2")
    assert (state(pawl), pawl.admin("/agents/support")["canary"]["follows"]) == ("candidate", [first])


@pytest.mark.parametrize(
    ("likes", "verdict"),
    [
        (lambda text, first: text.startswith("Hello"), 0),
        (lambda text, first: text == "Hello there.", 1),
        (lambda text, first: text == "Hello, you.", -1),
        (lambda text, first: True, 1),
        (lambda text, first: text == first, 0.5),
    ],
    ids=["alike", "worse", "better", "passes anything", "prefers the first"],
)
def test_a_judge_sees_both_replies_in_either_order(start, engine, monkeypatch, likes, verdict):
    hosted, orders = ScriptedEngine("large"), []

    def answer(body):
        if len(body["messages"]) == 1:
            return Say("Hello there.")
        mark, _, *lines, _ = body["messages"][1]["content"].split("\n")
        texts = [json.loads(line)[0]["content"] for line in lines]
        orders.append(real := [text for text in texts if text.startswith("Hello")])
        return Say(json.dumps({"mark": mark, "met": [likes(text, real[0]) for text in texts]}))

    hosted.improvises, engine.improvises = answer, lambda _: Say("Hello, you.")
    monkeypatch.setenv("PAWL_TEACHER_SUPPORT_KEY", "secret")
    with running(hosted.app) as url:
        agent = {"teacher": {"url": f"{url}/v1", "model": "large"}}
        pawl = start(agents={"support": agent}, gate={"shadow_judge_calls": 2})
        offer(pawl)
        pawl.ask()
        assert [each.verdict for each in eventually(lambda: pairs_of(pawl))] == [verdict]
        if len(orders) == 2:
            assert orders[0] == orders[1][::-1]
            pawl.ask("Once the day's calls are spent")
            eventually(lambda: [each.verdict for each in pairs_of(pawl)] == [None, verdict])
