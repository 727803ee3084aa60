"""Server-sent events, and work that ends when its client hangs up."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import orjson
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

SSE_DONE = b"data: [DONE]\n\n"

_MAX_UNSENT_BYTES = 2**16

T = TypeVar("T")


def sse(event: Any) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels `work` if the client hangs up. Call it once the body has been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        connected.reschedule(0)

    connected, watching = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with connected:
            return await work
    except TimeoutError:
        if connected.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


class EventStream(StreamingResponse):
    """Server-sent events from a generator that is closed as soon as the client hangs up."""

    def __init__(
        self, events: AsyncGenerator[bytes], first: bytes = b"", headers: dict[str, str] | None = None
    ) -> None:
        """`first` is an event that the caller has already taken from `events`."""
        super().__init__(events, 200, {"cache-control": "no-cache", **(headers or {})}, "text/event-stream")
        self._events = events
        self._unsent = bytearray(first)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(Request(scope, receive), self._stream(send))
        except ClientDisconnect:
            pass
        finally:
            await self._events.aclose()

    async def _stream(self, send: Send) -> None:
        """A flush runs when the generator next waits, so events that are ready together share one write."""
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        flushing = asyncio.create_task(self._flush(send))
        try:
            async for event in self._events:
                self._unsent += event
                if flushing.done():
                    flushing = asyncio.create_task(self._flush(send))
                elif len(self._unsent) > _MAX_UNSENT_BYTES:
                    await flushing
            await flushing
        finally:
            flushing.cancel()
        await send({"type": "http.response.body"})

    async def _flush(self, send: Send) -> None:
        while body := bytes(self._unsent):
            self._unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": True})
