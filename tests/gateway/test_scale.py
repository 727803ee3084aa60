"""Many tools, and long conversations. The scripted engine's tokens are bytes."""

import json
import re
from itertools import product
from random import Random

import openai
import pytest
from mcp.server import MCPServer

from tests.support.scripted import Say, call
from tests.support.serving import eventually, running
from tests.support.wire import user

CONTEXT = 3000
NOUNS = "invoice order ticket customer coupon parcel review webhook label branch"
NOUNS += " meeting contact budget license report sensor vendor wallet badge shift"
VERBS = ["create", "delete", "list", "update", "archive", "export", "merge", "share", "lock", "audit"]


def test_an_agent_with_200_tools_finds_and_calls_the_one_it_needs(start, engine):
    server = MCPServer("many", log_level="CRITICAL")
    for verb, noun in product(VERBS, NOUNS.split()):
        server.add_tool(lambda: "done", name=f"{verb}{noun.title()}", description=f"Will {verb} one {noun}.")
    with running(server.streamable_http_app()) as url:
        pawl = start({"many": {"url": f"{url}/mcp"}})
        assert len(pawl.admin("/agents/support")["tools"]) == 200
        engine.will(call("search_tools", query='archiving "parcels" OR ('), call("archiveParcel"), "Archived.")
        steps = pawl.record(pawl.ask().id)["steps"]
        pawl.ask([*user("Hi"), {"role": "assistant", "content": "Archived."}, *user("Again")])
        engine.will(call("search_tools", query=""))
        pawl.ask("Lock it", tool_choice={"type": "function", "function": {"name": "lockBadge"}})
        start()

    shown = [[tool["function"]["name"] for tool in request["tools"]] for request in engine.requests]
    assert (shown[0], shown[1][:2], len(shown[1])) == (["search_tools"], ["search_tools", "archiveParcel"], 6)
    assert shown[1] == shown[2] == shown[3]
    assert shown[4] == ["search_tools", "lockBadge"]
    assert engine.requests[-1]["messages"][-1]["content"] == "No tool matches. Try other words."
    assert [step["tools"] for step in steps] == [request["tools"] for request in engine.requests[:3]]
    assert steps[1]["tool_results"][0]["content"] == "done"


def test_a_tool_is_found_by_words_that_no_space_sets_apart(start, engine):
    server = MCPServer("many", log_level="CRITICAL")
    for number in range(200):
        server.add_tool(
            lambda: "done", name=f"t{number}", description="为订单办理退款" if number == 77 else "查询订单状态"
        )
    with running(server.streamable_http_app()) as url:
        engine.will(call("search_tools", query="订单退款"), "好的。")
        start({"many": {"url": f"{url}/mcp"}}).ask()
        start()
    assert json.loads(engine.requests[-1]["messages"][-1]["content"])[0]["name"] == "t77"


def facts_in(request):
    return sorted(set(re.findall(r"#\d+;", json.dumps(request["messages"]))))


def is_summary(request):
    return "Write the notes again" in request["messages"][-1]["content"]


@pytest.fixture(params=[True, False], ids=["told", "untold"])
def pawl(start, engine, request):
    """Its model keeps every fact in its notes."""
    engine.context_tokens, engine.tells_context = CONTEXT, request.param
    engine.improvises = lambda body: Say("".join(facts_in(body)) if is_summary(body) else "Noted.")
    agents = {
        "support": {"system": "Be brief.", "mcp_servers": ["toolbox"], "allow_tools": ["lookup"], "max_steps": 30}
    }
    pawl = start(agents=agents)
    eventually(lambda: pawl.http.get("/health").is_success)
    return pawl


def test_a_conversation_five_times_the_context_goes_on_and_the_log_is_what_the_model_saw(pawl, engine, stream):
    history, steps, rng = [], [], Random(0)
    while len(json.dumps(history)) < 5 * CONTEXT:
        history += user(f"#{len(history)}; {'word ' * rng.randrange(20, 160)}")
        reply = pawl.ask(history, stream=stream)
        history.append({"role": "assistant", "content": reply.choices[0].message.content})
        steps += pawl.record(reply.id)["steps"]
        assert facts_in(engine.requests[-1]) == facts_in({"messages": history})
        assert engine.requests[-1]["messages"][-1]["content"].endswith(history[-2]["content"])

    assert {message["content"] for message in history[1::2]} == {"Noted."}
    assert [(step["messages"], step["purpose"] == "summary") for step in steps] == [
        (request["messages"], is_summary(request)) for request in engine.requests
    ]
    assert all(bytes(step["prompt_token_ids"]).decode() == json.dumps(step["messages"]) for step in steps)
    # Each part is summarised once, and not again for every turn.
    assert sum(len(step["prompt_token_ids"]) for step in steps if step["purpose"] == "summary") < 7 * CONTEXT
    assert (engine.overflows < 3) == engine.tells_context


def test_a_long_history_may_come_all_at_once_and_is_no_other_users_summary(pawl, engine):
    turns = [[*user(f"#{number}; {'word ' * 100}"), {"role": "assistant", "content": "Yes."}] for number in range(40)]
    history = [message for turn in turns for message in turn] + user("So?")
    counts = []
    for name in "aab":
        counts.append(len(pawl.record(pawl.ask(history, user=name).id)["steps"]))
        assert len(facts_in(engine.requests[-1])) >= 36  # A slice may end inside one.
    assert (counts[0] > 5, counts[1], counts[2]) == (True, 1, counts[0])


def test_one_turn_may_outgrow_the_context_and_keeps_its_request(pawl, engine, tool_calls):
    notes = engine.improvises

    def act(body):
        if is_summary(body):
            return notes(body)
        size = 5 * CONTEXT if len(tool_calls) == 3 else 300
        return call("lookup", order=f"#{len(tool_calls)};{'x' * size}") if len(tool_calls) < 12 else Say("All sent.")

    engine.improvises = act
    assert pawl.ask("Check them all.").choices[0].message.content == "All sent."
    _, asked, *rest = engine.requests[-1]["messages"]
    assert (asked["content"].endswith("Check them all."), len(facts_in(engine.requests[-1]))) == (True, 12)
    assert [message["role"] for message in rest] == ["assistant", "tool"] * (len(rest) // 2)


def test_w10_what_cannot_be_made_to_fit_is_refused_at_once(pawl, engine):
    earlier = [*user("word " * 200), {"role": "assistant", "content": "Yes."}]
    for messages in (user("x" * CONTEXT), earlier + user("x" * 10 * CONTEXT), earlier * 600 + user("So?")):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            pawl.ask(messages)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        pawl.openai.responses.create(model="support", input=earlier * 5 + user("So?"), truncation="disabled")
    assert not engine.requests
