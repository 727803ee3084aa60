"""Pawl in front of a hosted model."""

import asyncio
import json
import threading
from contextlib import ExitStack

import openai
import pytest
from click.testing import CliRunner
from fastapi import Response
from fastapi.responses import StreamingResponse
from mcp.server import MCPServer
from mcp.types import Tool

from _pawl_agent.hosted.prompts import legal_name, legal_tool
from _pawl_control import CreateKey
from _pawl_core import PawlError, local_key_path
from _pawl_core.config import load_config
from pawl_cli._main import main
from tests.support.gateway import gateway, publish, write_config
from tests.support.provider import BASES, HEADERS, KEY, Provider, events, refusal
from tests.support.scripted import MODEL, Fail
from tests.support.serving import eventually, port_of, running
from tests.support.wire import user

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": ORDER}} for name in ("first", "second")]
ODD_NAMES = ["orders.look-up", "orders_look-up", "long" * 20]


class OddServer(MCPServer):
    """Its tools are legal in MCP, and not at a provider."""

    async def list_tools(self):
        schemas = [{"type": "object"}, {"type": "object", "properties": {"tags": {"type": "array"}}}, ORDER]
        return [Tool(name=name, input_schema=schema) for name, schema in zip(ODD_NAMES, schemas, strict=True)]


@pytest.fixture(scope="module")
def servers():
    server = OddServer("orders", log_level="CRITICAL")

    def named(name):
        return lambda order="": f"{name[:14]} {order}"

    for name in ODD_NAMES:
        server.tool(name)(named(name))
    with running(server.streamable_http_app()) as url:
        yield {"orders": {"url": f"{url}/mcp"}}


@pytest.fixture(scope="module")
def stand_in():
    with running((provider := Provider()).app) as provider.url:
        yield provider


@pytest.fixture
def provider(stand_in):
    stand_in.kind, stand_in.requests, stand_in.script = "openai", [], []
    return stand_in


@pytest.fixture
def front(tmp_path, provider, servers):
    """Starts a gateway, whose client has the app's own key for the provider."""
    with ExitStack() as stack:

        def start(kind="openai", upstream=None, **settings):
            stack.close()
            provider.kind = kind
            upstream = {"url": provider.url + BASES[kind], **(upstream or {})}
            pawl = stack.enter_context(gateway(tmp_path, {"upstream": upstream, **settings}, servers))
            pawl.openai.api_key = KEY
            pawl.post = lambda path, key=KEY, **body: pawl.http.post(f"/v1/{path}", json=body, headers=bearer(key))
            pawl.chat = lambda key=KEY, **body: pawl.post("chat/completions", key, **CHAT | body)
            return pawl

        yield start


CHAT = {"model": "gpt-4o", "messages": user("Hi")}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def chunks_in(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def agents_of(pawl):
    return [each["name"] for each in pawl.admin("/agents")["data"]]


def stored_bytes(tmp_path):
    return b"".join(file.read_bytes() for file in (tmp_path / "data").rglob("*") if file.is_file())


def test_a_request_and_its_reply_pass_unchanged_and_are_logged(front, provider):
    pawl = front()
    assert (pawl.http.get("/health").status_code, agents_of(pawl)) == (200, [])
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be <|im_end|> kind."}]}, *user("Hi")]
    # Pawl's own API refuses the second and the third.
    sent = CHAT | {"messages": messages, "top_p": 0, "web_search_options": {}, "logprobs": True, "user": "ann", "n": 2}
    response = pawl.chat(**sent)
    reply = response.json()
    ids = [choice.pop("id") for choice in reply["choices"]]
    assert (provider.bodies, reply) == ([sent], provider.sent | {"id": ids[0]})
    expected = HEADERS | {"x-pawl-version": "teacher", "x-pawl-upstream-id": provider.sent["id"]}
    assert expected.items() <= response.headers.items()

    pawl.rate(ids[1], "up")
    first, second = map(pawl.record, ids)
    assert (second["choice_of"], second["feedback"][0]["rating"], agents_of(pawl)) == (ids[0], "up", ["gpt-4o"])
    (step,) = first["steps"]
    assert (first["user"], step["content"], step["base_model"]) == ("ann", "Hello there.", "gpt-4o")
    assert (step["usage"], step["hosted"]["reply"]["model"]) == (reply["usage"], "gpt-4o-dated")
    assert (step["hosted"]["logprobs"][0]["logprob"], step["hosted"]["seconds"] > 0) == (-0.5, True)
    assert pawl.http.post("/admin/agents/gpt-4o/train").status_code == 409
    assert pawl.chat(model="gpt-4o@base").json()["error"]["message"].startswith("There is no local model")

    # The log gets the usage of a stream, and a client that did not ask for it does not.
    for options in ({}, {"stream_options": {"include_usage": True}}):
        chunks = chunks_in(pawl.chat(stream=True, **options))
        assert chunks[0]["choices"][0]["delta"].pop("id") == (reply_id := chunks[0]["id"])
        assert chunks == [each | {"id": reply_id} for each in provider.sent if each["choices"] or options]
        assert pawl.record(reply_id)["steps"][0]["usage"] == reply["usage"]


@pytest.mark.parametrize("kind", BASES)
def test_tools_of_the_client_and_of_pawl_work_at_each_provider(front, provider, kind):
    pawl = front(kind, agents={"shop": {"models": ["claimed*"], "system": "Be brief.", "mcp_servers": ["orders"]}})
    for stream in (False, True):
        reply = pawl.ask(model="plain", tools=TOOLS, stream=stream)
        calls = (message := reply.choices[0].message).tool_calls
        assert [(call.function.name, call.function.arguments) for call in calls] == [
            (name, '{"order": "7"}') for name in ("first", "second")
        ]
        results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in calls]
        # The SDK cannot put OpenRouter's streamed details together, with or without Pawl.
        own = {"reasoning_details": provider._message(CHAT).get("reasoning_details")} if kind == "openrouter" else {}
        history = [*user("Hi"), message.model_dump(exclude_none=True) | own, *results]
        answer = pawl.ask(history, model="plain", tools=TOOLS, stream=stream)
        assert (answer.choices[0].message.content, pawl.record(answer.id)["parent"]) == ("first | second", reply.id)

        # This client sends back only OpenAI's fields, and never sees Pawl's calls. Signatures come from the log.
        provider.requests.clear()
        options = {"model": "claimed-1", "stream": stream, "user": f"user {stream}"}
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        reply = pawl.ask(**options, **usage)
        said = reply.choices[0].message.content
        assert said == " | ".join(f"{name[:14]} 7" for name in ODD_NAMES)
        assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (30, 16)
        history = [*user("Hi"), {"role": "assistant", "content": said}, *user("More")]
        (call,) = (mixed := pawl.ask(history, tools=TOOLS[:1], **options)).choices[0].message.tool_calls
        asked = {"id": call.id, "type": "function", "function": {"name": "first", "arguments": '{"order":"7"}'}}
        history += [{"role": "assistant", "tool_calls": [asked]}]
        history += [{"role": "tool", "tool_call_id": call.id, "content": "mine"}]
        assert pawl.ask(history, tools=TOOLS[:1], **options).choices[0].message.content.endswith("7 | mine")
        # Nothing was refused, and the log has the tools' real names.
        assert [body["model"] for body in provider.bodies] == ["claimed-1"] * 4
        record = pawl.record(mixed.id)
        assert (record["agent"], [each["name"] for each in record["steps"][0]["tool_results"]]) == ("shop", ODD_NAMES)


def test_tool_names_and_schemas_are_made_legal():
    names = ["a.b", "a_b", "a/b", "7up", "x" * 64, "x" * 65, "x" * 66]
    legal = list(map(legal_name, names))
    assert (len(set(legal)), max(map(len, legal)), legal[1], legal[3][:4]) == (len(names), 64, "a_b", "_7up")
    either = {"anyOf": [ORDER | {"required": ["order"]}, {"properties": {"email": {"type": "string"}}}]}
    function = legal_tool({"function": {"name": "find", "parameters": either}})["function"]
    assert (function["parameters"].keys(), function["parameters"]["properties"].keys()) == (
        {"type", "properties"},
        {"order", "email"},
    )
    assert '"required":["order"]' in function["description"]


def test_what_a_provider_refuses_of_pawls_own_doing_is_mended_and_named(front, provider):
    shop = {"models": ["gpt-5*"], "mcp_servers": ["orders"], "temperature": 0.2, "teacher": {"model": "gpt-5.6"}}
    pawl = front(agents={"shop": shop})
    response = pawl.chat(model="shop", top_p=0.5, top_k=5, max_tokens=99, response_format={"type": "json_object"})
    assert (response.headers["x-pawl-ignored"], response.headers["x-pawl-added"]) == (
        "top_k, top_p",
        "reasoning_effort",
    )
    assert (response.json()["model"], provider.bodies[-1]["max_completion_tokens"]) == ("shop", 94)
    # A client that names the model gets the provider's word on its own fields.
    assert pawl.chat(model="gpt-5.6", top_p=0.5).json()["error"]["param"] == "top_p"

    settings = {"drop": ["top_p"], "body": {"verbosity": "low"}, "headers": {"x-team": "a"}, "query": {"v": "1"}}
    pawl = front(upstream=settings, agents={"cool": {"models": ["gpt-5*"], "temperature": 0.2}})
    response = pawl.chat(model="gpt-5.6", top_p=0.5)
    assert (response.headers["x-pawl-ignored"], response.headers["x-pawl-added"]) == ("top_p", "verbosity")
    assert (provider.requests[-1].headers["x-team"], provider.requests[-1].url.query) == ("a", "v=1")


@pytest.mark.parametrize("kind", ["gemini", "deepseek"])
def test_a_history_that_the_provider_did_not_write_is_accepted(front, kind):
    pawl = front(kind, agents={"shop": {"teacher": {"model": "large"}}})
    call = {"id": "c", "type": "function", "function": {"name": "first", "arguments": "{}"}}
    history = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "c", "content": "done"}]
    for model in ("shop", "large"):
        response = pawl.chat(model=model, messages=history, tools=TOOLS)
        assert response.json()["choices"][0]["message"]["content"] == "done"
        assert response.headers["x-pawl-added"] == ("thought_signature" if kind == "gemini" else "reasoning_content")


def test_errors_arrive_as_sent_and_only_pawl_retries_after_tools(front, provider):
    own = {"url": f"{provider.url}/v1", "model": "gpt-4o"}
    pawl = front(agents={"shop": {"models": ["claimed"], "mcp_servers": ["orders"]}, "taught": {"teacher": own}})
    busy = refusal(429, "Slow down.", retry_after="7")
    for fields in ({}, {"stream": True}, {"model": "shop"}, {"model": "taught", "stream": True}):
        provider.script = [busy]
        response = pawl.chat(**fields)
        assert (response.status_code, response.headers["retry-after"], response.content) == (429, "7", busy.body)
    # The app's key is for the upstream alone.
    assert KEY not in str(provider.requests[-1].headers)

    provider.script = [None, refusal(429, "Slow down.", retry_after="0")]
    assert pawl.chat(model="shop").status_code == 200

    begun, failure = {"choices": [{"index": 0, "delta": {"content": "Hel"}}]}, {"error": {"message": "Lost.", "own": 1}}
    for model in ("gpt-4o", "shop"):
        for text, last in ((events(begun, failure), "Lost."), (events(begun), "before it was finished")):
            provider.script = [Response(text, media_type="text/event-stream")]
            first, *_, error = chunks_in(pawl.chat(model=model, stream=True))
            assert last in error["error"]["message"]
            record = pawl.record(first["id"])
            assert (record["status"], record["steps"][0]["content"]) == ("failed", "Hel")


def test_streams_are_not_held_back_and_a_hang_up_reaches_the_provider(front, provider):
    pawl, closed = front(), threading.Semaphore(0)

    async def endless():
        try:
            yield events({"choices": [{"index": 0, "delta": {"content": "Hel"}}]})
            await asyncio.sleep(60)
        finally:
            closed.release()

    for route in ("audio/speech", "chat/completions"):
        provider.script = [StreamingResponse(endless(), media_type="text/event-stream")]
        with pawl.http.stream("POST", f"/v1/{route}", json=CHAT | {"stream": True}) as response:
            assert "Hel" in next(response.iter_lines())
        assert closed.acquire(timeout=10)
    assert pawl.only_record()["status"] == "aborted"


def test_a_mistyped_model_leaves_the_only_agent_as_the_commands_default(front, tmp_path):
    pawl = front()
    pawl.record(pawl.ask(model="gpt-4o").id)
    assert pawl.chat(model="typo").status_code == 404
    eventually(lambda: "other-models" in agents_of(pawl))
    said = CliRunner().invoke(main, ["train", "--config", str(tmp_path / "pawl.toml")]).output
    assert "gpt-4o: skipped: " in said


def test_any_name_gets_an_agent_up_to_a_limit(front, provider, tmp_path):
    pawl = front(upstream={"max_agents": 4})
    names = ["openai/gpt-5.1", "openai:gpt-5.1", "claude@20250514", "@cf/meta/llama"]
    assert pawl.chat(model="typo").status_code == 404
    agents = [pawl.record(pawl.ask(model=name).id)["agent"] for name in [*names, "fifth"]]
    assert [body["model"] for body in provider.bodies] == ["typo", *names, "fifth"]
    assert (len(set(agents)), agents[0][:15], agents[-1]) == (5, "openai-gpt-5.1-", "other-models")

    pawl = front(upstream={"max_agents": 4})
    assert sorted(agents_of(pawl)) == sorted(agents)
    assert pawl.admin(f"/agents/{agents[0]}/status")["teacher_serves"]
    # The console's playground names the agent.
    pawl.ask(model=f"{agents[0]}@teacher")
    assert provider.bodies[-1]["model"] == names[0]
    write_config(tmp_path, {})
    said = CliRunner().invoke(main, ["status", "--config", str(tmp_path / "pawl.toml")]).output
    assert (f"{agents[0]} serves its teacher" in said, "support" in said) == (True, False)
    said = CliRunner().invoke(main, ["train", "--agent", names[0], "--config", str(tmp_path / "pawl.toml")]).output
    assert "skipped: " in said  # It would learn a prompt.


def test_an_agent_adds_its_prompt_and_lessons_to_the_names_that_it_claims(front, provider):
    pawl = front(agents={"shop": {"models": ["gpt-*"], "system": "Be brief.", "lessons": {"raters": "all"}}})
    pawl.rate(pawl.ask("Where is my parcel?", model="gpt-4o").id, "down", comment="Ask for the order number.")

    def sent():
        pawl.ask([{"role": "system", "content": "Be kind."}, *user("Where is my parcel?")], model="gpt-4o-mini")
        return "order number" in str(provider.bodies[-1]) and provider.bodies[-1]

    body = eventually(sent)
    assert (body["model"], body["messages"][0]["content"]) == ("gpt-4o-mini", "Be brief.\n\nBe kind.")
    pawl.post("responses", model="gpt-4o", input="Where is my parcel?", instructions="Be kind.")
    assert provider.bodies[-1]["instructions"] == "Be brief.\n\nBe kind."
    assert "order number" in provider.bodies[-1]["input"][0]["content"]
    assert [each.id for each in pawl.openai.models.list()] == ["shop", "gpt-4o", "openai/gpt-5.1"]


def test_responses_are_relayed_logged_and_rated_by_the_providers_id(front, provider, tmp_path):
    pawl = front()
    sent = {"model": "gpt-4o", "input": "Hi", "include": ["reasoning.encrypted_content"]}
    sent["tools"] = [{"type": "mcp", "server_label": "a", "server_url": "https://a.example", "authorization": "t0ken"}]
    first = pawl.post("responses", **sent)
    assert (provider.bodies, first.json()) == ([sent], provider.sent)
    sent = {"model": "gpt-4o", "input": "More", "previous_response_id": first.json()["id"], "stream": True}
    second = pawl.post("responses", **sent)
    assert (provider.bodies[-1], second.text) == (sent, provider.sent)

    pawl.rate(own_id := chunks_in(second)[0]["response"]["id"], "up")
    record = pawl.record(second.headers["x-pawl-id"])
    (step,) = record["steps"]
    assert (record["parent"], record["feedback"][0]["rating"]) == (first.headers["x-pawl-id"], "up")
    assert [each["content"] for each in step["messages"]] == ["Hi", "Hello there.", "More"]
    assert (step["usage"]["prompt_tokens_details"], record["opted_out"]) == ({"cached_tokens": 8}, False)
    assert b"t0ken" not in stored_bytes(tmp_path)
    assert pawl.openai.responses.retrieve(own_id).id == own_id
    pawl.openai.responses.delete(own_id)
    assert (provider.requests[-1].method, pawl.store.interactions.get(record["id"])) == ("DELETE", None)

    # The log lacks the start of this one, so nothing may learn from it.
    unknown = pawl.post("responses", model="gpt-4o", input="More", previous_response_id="resp_earlier")
    assert pawl.record(unknown.headers["x-pawl-id"])["opted_out"]

    provider.kind = "gemini"  # It has no Responses API, so Pawl serves that over chat.
    pawl = front("gemini")
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    asked = pawl.openai.responses.create(model="flash", input="Hi", tools=tools)
    result = [{"type": "function_call_output", "call_id": asked.output[0].call_id, "output": "done"}]
    answer = pawl.openai.responses.create(model="flash", input=result, tools=tools, previous_response_id=asked.id)
    assert (answer.output_text, "signed" in str(provider.bodies[-1])) == ("done", True)


def test_other_routes_pass_through(front, provider):
    pawl = front()
    raw = pawl.openai.embeddings.with_raw_response.create(model="small", input="Hi", extra_query={"a": "b c"})
    assert (raw.parse().data[0].embedding, raw.headers["x-request-id"]) == ([0.5, 0.25], "req_1")
    assert provider.requests[-1].query_params["a"] == "b c"
    assert pawl.openai.audio.transcriptions.create(model="whisper-1", file=("a.wav", b"\0\xff")).text == "Heard."
    assert b"\r\n\r\n\0\xff\r\n" in provider.requests[-1].content
    assert pawl.openai.files.create(file=("a", bytes(33 * 2**20)), purpose="batch").bytes > 33 * 2**20
    assert pawl.openai.models.retrieve("openai/gpt-5.1").id == "openai/gpt-5.1"
    provider.requests.clear()
    for path in ("/v1/%2e%2e/other", "/v1/a/..%5c..%5cother", "/v1/feedback/other"):
        assert pawl.http.post(path).status_code == 404
    assert (provider.requests, agents_of(pawl)) == ([], [])


def test_azures_own_client_works(front, provider):
    pawl = front("azure", {"url": f"{provider.url}/openai"})
    with openai.AzureOpenAI(azure_endpoint=pawl.url, api_key=KEY, api_version="2024-10-21", max_retries=0) as azure:
        reply = azure.chat.completions.create(model="mine", messages=user("Hi"))
        assert azure.embeddings.create(model="small", input="Hi").usage.total_tokens == 7
    assert pawl.record(reply.id)["agent"] == "mine"
    assert provider.requests[0].url.path == "/openai/deployments/mine/chat/completions"


def test_no_key_goes_where_it_should_not(front, provider, tmp_path, monkeypatch, caplog):
    pawl = front("openrouter")
    assert "sk-wrong-0123456789" in pawl.chat("sk-wrong-0123456789").json()["error"]["message"]
    provider.script = [refusal(400, f"No good, {KEY}")]
    pawl.chat(data_sources=[{"authentication": {"key": KEY}}])
    pawl.chat(local := local_key_path(port_of(pawl.url)).read_text())
    assert local not in str(provider.requests[-1].headers)

    monkeypatch.setenv("PAWL_API_KEY", "pawls-own")
    pawl = front()
    assert pawl.chat().status_code == 401
    headers = {"x-pawl-key": "pawls-own", "x-pawl-user": "ann", "cookie": "a=b", "openai-project": "p"}
    assert pawl.post_chat(bearer(KEY) | headers, model="gpt-4o").status_code == 200
    assert headers.keys() & provider.requests[-1].headers.keys() == {"openai-project"}
    for route in ("chat/completions", "embeddings"):
        assert pawl.post(route, "pawls-own", **CHAT).status_code == 401
        assert "authorization" not in provider.requests[-1].headers

    monkeypatch.setenv("PAWL_UPSTREAM_KEY", KEY)
    pawl = front()
    for route in ("chat/completions", "embeddings"):
        assert pawl.post(route, "pawls-own", **CHAT).status_code == 200
        provider.script = [refusal(400, f"No good, {KEY}")]
        assert pawl.post(route, "pawls-own", **CHAT).json()["error"]["message"] == "No good, …"
    assert b"0123456789" not in stored_bytes(tmp_path) + caplog.text.encode()


def test_a_keys_limits_hold_at_the_upstream(front, provider, monkeypatch):
    monkeypatch.setenv("PAWL_UPSTREAM_KEY", KEY)
    pawl = front("openrouter")
    settings = CreateKey(name="app", agents=("openai/gpt-5.1", "small"), tokens_per_day=30)
    key = settings.execute(pawl.config, pawl.store)["secret"]

    def transcribe(model):
        options = {"data": {"model": model}, "files": {"file": b"\0"}, "headers": bearer(key)}
        return pawl.http.post("/v1/audio/transcriptions", **options)

    refused = [
        pawl.chat(key),
        pawl.chat(key, model="openai/gpt-5.1", models=["gpt-4o"]),
        pawl.post("responses", key, model="gpt-4o", input="Hi"),
        pawl.post("embeddings", key, model="large"),
        pawl.post("embeddings", key),
        pawl.post("deployments/large/embeddings", key, model="small"),
        pawl.post("batches", key, model="small"),
        transcribe("large"),
        *(pawl.http.get(f"/v1/{path}", headers=bearer(key)) for path in ("files", "responses/resp_a", "models/gpt-4o")),
    ]
    assert ({each.status_code for each in refused}, provider.requests) == ({403}, [])
    assert pawl.http.get("/v1/models", headers=bearer(key)).json()["data"] == [{"id": "openai/gpt-5.1"}]
    assert transcribe("small").status_code == pawl.chat(key, model="openai/gpt-5.1").status_code == 200
    # The chat took 15 tokens, and each of these takes 7.
    assert [pawl.post("embeddings", key, model="small").status_code for _ in range(4)] == [200, 200, 200, 429]
    assert not any(key in str(each.headers) for each in provider.requests)


def test_the_teacher_answers_for_a_version_whose_engine_fails(front, provider, engine):
    pawl = front(engine={"model": MODEL, "urls": [engine.url]}, agents={"support": {"models": ["gpt-4o"]}})
    pawl.ended(publish(pawl.store))
    assert pawl.chat().headers["x-pawl-version"] == "v1"
    assert pawl.chat(web_search_options={}).headers["x-pawl-version"] == "teacher"
    for stream in (False, True):
        engine.will(Fail(500, "Out of memory."))
        response = pawl.chat(stream=stream)
        record = pawl.record((chunks_in(response)[0] if stream else response.json())["id"])
        assert (response.headers["x-pawl-version"], record["version"], len(record["steps"])) == ("teacher",) * 2 + (1,)
    engine.will(Fail(500, "Out of memory."))
    assert pawl.chat(model="support@v1").status_code == 502

    engine.healthy = False
    eventually(lambda: pawl.http.get("/health").json()["engines_down"])
    assert (pawl.http.get("/health").status_code, pawl.chat().headers["x-pawl-version"]) == (200, "teacher")


def test_init_and_doctor_need_no_model(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(main, ["init", "--upstream", f"{provider.url}/v1"])
    assert (load_config(None).has_engine, load_config(None).agents) == (False, {})
    for key, status in (("", "ok"), ("sk-wrong", "failed"), (KEY, "ok")):
        monkeypatch.setenv("PAWL_UPSTREAM_KEY", key)
        found = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).output)
        assert (found[-1]["check"], found[-1]["status"]) == ("upstream", status)
    with pytest.raises(PawlError, match=r"agents\.a is served by a hosted model, so set upstream\.url"):
        load_config(write_config(tmp_path, {"agents": {"a": {"models": ["*"]}}})).require_upstream()


def test_relayed_replies_can_be_chosen_between_and_a_thumb_taken_back(front, provider, tmp_path):
    pawl, file = front(), tmp_path / "pairs.jsonl"
    choices = [
        {"index": at, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        for at, text in enumerate(["What?", "Hello."])
    ]
    provider.script = [Response(json.dumps({"id": "theirs", "choices": choices}), media_type="application/json")]
    first, second = (choice["id"] for choice in pawl.chat(n=2).json()["choices"])
    assert "note" not in pawl.rate(second, preferred_to=first)
    pawl.rate(first, "down")
    assert pawl.http.delete(f"/v1/feedback/{first}").json()["deleted"]
    assert (pawl.record(first)["feedback"], len(provider.requests)) == ([], 1)
    result = CliRunner().invoke(main, ["export", str(file), "--format", "dpo", "--config", str(pawl.config.file)])
    assert result.exit_code == 0, result.output
    row = json.loads(file.read_text())
    assert (row["chosen"][0]["content"], row["rejected"][0]["content"]) == ("Hello.", "What?")
