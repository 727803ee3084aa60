"""An HTTP/1.1 client for the engines, on llhttp's parser. A general one would be much of a request's cost."""

import asyncio
import socket
import ssl
import time
from base64 import b64encode
from collections import defaultdict, deque
from functools import cache, lru_cache
from typing import NamedTuple, Self, cast

import httptools
from aiohappyeyeballs import start_connection
from yarl import URL

from _pawl_core.errors import first_line

_CONNECT_SECONDS = 5
# vLLM closes idle connections after 5 s.
_IDLE_SECONDS = 4
_MAX_HEAD_BYTES = 2**16
_MAX_UNREAD_BYTES = 2**17
_MAX_REDIRECTS = 10
# Whether each lets a POST be repeated.
_REDIRECTS = {301: False, 302: False, 303: False, 307: True, 308: True}


class HttpError(Exception):
    """No whole reply came. The message holds no address or secret."""


class _Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class HttpResponse(asyncio.Protocol):
    """A connection, as the reply to its latest request. Leaving its `with` early hangs up."""

    status: int
    headers: dict[bytes, bytes]
    _transport: asyncio.Transport

    def __init__(self, idle: deque["HttpResponse"]) -> None:
        self._idle = idle
        self._idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self.on_body = self._unread.extend
        self._parser = httptools.HttpResponseParser(self)
        self._news: asyncio.Future[None] | None = None
        self._problem: str | None = None
        self._head_bytes = 0
        self._is_whole, self._is_reusable = True, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_whole and self._is_reusable and not self._unread:
            self._idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self._transport.abort()

    async def read(self) -> bytes:
        parts = [await self.read_some()]
        while self._unread or not self._is_whole:
            parts.append(await self.read_some())
        return b"".join(parts)

    async def read_some(self) -> bytes:
        """What has arrived of the body, which is nothing only at its end."""
        while not (self._unread or self._is_whole):
            await self._wait()
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > _MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        return data

    async def _ask(self, request: bytes) -> Self:
        self.status, self.headers, self._head_bytes, self._is_whole = 0, {}, 0, False
        try:
            self._transport.write(request)
            while not self.status:
                await self._wait()
        except BaseException:
            self._transport.abort()
            raise
        return self

    def _wait(self) -> asyncio.Future[None]:
        if self._problem:
            raise HttpError(self._problem)
        self._news = self._loop.create_future()
        return self._news

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _break_off(self, problem: str) -> None:
        self._problem = self._problem or problem
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not (self._is_whole or error or self._problem):
            is_framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
            self._is_whole, self._is_reusable = bool(self.status) and not is_framed, False
        self._problem = self._problem or (first_line(error) if error else "it closed the connection")
        del self._parser  # It refers back to this.
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._break_off("its reply is not HTTP")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._break_off(f"its headers are over {_MAX_HEAD_BYTES >> 10} KiB")
        elif len(self._unread) > _MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise HttpError  # Nobody asked for this one, and the next request must not be given it.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._is_reusable = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_whole = bool(self.status)


class HttpClient:
    """Sends JSON. The caller sets the deadline, and a key goes to no other origin than the URL's."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._idle: defaultdict[_Origin, deque[HttpResponse]] = defaultdict(deque)

    async def request(self, url: str, body: bytes | None) -> HttpResponse:
        """A POST, or a GET without a body. Returns once the headers are in."""
        key = self._key
        for _ in range(_MAX_REDIRECTS):
            origin, head = _prepared(url, key)
            if body is None:
                request = b"GET %b\r\n" % head
            else:
                request = b"POST %bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
            reply = await self._exchange(origin, request)
            if reply.status not in _REDIRECTS or b"location" not in reply.headers:
                return reply
            with reply:
                if body is not None and not _REDIRECTS[reply.status]:
                    raise HttpError(f"it answers with a {reply.status} redirect, which would lose the request's body")
                url = _redirected(url, reply.headers[b"location"])
                key = key if _prepared(url, "")[0] == origin else ""
        raise HttpError("it redirects in a circle")

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()._transport.abort()

    async def _exchange(self, origin: _Origin, request: bytes) -> HttpResponse:
        """A server may close an idle connection just as it is used again. The request then goes on a new one."""
        if idle := self._reuse(origin):
            try:
                return await idle._ask(request)
            except HttpError:
                if idle._head_bytes:
                    raise
        return await (await self._connect(origin))._ask(request)

    def _reuse(self, origin: _Origin) -> HttpResponse | None:
        idle, stale = self._idle[origin], time.monotonic() - _IDLE_SECONDS
        while idle and idle[0]._idle_since < stale:
            idle.popleft()._transport.abort()
        while idle:
            if not (reply := idle.pop())._transport.is_closing():
                return reply
        return None

    async def _connect(self, origin: _Origin) -> HttpResponse:
        loop, reply = asyncio.get_running_loop(), HttpResponse(self._idle[origin])
        context, name = (_tls(), origin.host) if origin.is_secure else (None, None)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                addresses = await loop.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
                connected = await start_connection(addresses, happy_eyeballs_delay=0.25)
                await loop.create_connection(lambda: reply, sock=connected, ssl=context, server_hostname=name)
        except ConnectionRefusedError as error:
            raise HttpError("connection refused") from error
        except TimeoutError as error:
            raise HttpError(f"no connection in {_CONNECT_SECONDS} s") from error
        except (OSError, UnicodeError) as error:
            raise HttpError(first_line(error)) from error
        if reply._transport.is_closing():
            raise HttpError(reply._problem or "it closed the connection")
        return reply


@lru_cache(maxsize=1024)
def _prepared(url: str, key: str) -> tuple[_Origin, bytes]:
    """Where to connect, and a request's head from after its method."""
    try:
        parts = URL(url)
        if not (parts.scheme in ("http", "https") and parts.raw_host and parts.port):
            raise ValueError
        login = f"{parts.user or ''}:{parts.password or ''}".encode("latin-1")
    except ValueError:
        raise HttpError("its URL is not valid") from None
    lines = [f"{parts.raw_path_qs} HTTP/1.1", f"host: {parts.host_port_subcomponent}", "user-agent: pawl"]
    lines += ["accept: */*", "accept-encoding: identity", "content-type: application/json"]
    if key:
        lines.append(f"authorization: Bearer {key}")
    elif parts.user or parts.password:
        lines.append(f"authorization: Basic {b64encode(login).decode()}")
    if not all(map(str.isprintable, lines)):
        raise HttpError("its key or URL holds a character that no header can")
    return _Origin(parts.raw_host, parts.port, parts.scheme == "https"), "\r\n".join([*lines, ""]).encode()


def _redirected(url: str, location: bytes) -> str:
    try:
        return str(URL(url).join(URL(location.decode())))
    except ValueError:
        raise HttpError("it redirects to a URL that is not valid") from None


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
