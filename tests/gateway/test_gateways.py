"""Two gateways on one store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.gateway import gateway, publish
from tests.support.scripted import MODEL, Fail, Say, call
from tests.support.serving import eventually
from tests.support.wire import user


@pytest.fixture
def pair(tmp_path, engine, toolbox_url, store_url):
    """The older, which leads, and the younger."""
    settings = {
        "store": {"url": store_url},
        "engine": {"model": MODEL, "urls": [engine.url]},
        "agents": {"support": {"mcp_servers": ["toolbox"]}},
    }
    with ExitStack() as first, ExitStack() as second:
        pair = [
            stack.enter_context(gateway(tmp_path, settings, {"toolbox": {"url": toolbox_url}}))
            for stack in (first, second)
        ]
        pair[0].stop = first.close
        yield pair


def test_either_can_rate_continue_or_refuse_to_repeat_what_the_other_served(pair, engine, tool_calls):
    first, second = pair
    gate = threading.Event()
    engine.will(call("lookup", order="7"), Say("It has shipped.", gate=gate))
    chunks = first.openai.chat.completions.create(model="support", messages=user("7?"), stream=True)
    reply_id = next(chunks).id
    second.rate(reply_id, "up")
    gate.set()
    list(chunks)
    history = [*user("7?"), {"role": "assistant", "content": "It has shipped."}, *user("Thanks.")]
    assert first.record(second.ask(history).id)["parent"] == reply_id
    assert first.record(reply_id)["feedback"][0]["rating"] == "up"

    engine.will(call("lookup", order="8"), Fail(500, "broken"))
    assert first.post_chat().status_code == 502
    assert second.post_chat({"x-stainless-retry-count": "1"}).status_code == 409
    assert tool_calls == ["7", "8"]


def test_done_and_rollback_hold_on_both_at_once_and_each_version_is_loaded_once(pair, engine):
    loads = []
    engine.on_load = lambda: loads.append(1)
    for number in range(1, 5):
        asked, other = pair[number % 2], pair[1 - number % 2]
        assert asked.ended(publish(asked.store))["status"] == "done"
        assert other.answering() == f"v{number}"
    asked.http.post("/admin/agents/support/rollback").raise_for_status()
    assert (other.answering(), len(loads)) == ("v3", 4)


def test_an_adapter_that_one_is_using_is_not_unloaded_by_the_other(pair, engine):
    leader, follower = pair
    leader.ended(publish(leader.store))
    gate = threading.Event()
    engine.will(Say("Slow", gate=gate))
    with ThreadPoolExecutor() as pool:
        pool.submit(follower.ask)
        eventually(lambda: engine.requests)
        for _ in range(4):
            leader.ended(publish(leader.store))
        eventually(lambda: set(engine.adapters) == {f"support-v{number}" for number in (1, 3, 4, 5)})
        gate.set()
    eventually(lambda: "support-v1" not in engine.adapters)


def test_when_the_leader_stops_the_other_takes_over(pair):
    leader, follower = pair
    leader.stop()
    assert follower.ended(publish(follower.store))["status"] == "done"
    assert follower.answering() == "v1"
