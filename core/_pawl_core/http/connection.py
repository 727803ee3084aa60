"""Time limits for a client's connection. uvicorn has none for a client that stops sending or reading.

ASGI does not show a request until its headers are complete, so this subclasses uvicorn's protocol. It is the only code
that relies on uvicorn's internals: `conn`, `handle_events`, `send_400_response` and `_should_upgrade`.
"""

import asyncio
import sys
from http import HTTPStatus

import h11
import orjson
from uvicorn.protocols.http.h11_impl import H11Protocol

from _pawl_core.errors import ApiError

MAX_HEAD_BYTES = 2**16


class TimeLimitedProtocol(H11Protocol):
    slow_client_seconds: float
    _is_receiving = False
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_read_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()
        # Given an error, uvicorn would leave its keep-alive timer running, and so the last request in memory.
        super().connection_lost(None)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.slow_client_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def handle_events(self) -> None:
        super().handle_events()
        self._set_read_timer()

    def send_400_response(self, msg: str) -> None:
        """Answers in OpenAI's error format. uvicorn calls this while it handles the parser's exception."""
        if getattr(sys.exception(), "error_status_hint", None) == 431:
            self._refuse(431, f"The URL and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")
        else:
            self._refuse(400, "This is not a valid HTTP request.")

    def _should_upgrade(self) -> bool:
        """Java's client and `curl --http2` offer an upgrade with each request, and uvicorn would log two warnings."""
        return False

    def _set_read_timer(self) -> None:
        """A request has one deadline from its first byte to its last. An idle connection has the keep-alive time."""
        was_receiving, state = self._is_receiving, self.conn.their_state
        self._is_receiving = state is h11.SEND_BODY or (state is h11.IDLE and bool(self.conn.trailing_data[0]))
        if was_receiving and self._is_receiving:
            return
        if self._read_timer:
            self._read_timer.cancel()
        if self._is_receiving:
            message = f"The request did not arrive whole within {self.slow_client_seconds:g} seconds."
            self._read_timer = self.loop.call_later(self.slow_client_seconds, self._refuse, 408, message)
        elif state is h11.IDLE:
            self._read_timer = self.loop.call_later(self.config.timeout_keep_alive, self.transport.close)

    def _refuse(self, status: int, message: str) -> None:
        """Closes the connection, after an error response unless another response has begun."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing():
            body = orjson.dumps(ApiError(status, message).body())
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()
