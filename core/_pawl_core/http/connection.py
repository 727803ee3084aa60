"""Limits on a client's connection. uvicorn has none for a client that stops sending or reading, or for a head's size.

ASGI does not show a request until its headers are complete, so this subclasses uvicorn's protocol. It is the only code
that relies on uvicorn's internals, and `pyproject.toml` bounds uvicorn's version for it.
"""

import asyncio

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from _pawl_core.errors import ApiError

_MAX_HEAD_BYTES = 2**16


class LimitedProtocol(HttpToolsProtocol):
    slow_client_seconds: float
    # How much of a request's head has arrived, or None if no head is arriving.
    _head_bytes: int | None = None
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._read_timer, self._write_timer, self.timeout_keep_alive_task)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.slow_client_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_timer)

    def data_received(self, data: bytes) -> None:
        unparsed = data
        while unparsed:
            unparsed = self._parse(unparsed)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._refuse(431, f"The URL and headers are over the limit of {_MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        """A request has one deadline, from its first byte to its last."""
        super().on_message_begin()
        self._head_bytes = 0
        message = f"The request did not arrive whole within {self.slow_client_seconds:g} seconds."
        self._read_timer = self.loop.call_later(self.slow_client_seconds, self._refuse, 408, message)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        _cancel(self.timeout_keep_alive_task)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        _cancel(self._read_timer)
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave an upgrade request to `_parse`. It would run it without its body."""
        return True

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() != b"CONNECT":
                return self._decline_upgrade() + data[upgrade.args[0] :]
            self._refuse(400, "This server is not a proxy.")
        except httptools.HttpParserError:
            self._refuse(400, "This is not a valid HTTP request.")
        return b""

    def _decline_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2. Returns the head without that, for a new parser to read."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([start, *(b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"), b"\r\n"])

    def _refuse(self, status: int, message: str) -> None:
        """Closes the connection, after an error in OpenAI's format unless another response is under way."""
        is_responding = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (is_responding or self.transport.is_closing()):
            body = orjson.dumps(ApiError(status, message).body())
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + head + body)
        self.transport.close()


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
