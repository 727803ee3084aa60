"""Server-sent events, and work that ends when its client hangs up."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

import orjson
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from _pawl_core.http.app import as_raw, response_to_failure

SSE_DONE = b"data: [DONE]\n\n"

_MAX_UNSENT_BYTES = 2**16
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"content-type", b"text/event-stream; charset=utf-8")]

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes], Awaitable[None]]


def sse(event: Any) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


def while_connected(request: Request, work: Awaitable[T]) -> Awaitable[T]:
    """Cancels `work` and raises `ClientDisconnect` if the client hangs up. Call it once the body has been read."""
    watched: Awaitable[T] = request.scope["state"]["while_connected"](work)
    return watched


class EventStream(Response):
    """Server-sent events from work that is cancelled as soon as the client hangs up.

    Until its first event, the work may add to `headers`, and its failure is an HTTP error.
    """

    def __init__(self, produce: Callable[[Write], Awaitable[None]], headers: Mapping[str, str] | None = None) -> None:
        self.status_code, self.background = 200, None
        self._produce, self._headers_so_far = produce, {} if headers is None else headers
        self._unsent = bytearray()
        self._flushing: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, request = send, Request(scope, receive)
        try:
            await while_connected(request, self._stream())
        except Exception as error:
            if not self._flushing:
                await response_to_failure(request, error)(scope, receive, send)
            elif not isinstance(error, ClientDisconnect):
                raise
        finally:
            if self._flushing:
                self._flushing.cancel()

    async def _stream(self) -> None:
        await self._produce(self._write)
        if self._flushing:
            await self._flushing
        await self._send({"type": "http.response.body"})

    async def _write(self, event: bytes) -> None:
        """A flush runs when the work next waits, so events that are ready together share one write."""
        if not self._flushing:
            headers = [*_STREAM_HEADERS, *as_raw(self._headers_so_far)]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._unsent += event
        if not self._flushing or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush())
        elif len(self._unsent) > _MAX_UNSENT_BYTES:
            await self._flushing

    async def _flush(self) -> None:
        while body := bytes(self._unsent):
            self._unsent.clear()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})


async def relay(events: AsyncGenerator[bytes], write: Write) -> None:
    async with aclosing(events):
        async for event in events:
            await write(event)
