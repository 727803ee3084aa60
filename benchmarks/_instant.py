"""An engine that answers at once, so that a gateway in front of it is all there is to measure.

Its prompt has 200 tokens that every request shares and 100 of its own. Its reply has 64, streamed as one event each.
"""

import asyncio
import sys
from functools import cache
from itertools import count, cycle
from random import Random

import httptools
import orjson
import uvloop

from _pawl_core import Json
from _pawl_core.http import SSE_DONE, sse

MODEL = "instant"
SHARED_TOKENS, OWN_TOKENS, REPLY_TOKENS = 200, 100, 64

_rng = Random(0)
_SHARED = _rng.choices(range(100_000), k=SHARED_TOKENS)
_OWN = _rng.choices(range(100_000), k=OWN_TOKENS - 2)
_REPLY = [(_rng.randrange(100_000), word) for _, word in zip(range(REPLY_TOKENS), cycle([" the", " card", " is"]))]
_USAGE = {"prompt_tokens": SHARED_TOKENS + OWN_TOKENS, "completion_tokens": REPLY_TOKENS}
_USAGE["total_tokens"] = sum(_USAGE.values())
_HEAD = {"id": "chatcmpl-0", "created": 1, "model": MODEL}
# Placeholder tokens. `_made_unique` overwrites them with ids of the same width, so that each prompt differs.
_PLACEHOLDERS = [111_111, 222_222]
_requests = count()


def _sampled(tokens: list[tuple[int, str]], ids: bool, logprobs: bool) -> Json:
    entries = [
        {"token": word, "logprob": -_rng.random(), "bytes": list(word.encode()), "top_logprobs": []}
        for _, word in tokens
    ]
    return {"index": 0, "logprobs": {"content": entries} if logprobs else None, "finish_reason": None} | (
        {"token_ids": [token for token, _ in tokens]} if ids else {}
    )


def _prompt(ids: bool) -> Json:
    return {"prompt_token_ids": _SHARED + _PLACEHOLDERS + _OWN} if ids else {}


def _json_response(body: Json) -> bytes:
    data = orjson.dumps(body)
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)


@cache
def _completion(ids: bool, logprobs: bool) -> bytes:
    message = {"role": "assistant", "content": "".join(word for _, word in _REPLY)}
    choice = _sampled(_REPLY, ids, logprobs) | {"message": message, "finish_reason": "stop"}
    return _json_response(_HEAD | {"object": "chat.completion", "choices": [choice], "usage": _USAGE} | _prompt(ids))


@cache
def _events(ids: bool, logprobs: bool, usage: bool) -> list[bytes]:
    head = _HEAD | {"object": "chat.completion.chunk"}
    choices = [_sampled([token], ids, logprobs) | {"delta": {"content": token[1]}} for token in _REPLY]
    choices[-1]["finish_reason"] = "stop"
    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    chunks = [head | {"choices": [opening]} | _prompt(ids), *(head | {"choices": [each]} for each in choices)]
    events = [*map(sse, chunks + [head | {"choices": [], "usage": _USAGE}] * usage), SSE_DONE, b""]
    start = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return [start, *(b"%x\r\n%b\r\n" % (len(event), event) for event in events)]


def _made_unique(reply: bytes) -> bytes:
    high, low = divmod(next(_requests), 100_000)
    return reply.replace(b"%d,%d" % tuple(_PLACEHOLDERS), b"%6d,%6d" % (high, low), 1)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = transport.write  # type: ignore[attr-defined]
        self._parser, self._body = httptools.HttpRequestParser(self), b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if not body:
            return self._write(_json_response({"object": "list", "data": [{"id": MODEL, "max_model_len": 2**17}]}))
        request = orjson.loads(body)
        wanted = bool(request.get("return_token_ids")), bool(request.get("logprobs"))
        if not request.get("stream"):
            return self._write(_made_unique(_completion(*wanted)))
        events = _events(*wanted, bool(request.get("stream_options", {}).get("include_usage")))
        # `pause_seconds`, which a gateway passes through, holds a stream open after its first token.
        if seconds := request.get("pause_seconds"):
            asyncio.get_running_loop().call_later(seconds, self._write, b"".join(events[3:]))
        return self._write(_made_unique(b"".join(events[:3] if seconds else events)))


async def _serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    async with await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096):
        await loop.run_in_executor(None, sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
