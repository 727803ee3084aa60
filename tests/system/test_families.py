"""Each family's real template on a tiny model that was taught its format, once round the loop through `pawl up`."""

import asyncio
import json
import os
import re
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import count
from typing import Literal

import pytest
from mcp.server import MCPServer
from peft import PeftModel
from transformers import AutoTokenizer

from _pawl_agent import EngineClient
from _pawl_core import Step, tool_message, transcript
from _pawl_core.chat import render_prompt, template_options, thinking_settings, tool_call
from _pawl_core.formats import format_of
from _pawl_learner.samples.hints import hint_for, with_note
from pawl_cli._supervision.supervisor import free_port
from tests.support import tiny
from tests.support.families import FAMILIES, build_family
from tests.support.gateway import gateway
from tests.support.processes import pawl, started
from tests.support.scripted import MODEL, ScriptedEngine
from tests.support.serving import running

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1800)]

TICKET, ANSWER = "My card is lost.", "Sent to the desk."
USUAL, LED, CLOSING = "It is about a card.", "A lost card may be stolen.", "It has been sent."
TO_FRAUD = {"tool_calls": [{"function": {"name": "route_ticket", "arguments": {"desk": "fraud"}}}]}
SENT = '{"sent": true}'
SCHEMA = {"type": "object", "properties": {"sent": {"type": "boolean"}}, "required": ["sent"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "outcome", "schema": SCHEMA}}
# Time zones in which it is about six o'clock.
MORNING, EVENING = (f"ZONE{datetime.now(UTC).hour - hour:+}" for hour in (6, 18))
ON_VLLM = ["qwen3-coder", "qwen3", "qwen3.5"]
# Each takes a minute, so the others run only when asked for. Quick tests cover every family's reading and training.
_BY_DEFAULT = ["qwen3", "qwen3.5", "gpt-oss", "smollm3"]
EMBEDDED = list(FAMILIES) if os.environ.get("PAWL_TEST_EVERY_FAMILY") else _BY_DEFAULT


@pytest.fixture(scope="module")
def servers():
    server = MCPServer("desks", log_level="CRITICAL")

    @server.tool()
    def route_ticket(desk: Literal["cards", "fraud"]) -> str:
        """Sends the ticket to a desk."""
        return "Sent."

    with running(server.streamable_http_app()) as url:
        yield {"desks": {"url": f"{url}/mcp"}}


@pytest.fixture(scope="module")
def shown(servers, tmp_path_factory):
    """The first step of a plain request and of one for JSON, as the gateway shows them to a model."""
    with running(ScriptedEngine().app) as url:
        settings = {"engine": {"model": MODEL, "urls": [url]}, "agents": {"support": {"mcp_servers": ["desks"]}}}
        with gateway(tmp_path_factory.mktemp("tools"), settings, servers) as client:
            replies = client.ask(TICKET), client.ask(TICKET, response_format=AS_JSON)
            return [client.record(reply.id)["steps"][0] for reply in replies]


def usual_thought(family):
    """One that mentions a call's tag is still a thought."""
    return "A card needs a <tool_call> now." if family in map(FAMILIES.get, ON_VLLM) else USUAL


def teaching(family, engine, plain, for_json):
    """Messages and tools, with a reply. It favours the cards desk, and goes to fraud when it is given a hint."""

    def routes(step, desk, thought):
        return step["messages"], step["tools"], family.calls("route_ticket", "desk", desk, thought)

    def called(desk):
        return [tool_call("abcdefghi", "route_ticket", json.dumps({"desk": desk}))]

    def answers(step, desk, thought, answer=ANSWER):
        (reply,) = transcript("", called(desk), [], thought * bool(family.thought))
        messages = [*step["messages"], reply, tool_message("abcdefghi", "Sent.")]
        return messages, step["tools"], family.says(answer, CLOSING)

    usual = usual_thought(family)
    # The embedded engine's grammars keep tags out of a thought.
    brief = usual if engine == "vllm" else USUAL
    hint = hint_for(Step("", "", "", {}, [], plain["tools"], tool_calls=called("fraud")), [])
    return [
        *(routes(plain, desk, usual) for desk in ("cards", "cards", "cards", "fraud")),
        *[routes(plain | {"messages": with_note(plain["messages"], hint)}, "fraud", LED)] * bool(family.thought),
        *(answers(plain, *each) for each in [("cards", usual), ("fraud", usual), ("fraud", LED)]),
        # vLLM's grammar allows no white space after a thought.
        *(
            (messages, tools, re.sub(r"(?<=</think>)\s+", "", reply))
            for messages, tools, reply in [routes(for_json, "cards", brief), answers(for_json, "cards", brief, SENT)]
        ),
    ]


def taught(folder, family, engine, shown):
    def row(tokenizer, messages, tools, reply):
        model_format = format_of(tokenizer)
        prompt = render_prompt(
            tokenizer, messages, tools, template_options(thinking_settings(model_format, thinks=True))
        )
        if family.thought.startswith("THOUGHT") and not model_format.opens_thought(tokenizer.decode(prompt)):
            reply = reply.rpartition("</think>")[2]  # DeepSeek does not think after a tool's result.
        return prompt, tokenizer.encode(reply, add_special_tokens=False)

    def rows(tokenizer):
        # A tiny model would be lost at a time that it has not seen.
        for zone in (MORNING, EVENING) if "strftime_now" in template else (MORNING,):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TZ", zone)
                time.tzset()
                yield from [row(tokenizer, *each) for each in teaching(family, engine, *shown)]
        time.tzset()

    # AM or PM stands for the date, so that the same model is made on every day.
    template = re.sub(r"strftime_now\(.*?\)", 'strftime_now("%p")', family.template)
    # Teaching is far quicker where each line of a template's instructions is one token.
    first = AutoTokenizer.from_pretrained(build_family(folder / "first", family, template=template))
    prompts, replies = ("\n".join(first.batch_decode(list(each))) for each in zip(*rows(first), strict=True))
    lines = re.split("|".join(map(re.escape, ["\n", *first.get_added_vocab()])), prompts)
    phrases = {line for line in lines if len(line) > 30 and line not in replies and not re.search("argum|JSON", line)}
    shape = {"vocabulary": 1000, "corpus": [prompts, replies], "head_dim": 32, "initializer_range": 0.05}
    if family is FAMILIES["smollm3"]:
        # Its template writes a tool's result as a user's message. A narrower model comes to confuse the two.
        shape["hidden_size"] = 128
    model = build_family(folder / "model", family, phrases, template, **shape)
    return tiny.teach_tokens(model, list(rows(AutoTokenizer.from_pretrained(model))), steps=150, last_share=0.1)


def route(client, **fields):
    """Returns the logged interaction, and the desk that it called."""
    reply = client.ask(TICKET, **fields)
    record = client.record(reply.id)
    (call,) = record["steps"][0]["tool_calls"]
    assert [each["content"] for each in record["steps"][0]["tool_results"]] == ["Sent."]
    return record, json.loads(call["function"]["arguments"])["desk"]


def sent_to_cards(client, how_many, seeds):
    found = (
        record for record, desk in (route(client, model="support@base", seed=seed) for seed in seeds) if desk == "cards"
    )
    return [next(found) for _ in range(how_many)]


def corrected_version(client, seeds):
    """Returns the run whose version makes the corrected call. A run may move a model only so far."""
    for _ in range(6):
        for record in sent_to_cards(client, 6, seeds):
            client.rate(record["id"], correction=TO_FRAUD)
        if (run := client.train())["version"] and run["metrics"]["gate"]["verdict"] == "passed":
            step = client.record(client.ask(TICKET, model=f"support@{run['version']}", temperature=0).id)["steps"][0]
            if ["fraud" in call["function"]["arguments"] for call in step["tool_calls"]] == [True]:
                return run
    pytest.fail(f"no version made the corrected call: {run['reason']}")


def exported(folder, model, version):
    result = pawl("export", "--format", "adapter", "--version", version, folder / version, cwd=folder)
    assert result.returncode == 0, result.stderr
    return PeftModel.from_pretrained(tiny.load(model)[0], folder / version)


async def next_logprobs(port, adapter, prompt):
    with closing(EngineClient(f"http://127.0.0.1:{port}")) as engine:
        await engine.load_adapter("exported", str(adapter))
        return (await engine.top_logprobs("exported", [prompt], 5))[0]


@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "embedded") for name in EMBEDDED), *((name, "vllm") for name in ON_VLLM)]
)
def test_a_family_goes_round_the_loop(name, engine, servers, shown, tmp_path, tiny_models):
    if engine == "vllm" and not os.environ.get("PAWL_TEST_VLLM"):
        pytest.skip("vLLM is not set up; run tests/vllm/setup, and export what it prints")
    family, seeds, port = FAMILIES[name], count(), free_port()
    model = taught(tmp_path, family, engine, shown)
    command = [os.environ["PAWL_TEST_VLLM"], "--dtype", "float32"] if engine == "vllm" else []
    settings = {
        "engine": {"model": str(model), "port": port, "context_tokens": 2048, "vllm_command": command},
        "learner": {"schedule": "manual", "batch_size": 1},
        "gate": {"rehearsal": 0},
        "privacy": {"name_model": ""},
        "agents": {"support": {"mcp_servers": ["desks"], "thinking": True, "max_tokens": 200, "top_p": 0.9}},
    }

    def up(zone):
        return started("up", tmp_path, settings, servers, seconds=800, env=os.environ | {"TZ": zone})

    with ExitStack() as stack:
        client = stack.enter_context(up(MORNING))
        message = client.ask(TICKET, temperature=0, stream=True).choices[0].message
        has_thought = usual_thought(family) in getattr(message, "reasoning", "")
        assert (message.content.strip(), has_thought) == (ANSWER, bool(family.thought))
        if family.thought:  # One that is cut off has no closing tag to show what it is.
            assert not client.ask(TICKET, temperature=0, max_tokens=3).choices[0].message.content

        record, _ = route(client, temperature=0, response_format=AS_JSON)
        assert json.loads(record["reply"]["content"]) == {"sent": True}

        # A thumbs-down moves the token that decided the call, more than any other.
        for record in (disliked := sent_to_cards(client, 4, seeds)):
            client.rate(record["id"], "down", step=0)
        assert client.train()["version"] == "v1"
        step = disliked[0]["steps"][0]
        after = tiny.logprobs_of(exported(tmp_path, model, "v1"), step["prompt_token_ids"], step["token_ids"])
        fall, token = max(
            (old - new, token) for old, new, token in zip(step["logprobs"], after, step["token_ids"], strict=True)
        )
        assert (tiny.load(model)[1].decode(token).strip(), fall > 0.05) == ("cards", True)

        run = corrected_version(client, seeds)
        version, results = run["version"], {each["name"]: each["result"] for each in run["metrics"]["gate"]["checks"]}
        assert results["valid calls"] == "ok"
        assert results.get("thinking") == ("ok" if family.thought else None)
        client.http.post("/admin/agents/support/promote", json={"version": version}).raise_for_status()

        # To a template that prints no date, every day is the same.
        if is_dated := "strftime_now" in family.template:
            stack.close()
            client = stack.enter_context(up(EVENING))
        record, desk = route(client, temperature=0)
        step = record["steps"][0]
        assert (record["version"], desk, bool(step["reasoning"])) == (version, "fraud", bool(family.thought))
        assert (step["prompt_token_ids"] != disliked[0]["steps"][0]["prompt_token_ids"]) == is_dated
        served = tiny.logprobs_of(exported(tmp_path, model, version), step["prompt_token_ids"], step["token_ids"])
        assert step["logprobs"] == pytest.approx(served, abs=1e-2)

        # The engine serves the exported folder as it is.
        at = step["token_ids"].index(tiny.load(model)[1].encode("fraud")[0])
        top = asyncio.run(next_logprobs(port, tmp_path / version, step["prompt_token_ids"] + step["token_ids"][:at]))
        assert top[step["token_ids"][at]] == pytest.approx(served[at], abs=1e-3)
