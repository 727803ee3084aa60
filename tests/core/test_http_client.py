"""The engines' HTTP client, against servers that send exactly the bytes that a test gives them."""

import asyncio
import re
import socket
import ssl
import struct
import subprocess
from contextlib import asynccontextmanager
from random import Random

import pytest
import uvloop

from _pawl_core.http import HttpClient, HttpError

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
CLOSE, RESET = object(), object()


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio-whole", "uvloop-streamed"])
def run(request):
    return lambda work: request.param(asyncio.wait_for(work, 20))


class Server:
    """Each reply is a list of pieces, which arrive apart."""

    def __init__(self, replies):
        self.replies, self.requests, self.connections, self.sent = list(replies), [], 0, 0
        self.asked, self.hung_up = asyncio.Event(), asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"content-length: (\d+)", head)
                self.requests.append(head + await reader.readexactly(int(length[1]) if length else 0))
                self.asked.set()
                for piece in self.replies.pop(0):
                    if piece is RESET:
                        linger = struct.pack("ii", 1, 0)
                        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    if piece in (CLOSE, RESET):
                        return
                    writer.write(piece)
                    await writer.drain()
                    self.sent += len(piece)
                    await asyncio.sleep(0.001)
        except (asyncio.IncompleteReadError, ConnectionError):
            self.hung_up.set()
        finally:
            writer.close()


@asynccontextmanager
async def serving(*replies, key="", tls=None):
    server, http = Server(replies), HttpClient(key)
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=tls)
    server.url = f"http{'s' * bool(tls)}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield server, http
    finally:
        http.close()
        listener.close()
        await asyncio.sleep(0.01)


async def fetch(http, url, body=None):
    """Reads the body whole under asyncio's loop and as a stream under uvloop's, so that each test covers both ways."""
    if not isinstance(asyncio.get_running_loop(), uvloop.Loop):
        return (await http.fetch(url, body)).content
    async with http.stream(url, body) as response:
        return await read(response)


async def read(response):
    return b"".join([part async for part in response.content])


def redirect(status, url):
    return [f"HTTP/1.1 {status} Moved\r\nLocation: {url}\r\nContent-Length: 2\r\n\r\nno".encode()]


@pytest.mark.parametrize(
    ("reply", "closes"),
    [
        (HELLO, False),
        (CHUNKED + b"2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\nTrailer: 1\r\n\r\n", False),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + HELLO, False),
        (OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello", True),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True),
    ],
)
def test_a_body_is_the_same_however_it_is_framed_and_cut(run, reply, closes):
    rng = Random(0)
    cuts = [[0, *sorted(rng.sample(range(1, len(reply)), count)), None] for count in range(8)]
    replies = [[reply[at[n] : at[n + 1]] for n in range(len(at) - 1)] + [CLOSE] * closes for at in cuts]

    async def check():
        async with serving(*replies) as (server, http):
            assert [await fetch(http, server.url, b"{}") for _ in replies] == [b"hello"] * 8
            # A connection rejoins the pool in another thread, so a request may come too soon to reuse it.
            assert server.connections == 8 if closes else server.connections < 5

    run(check())


@pytest.mark.parametrize(
    ("replies", "problem"),
    [
        ([[CLOSE]] * 2, "^connection closed before message completed$"),
        ([[RESET]] * 2, "^connection reset"),
        ([[CHUNKED + b"1\r\na\r\n", *[b""] * 100, RESET]], "^connection reset"),
        ([[OK, CLOSE]] * 2, "^connection closed"),
        ([[b"SSH-2.0-OpenSSH\r\n"]] * 2, "^invalid HTTP"),
        ([[OK + b"Long: " + b"a" * 2**20]] * 2, "^message head is too large"),
        ([[HELLO[:-1], CLOSE]], "^end of file"),
        ([[CHUNKED + b"5\r\nhello\r\n", CLOSE]], "^unexpected EOF"),
        ([[CHUNKED, b"zz\r\n"]], "^invalid chunk size"),
    ],
)
def test_half_a_reply_is_an_error_and_the_next_request_is_served(run, replies, problem):
    async def check():
        async with serving(*replies, [HELLO]) as (server, http):
            with pytest.raises(HttpError, match=problem):
                await fetch(http, server.url + "/?key=hush")
            assert await fetch(http, server.url) == b"hello"

    run(check())


@pytest.mark.parametrize("first", [[HELLO + HELLO], [HELLO, HELLO], [HELLO, CLOSE]])
def test_no_request_gets_what_came_on_an_idle_connection(run, first):
    async def check():
        async with serving(first, [OK + b"Content-Length: 3\r\n\r\nown"]) as (server, http):
            assert await fetch(http, server.url) == b"hello"
            await asyncio.sleep(0.2)  # Lets the stray bytes arrive while the connection is idle.
            assert await fetch(http, server.url) == b"own"

    run(check())


def test_a_connection_is_not_reused_when_its_server_is_about_to_close_it(run, monkeypatch):
    monkeypatch.setattr("_pawl_core.http.client._IDLE_SECONDS", 0.05)

    async def check():
        async with serving([HELLO], [HELLO]) as (server, http):
            await fetch(http, server.url)
            await server.hung_up.wait()
            assert (await fetch(http, server.url), server.connections) == (b"hello", 2)

    run(check())


def test_closing_the_client_closes_its_idle_connections(run):
    async def check():
        async with serving([HELLO]) as (server, http):
            assert await fetch(http, server.url) == b"hello"
            http.close()
            await asyncio.wait_for(server.hung_up.wait(), 3)

    run(check())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_plain_http_ignores_the_environments_proxy_and_needs_no_certificates(run, monkeypatch, tmp_path, host):
    async def check():
        async with serving([HELLO]) as (proxy, _), serving([HELLO]) as (server, http):
            given = {"http_proxy": proxy.url, "all_proxy": proxy.url, "no_proxy": ""}
            for name, value in (
                given | {"ssl_cert_file": str(tmp_path / "none"), "ssl_cert_dir": str(tmp_path)}
            ).items():
                monkeypatch.setenv(name, value)
                monkeypatch.setenv(name.upper(), value)
            assert await fetch(http, server.url.replace("127.0.0.1", host)) == b"hello"
            assert (server.connections, proxy.connections) == (1, 0)

    run(check())


@pytest.mark.parametrize("begun", [[], [CHUNKED + b"1\r\na\r\n"]])
def test_giving_up_hangs_up(run, begun):
    async def check():
        async with serving(begun) as (server, http):
            fetching = asyncio.create_task(fetch(http, server.url))
            await server.asked.wait()
            assert not server.hung_up.is_set()
            fetching.cancel()
            await server.hung_up.wait()

    run(check())


def test_a_slow_reader_holds_the_server_back(run):
    size = 64 << 20

    async def check():
        reply = [OK + b"Content-Length: %d\r\n\r\n" % size, *[bytes(size // 16)] * 16]
        async with serving(reply) as (server, http), http.stream(server.url, None) as response:
            await asyncio.sleep(0.3)
            assert server.sent < size / 2
            assert len(await read(response)) == size

    run(check())


def test_a_request_is_sent_again_if_an_idle_connection_closes_under_it_but_not_once_it_is_answered(run):
    async def check():
        async with serving([HELLO], [CLOSE], [HELLO], [CHUNKED, CLOSE]) as (server, http):
            assert [await fetch(http, server.url, b"{}") for _ in range(2)] == [b"hello"] * 2
            with pytest.raises(HttpError, match="unexpected EOF"):
                await fetch(http, server.url, b"{}")
            assert len(server.requests) == 4

    run(check())


def test_a_redirect_that_would_lose_the_body_is_named(run):
    async def check():
        async with serving(redirect(301, "/b")) as (server, http):
            with pytest.raises(HttpError, match="301 redirect"):
                await fetch(http, server.url, b"{}")

    run(check())


def test_a_redirect_is_followed_and_the_key_stays_with_its_origin(run):
    async def check():
        async with (
            serving([HELLO]) as (other, _),
            serving(redirect(307, "/b?c=d"), redirect(308, other.url + "/e"), key="secret") as (server, http),
        ):
            assert await fetch(http, server.url + "/a", b"{}") == b"hello"
            return server.requests + other.requests

    first, second, third = run(check())
    assert second == first.replace(b"POST /a ", b"POST /b?c=d ")
    assert b"\r\nauthorization: Bearer secret\r\n" in first
    assert first.endswith(b"\r\n\r\n{}")
    assert third.startswith(b"POST /e HTTP/1.1\r\n")
    assert b"secret" not in third


def test_a_user_and_password_in_the_url_become_a_header(run):
    async def check():
        async with serving([HELLO]) as (server, http):
            await fetch(http, server.url.replace("//", "//Aladdin:open%20sesame@") + "/a b")
            return server.requests[0]

    request = run(check())
    assert request.startswith(b"GET /a%20b HTTP/1.1\r\n")
    assert b"\r\nhost: 127.0.0.1:" in request
    # The example of RFC 7617.
    assert b"\r\nauthorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==\r\n" in request


@pytest.mark.parametrize(
    ("key", "replies", "problem"),
    [
        ("a\r\nx-admin: 1", [], "no header can"),
        ("", [redirect(308, "/")] * 10, "circle"),
        ("", [redirect(302, "file:///a")], "not valid"),
    ],
)
def test_what_cannot_be_sent_is_named(run, key, replies, problem):
    async def check():
        async with serving(*replies, key=key) as (server, http):
            with pytest.raises(HttpError, match=problem):
                await fetch(http, server.url)
            assert len(server.requests) == len(replies)

    run(check())


def test_a_key_takes_the_place_of_a_password_in_the_url(run):
    async def check():
        async with serving([HELLO], key="secret") as (server, http):
            await fetch(http, server.url.replace("//", "//a:b@"))
            return server.requests[0]

    assert re.findall(rb"authorization: (.*)\r", run(check())) == [b"Bearer secret"]


def test_https_needs_a_certificate_that_is_trusted_and_names_the_host(run, tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    options += " -addext basicConstraints=CA:FALSE"
    subprocess.run(["openssl", "req", *options.split(), "-keyout", pem, "-out", pem], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(pem)

    async def check():
        async with serving(*[[HELLO]] * 8, tls=tls) as (server, http):
            with pytest.raises(HttpError, match="invalid peer certificate"):
                await fetch(http, server.url)
            monkeypatch.setenv("SSL_CERT_FILE", str(pem))
            http.close()
            with pytest.raises(HttpError, match="not valid for name"):
                await fetch(http, server.url.replace("127.0.0.1", "localhost"))
            assert [await fetch(http, server.url) for _ in range(8)] == [b"hello"] * 8
            assert server.connections < 5

    run(check())
