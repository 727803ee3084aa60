import json
from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from tests.support.malformed import malformed
from tests.support.scripted import MODEL, Say, call
from tests.support.serving import running


def test_no_malformed_request_is_a_server_error(start, store_url):
    pawl, rng, statuses = start(store={"url": store_url}), Random(store_url[:2]), Counter()
    reply = pawl.ask().id
    for _ in range(600):
        response = pawl.http.request(**(request := malformed(rng, reply)))
        statuses[response.status_code] += 1
        assert response.status_code < 500, request
        assert "server_error" not in response.text, request
        if response.status_code >= 400 and request["url"] != "/mcp":
            assert response.json()["error"]["message"], request
    assert statuses[400] > statuses[200] > 50


def cut(sequence, rng):
    ends = sorted(rng.sample(range(1, len(sequence)), rng.randrange(min(len(sequence), 12))))
    return [sequence[start:end] for start, end in pairwise([0, *ends, len(sequence)])]


def streamed(text, calls, rng):
    """The fragments of the text and of each call keep their order, and are shuffled among the others'."""
    queues = [[{"content": part} for part in cut(text, rng)]]
    for index, each in enumerate(calls):
        opening = {"index": index, "id": each["id"], "function": {"name": each["function"]["name"]}}
        rest = [{"index": index, "function": {"arguments": part}} for part in cut(each["function"]["arguments"], rng)]
        queues.append([{"tool_calls": [fragment]} for fragment in [opening, *rest]])
    turns = [number for number, queue in enumerate(queues) for _ in queue]
    rng.shuffle(turns)
    choices = [
        {"delta": queues[number].pop(0), "token_ids": [at], "logprobs": {"content": [{"logprob": -at}]}}
        for at, number in enumerate(turns)
    ]
    chunks = [{"choices": [each]} for each in [*choices, {"delta": {}, "finish_reason": "stop"}]]
    ending, space = rng.choice(["\n", "\r\n"]), rng.choice(["", " "])
    events = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
    lines = (f": ping{ending}" * rng.randrange(2) + f"data:{space}{event}{ending * 2}" for event in events)
    return "".join(lines).encode(), len(choices)


def test_a_stream_is_assembled_alike_however_it_is_cut(start):
    engine, parts, rng = FastAPI(), [], Random(0)
    engine.get("/health")(lambda: None)
    engine.get("/v1/models")(lambda: {"data": [{"id": MODEL}]})
    engine.post("/v1/chat/completions")(lambda: StreamingResponse(iter(parts)))
    with running(engine) as url:
        pawl = start(engine={"model": MODEL, "urls": [url]})
        for _ in range(40):
            text = "x" + "".join(rng.choices(["é", "\n", " ", "\U0001f600", "data: [DONE]", '"', "\u2028"], k=9))
            function = {"name": "own", "arguments": json.dumps({"text": text})}
            calls = [{"id": f"c{n}", "type": "function", "function": function} for n in range(rng.randrange(4))]
            wire, tokens = streamed(text, calls, rng)
            parts[:] = cut(wire, rng)
            reply = pawl.ask(model="plain", stream=True, tools=[{"type": "function", "function": {"name": "own"}}])

            message, (step,) = reply.choices[0].message, pawl.record(reply.id)["steps"]
            assert message.content == step["content"] == text
            assert [each.function.arguments for each in message.tool_calls or ()] == [function["arguments"]] * len(
                calls
            )
            assert step["tool_calls"] == calls
            assert (step["token_ids"], step["logprobs"]) == (list(range(tokens)), [-at for at in range(tokens)])


@pytest.mark.parametrize("seed", range(2))
def test_each_request_in_a_forest_of_conversations_finds_its_own_parent_and_hidden_steps(pawl, engine, seed):
    rng = Random(seed)
    # The interaction, its user, the history that a client holds, and the tool calls behind that.
    known = [(None, name, [], []) for name in ("ann", "bob")]
    for number in range(40):
        parent, name, history, hidden = rng.choice(known)
        if history and rng.random() < 0.25:  # Another user, who has the same history word for word.
            parent, name, hidden = None, f"stranger {number}", []
        messages = [*history, {"role": "user", "content": rng.choice(["Hi", "And?"])}]
        calls = [f"n{number}"] * rng.randrange(2)
        engine.will(*(call("absent", mark=each) for each in calls), Say(f"Reply {number}"))
        asked = len(engine.requests)
        reply = pawl.ask(messages, user=name, stream=rng.random() < 0.5)

        restored = [each for message in engine.requests[asked]["messages"] for each in message.get("tool_calls", ())]
        assert [json.loads(each["function"]["arguments"])["mark"] for each in restored] == hidden
        assert pawl.record(reply.id)["parent"] == parent
        echoed = {"role": "assistant", "content": reply.choices[0].message.content + rng.choice(["", "\n"])}
        known.append((reply.id, name, [*messages, echoed], hidden + calls))
