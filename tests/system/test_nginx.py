"""Streams through nginx, which by default buffers a reply and gives up on one that is silent for 60 s."""

import asyncio
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from mcp.server import MCPServer

from pawl_cli._supervision.supervisor import free_port
from tests.clients.installed import program
from tests.support.gateway import Client
from tests.support.provider import KEY, Provider
from tests.support.scripted import Say
from tests.support.serving import eventually, running
from tests.support.wire import user

pytestmark = [pytest.mark.slow, pytest.mark.long]

SECONDS = 90


@contextmanager
def nginx(folder, url):
    """Only its paths are set, so that it needs no rights."""
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    server = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; }} }}"
    (folder / "nginx.conf").write_text(f"daemon off; pid pid; events {{}} http {{ access_log off; {paths} {server} }}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_w11_streams_that_wait_90_s_arrive_whole_and_as_they_are_made(start, engine, tmp_path):
    server, provider, has_ended = MCPServer("slow", log_level="CRITICAL"), Provider(), threading.Event()

    @server.tool()
    async def wait() -> str:
        await asyncio.sleep(SECONDS)
        has_ended.set()
        return "late"

    async def late_provider(scope, receive, send):
        if scope["type"] == "http":
            await wait()
        await provider.app(scope, receive, send)

    def chat(model):
        options = {"stream": True, "extra_headers": {"authorization": f"Bearer {KEY}"}}
        for chunk in client.openai.chat.completions.create(model=model, messages=user("Hi"), **options):
            yield chunk.choices[0].delta.content or ""

    def responses(model):
        for event in client.openai.responses.create(model=model, input="Hi", stream=True):
            yield event.delta if event.type == "response.output_text.delta" else ""
        assert event.type == "response.completed"

    def before_and_after(texts):
        parts = ["", ""]
        for text in texts:
            parts[has_ended.is_set()] += text
        return [each.strip() for each in parts]

    def improvise(body):
        return Say("It is done.") if body["messages"][-1]["role"] == "tool" else Say("One moment.", [("wait", {})])

    engine.improvises = improvise
    with running(server.streamable_http_app()) as tools, running(late_provider) as upstream:
        settings = {"mcp": {"call_timeout": 2 * SECONDS}, "upstream": {"url": f"{upstream}/v1"}}
        pawl = start({"slow": {"url": f"{tools}/mcp"}}, **settings)
        with nginx(tmp_path, pawl.url) as url, closing(Client(url)) as client, ThreadPoolExecutor(3) as pool:
            got = list(pool.map(before_and_after, [chat("support"), responses("support"), chat("gpt-4o")]))
    assert got == [["One moment.", "It is done."]] * 2 + [["", "Hello there."]]
