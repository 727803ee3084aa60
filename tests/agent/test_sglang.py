"""A gateway in front of a stand-in for SGLang. The engine contract runs on that stand-in too, with a model."""

import asyncio
import re

import openai
import pytest

from _pawl_agent import EngineClient
from tests.support.gateway import publish
from tests.support.scripted import BASE_LOGPROBS, MODEL, Fail, Say, call
from tests.support.serving import eventually, running
from tests.support.sglang import SglangStandIn


@pytest.fixture
def sglang(engine, monkeypatch):
    monkeypatch.setenv("PAWL_ENGINE_KEY", "engine-secret")
    stand_in = SglangStandIn(engine.url, MODEL, "engine-secret")
    with running(stand_in.app) as stand_in.url:
        yield stand_in


@pytest.fixture
def pawl(sglang, start):
    return start(engine={"model": MODEL, "urls": [sglang.url], "max_adapters": 1})


def test_a_turn_is_logged_with_every_token_and_its_thought(pawl, engine, stream):
    replies = [call("lookup", order="7"), Say('It is "sglext" late.', reasoning="Hm.")]
    engine.will(*replies)
    reply = pawl.ask(stream=stream)
    steps = pawl.record(reply.id)["steps"]
    assert (reply.choices[0].message.content, steps[1]["reasoning"]) == ('It is "sglext" late.', "Hm.")
    assert [result["name"] for result in steps[0]["tool_results"]] == ["lookup"]
    for step, said in zip(steps, replies, strict=True):
        assert step["token_ids"] == [*said.raw.encode(), 0]
        assert len(step["logprobs"]) == len(step["token_ids"]) == step["usage"]["completion_tokens"]
        assert len(step["prompt_token_ids"]) == step["usage"]["prompt_tokens"] > 0


def test_versions_are_loaded_proved_chosen_and_unloaded(pawl, engine):
    for version in ("v1", "v2"):
        assert pawl.ended(publish(pawl.store))["status"] == "done"
        assert [pawl.answering(), pawl.answering("plain")] == [version, "base"]
    assert [request["model"] for request in engine.requests] == ["support-v1", MODEL, "support-v2", MODEL]
    eventually(lambda: list(engine.adapters) == ["support-v2"])

    engine.probe_logprobs = BASE_LOGPROBS
    assert "answers as the base model does" in pawl.ended(publish(pawl.store))["reason"]


def test_after_a_restart_it_is_given_its_adapter_again(pawl, engine, stream):
    pawl.ended(publish(pawl.store))
    engine.adapters.clear()
    assert pawl.record(pawl.ask(stream=stream).id)["version"] == "v1"
    assert engine.requests[-1]["model"] == "support-v1"


def test_a_load_that_fails_names_sglangs_flag(pawl, engine, sglang):
    engine.refuses_loads = True
    assert "raise SGLang's --max-lora-rank" in pawl.ended(publish(pawl.store))["reason"]
    for sglang.admin_key in (None, "another"):
        assert "PAWL_ENGINE_KEY as its --admin-api-key" in pawl.ended(publish(pawl.store))["reason"]


def test_its_errors_reach_the_client_in_openais_shape(pawl, engine, stream):
    engine.will(Fail(400, "top_k must be -1."))
    with pytest.raises(openai.BadRequestError) as refusal:
        pawl.ask(stream=stream)
    assert refusal.value.body["message"] == "top_k must be -1."


def test_a_keys_cache_salt_is_sent_and_clients_go_before_practice(sglang, start, engine, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "client-secret")
    pawl = start(engine={"model": MODEL, "urls": [sglang.url]})
    pawl.post_chat({"authorization": "Bearer client-secret"}).raise_for_status()

    async def practise():
        client = EngineClient(sglang.url)
        await client.complete({"model": MODEL, "messages": [], "priority": 1})
        client.close()

    asyncio.run(practise())
    assert [request["priority"] for request in sglang.requests] == [0, -1]
    assert engine.requests[0]["cache_salt"]


@pytest.mark.parametrize("field", [{"lora_path": "plain-v1"}, {"input_ids": [1]}, {"session_id": "s"}, {"regex": "a"}])
def test_a_client_cannot_use_sglangs_own_fields_to_get_round_the_agent_or_the_log(pawl, sglang, field):
    response = pawl.post_chat(**field)
    assert (response.status_code, [response.json()["error"]["param"]], sglang.requests) == (400, list(field), [])


def test_structured_outputs_are_translated_or_refused(pawl, sglang):
    schema = {"type": "object"}
    for structured in ({"choice": ["a.b", "(c)"]}, {"json": schema}):
        pawl.post_chat(structured_outputs=structured).raise_for_status()
    choice, fitted = sglang.requests
    assert [bool(re.fullmatch(choice["regex"], text)) for text in ("a.b", "(c)", "axb", "c")] == [
        True,
        True,
        False,
        False,
    ]
    assert fitted["response_format"]["json_schema"]["schema"] == schema
    assert pawl.post_chat(structured_outputs={"structural_tag": "{}"}).status_code == 400
