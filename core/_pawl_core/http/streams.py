"""Server-sent events, and work that ends when its client hangs up."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, TypeAlias, TypeVar

import orjson
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from _pawl_core.http.app import response_to_failure

SSE_DONE = b"data: [DONE]\n\n"

_MAX_UNSENT_BYTES = 2**16
# Events that follow one another faster than a screen refreshes share a write to the socket.
_FLUSH_SECONDS = 1 / 60
_STREAM_HEADERS = {"cache-control": "no-cache", "content-type": "text/event-stream; charset=utf-8"}

T = TypeVar("T")
Write: TypeAlias = Callable[[bytes], Awaitable[None]]


def sse(event: Any) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels `work` and raises `ClientDisconnect` if the client hangs up. Call it once the body has been read."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(cancel_on_disconnect())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise


class EventStream(Response):
    """Streams the server-sent events that `produce` writes, and cancels it as soon as the client hangs up.

    Until it writes its first event, `produce` may add to `headers`, and an exception becomes an HTTP error response.
    """

    def __init__(self, produce: Callable[[Write], Awaitable[None]], headers: Mapping[str, str] | None = None) -> None:
        self.status_code, self.background = 200, None
        self._produce, self._headers_so_far = produce, {} if headers is None else headers
        self._unsent = bytearray()
        self._flush_task: asyncio.Task[None] | None = None
        self._flush_lock, self._flushed_at = asyncio.Lock(), 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, request = send, Request(scope, receive)
        try:
            await while_connected(request, self._stream())
        except Exception as error:
            if not self._flush_task:
                await response_to_failure(request, error)(scope, receive, send)
            elif not isinstance(error, ClientDisconnect):
                raise
        finally:
            if self._flush_task:
                self._flush_task.cancel()
                self._flush_task = None  # Its traceback will refer to this object, which would make a cycle.

    async def _stream(self) -> None:
        await self._produce(self._write)
        await self._flush()
        await self._send({"type": "http.response.body"})

    async def _write(self, event: bytes) -> None:
        """Buffers an event. Waits only if the buffer is full, which lets a slow reader hold the producer back."""
        if not self._flush_task:
            headers = Headers({**_STREAM_HEADERS, **self._headers_so_far}).raw
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._unsent += event
        if not self._flush_task or self._flush_task.done():
            self._flush_task = asyncio.create_task(self._flush_soon())
        if len(self._unsent) > _MAX_UNSENT_BYTES:
            await self._flush()

    async def _flush_soon(self) -> None:
        await asyncio.sleep(self._flushed_at + _FLUSH_SECONDS - time.monotonic())
        await self._flush()

    async def _flush(self) -> None:
        async with self._flush_lock:
            while body := bytes(self._unsent):
                self._unsent.clear()
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
            self._flushed_at = time.monotonic()


async def relay(events: AsyncGenerator[bytes], write: Write) -> None:
    async with aclosing(events):
        async for event in events:
            await write(event)
