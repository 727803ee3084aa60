"""A client's connection: uvicorn's, with limits on what it may hold up, and less work for each request."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import httptools
import orjson
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from _pawl_core.concurrency.waits import GivenUpError, Waits
from _pawl_core.errors import ApiError

T = TypeVar("T")

MAX_HEAD_BYTES = 2**16


class _Joiner:
    """One reply's transport. It sends the head in one write with the body, if that has a length and so is at hand."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and b"\r\ncontent-length: " in data:
            self._head = data
        else:
            self._transport.write(self._head + data if self._head else data)
            self._head = b""

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)


class _Presence:
    """Ends work when its client hangs up. ASGI's own way to notice that would take a task for each request.

    Requests refer to it, so it must not refer to their connection, or they would outlive it as a cycle.
    """

    def __init__(self, flow: FlowControl) -> None:
        self._flow, self._waits, self._has_ended = flow, Waits(), False

    def end(self) -> None:
        self._has_ended = True
        self._waits.end_all()

    async def while_connected(self, work: Awaitable[T]) -> T:
        if self._has_ended:
            asyncio.get_running_loop().call_soon(self._waits.end_all)
        else:
            self._flow.resume_reading()  # A large body pauses it.
        try:
            return await self._waits.wait(work)
        except GivenUpError:
            raise ClientDisconnect from None


class Connection(HttpToolsProtocol):
    """uvicorn alone would wait for ever on a client that stops sending or reading, and take a head of any size."""

    slow_seconds: float
    _head_bytes: int | None = None
    _is_arriving = False
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._presence = _Presence(self.flow)
        self.app_state = self.app_state | {"while_connected": self._presence.while_connected}
        self._idle_since = self.loop.time()
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._read_timer, self._write_timer, self._idle_timer)):
            timer.cancel()
        super().connection_lost(exc)
        self._presence.end()

    def data_received(self, data: bytes) -> None:
        unparsed = data
        while unparsed:
            unparsed = self._parse(unparsed)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(ApiError(431, f"The URL and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB."))
        if (self._is_arriving or self._owes_no_reply()) and not self._read_timer:
            self._read_timer = self.loop.call_later(self.slow_seconds, self._give_up_reading)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes, self._is_arriving = 0, True

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        # A reply to HEAD has a length and no body.
        if self.scope["method"] != "HEAD" and not self.parser.should_upgrade():
            self.cycle.transport = _Joiner(self.transport)  # type: ignore[assignment]

    def on_message_complete(self) -> None:
        self._is_arriving = False
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """uvicorn would set a new timer after each reply."""
        self._idle_since = self.loop.time()
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.slow_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() != b"CONNECT":
                return self._decline_upgrade() + data[upgrade.args[0] :]
            self._refuse(ApiError(400, "This server is not a proxy."))
        except httptools.HttpParserError:
            self._refuse(ApiError(400, "This is not a valid HTTP request."))
        return b""

    def _should_upgrade(self) -> bool:
        """So that uvicorn leaves such a request alone. It would run it without its body."""
        return True

    def _decline_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2. Returns the head without that, for a new parser to read."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([start, *(b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"), b"\r\n"])

    def _owes_no_reply(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        idle = self.loop.time() - self._idle_since if self._owes_no_reply() and not self._is_arriving else 0
        if idle < self.timeout_keep_alive:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive - idle, self._close_if_idle)
        else:
            self.transport.close()

    def _give_up_reading(self) -> None:
        if self._is_arriving:
            self._refuse(ApiError(408, f"The request did not arrive whole within {self.slow_seconds:g} seconds."))
        self.transport.close()

    def _refuse(self, error: ApiError) -> None:
        is_replying = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (is_replying or self.transport.is_closing()):
            body = orjson.dumps(error.body())
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()
