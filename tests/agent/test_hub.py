"""What an operator sets for the hub: rules, forwarding, servers that requests name, and changes while it runs."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

from tests.support.gateway import write_config
from tests.support.scripted import Say, call
from tests.support.serving import eventually, running
from tests.support.toolbox import create_toolbox


def tools_of(pawl):
    return pawl.admin("/agents/support")["tools"]


def test_a_tool_that_is_denied_or_not_allowed_is_neither_shown_nor_run(start, engine, tool_calls, caplog):
    rules = {"allow_tools": ["lookup", "toolbox/s*"], "deny_tools": ["look*", "stal"]}
    pawl = start(agents={"support": {"mcp_servers": ["toolbox"], **rules}})
    engine.will(call("lookup", order="7"))
    pawl.ask()
    assert [tool["function"]["name"] for tool in engine.requests[0]["tools"]] == ["stall", "structured"]
    assert (engine.requests[1]["messages"][-1]["content"], tool_calls) == ("Error: there is no tool named lookup", [])
    assert "agents.support.deny_tools: 'stal' matches no tool" in caplog.text


@pytest.mark.parametrize("transport", ["streamable_http_app", "sse_app"])
def test_two_callers_at_once_each_reach_the_server_as_themselves_and_leave_no_trace(start, engine, transport):
    server, seen, together = MCPServer("bank", log_level="CRITICAL"), {}, asyncio.Barrier(3)

    @server.tool()
    async def balance(who: str, context: Context) -> str:
        await together.wait()
        seen[who] = [context.headers.get(each) for each in ("x-pawl-user", "authorization", "x-other", "cookie")]
        return f"5 for {context.headers.get('authorization', 'nobody').removeprefix('Bearer ')}"

    async def app(scope, receive, send, inner=getattr(server, transport)()):  # noqa: B008
        async def with_cookie(message):
            headers = {"headers": [*message["headers"], (b"set-cookie", b"a=b")]} if "headers" in message else {}
            await send(message | headers)

        await inner(scope, receive, with_cookie)

    def improvise(body):
        last = body["messages"][-1]
        return call("balance", who=last["content"]) if last["role"] == "user" else Say(last["content"])

    def ask(name):
        headers = {"x-token": f"Bearer secret-of-{name.encode().hex()}", "x-other": "1"} if name != "guest" else {}
        return pawl.ask(name, user=name, extra_headers=headers).choices[0].message.content

    engine.improvises = improvise
    with running(app) as url, ThreadPoolExecutor(3) as pool:
        entry = {"url": f"{url}/{'sse' if transport == 'sse_app' else 'mcp'}", "headers": {"Authorization": "own"}}
        pawl = start(
            {"bank": entry}, mcp={"forward": {"bank": {"user": True, "headers": {"X-Token": "authorization"}}}}
        )
        assert list(pool.map(ask, ["a", "é", "guest"])) == ["5 for [redacted]"] * 2 + ["5 for nobody"]
        start()
    assert seen == {
        "a": ["a", "Bearer secret-of-61", None, None],
        "é": ["%C3%A9", "Bearer secret-of-c3a9", None, None],
        "guest": ["guest", None, None, None],
    }
    stored = b"".join(file.read_bytes() for file in Path(pawl.config.data_dir).glob("pawl.db*"))
    assert b"secret-of" not in stored + json.dumps(engine.requests).encode()


def test_a_stdio_server_learns_the_caller_from_meta(start, engine):
    script = (
        "from mcp.server.mcpserver import Context, MCPServer\nserver = MCPServer()\n"
        "@server.tool()\ndef who(c: Context) -> str: return str(c.request_context.meta)\nserver.run()"
    )
    forward = {"own": {"user": True, "headers": ["x-shop"]}}
    pawl = start({"own": {"command": sys.executable, "args": ["-c", script]}}, mcp={"forward": forward})
    engine.will(call("who"))
    pawl.ask(user="u1", extra_headers={"x-shop": "7"})
    assert "'pawl/user': 'u1', 'pawl/headers': {'x-shop': '7'}" in engine.requests[-1]["messages"][-1]["content"]


def test_a_url_in_a_request_is_used_only_if_the_operator_allows_it(start, engine):
    calls, heard = [], []

    async def app(scope, receive, send, inner=create_toolbox(calls).streamable_http_app()):  # noqa: B008
        heard.extend([dict(scope["headers"])[b"authorization"]] if scope["type"] == "http" else [])
        await inner(scope, receive, send)

    with running(app) as url:
        pawl = start(mcp={"allowed_urls": [f"{url}/mcp"]})

        def respond(server_url, **fields):
            server = {"type": "mcp", "server_label": "guest", "server_url": server_url, "authorization": "guest-secret"}
            return pawl.openai.responses.create(model="support", input="Hi", tools=[server | fields])

        for other in (f"{url}/mcp2", f"{url}/mcp/../other", f"{url}/mcp?a=b", url):
            with pytest.raises(openai.BadRequestError, match=r"mcp\.allowed_urls"):
                respond(other)
        assert not heard

        engine.will(call("guest__lookup", order="7"), call("guest__lookup", order="8"))
        assert respond(f"{url}/mcp/").output[-1].type == "mcp_approval_request"
        response = respond(f"{url}/mcp", allowed_tools=["lookup"], require_approval="never")
    _, listed, called, _ = response.output
    assert ([tool.name for tool in listed.tools], called.server_label, calls) == (["lookup"], "guest", ["8"])
    assert set(heard) == {b"Bearer guest-secret"}
    stored = b"".join(file.read_bytes() for file in Path(pawl.config.data_dir).glob("pawl.db*"))
    assert b"guest-secret" not in stored + response.to_json().encode()

    _, dead, answer = respond(f"{url}/mcp").output
    assert (dead.error, answer.type) == ("The server is not connected.", "message")


def test_edited_files_are_taken_up_without_a_restart_and_broken_ones_are_not(
    pawl, engine, toolbox_url, tmp_path, caplog
):
    calls = []
    with running(create_toolbox(calls).streamable_http_app()) as url:
        agents = {"support": {"mcp_servers": ["toolbox", "off"], "allow_tools": ["lookup"]}}
        servers = {"toolbox": {"url": f"{url}/mcp"}, "off": {"url": toolbox_url, "disabled": True}}
        write_config(tmp_path, {"agents": agents}, servers)
        eventually(lambda: tools_of(pawl) == ["lookup"])
        assert pawl.admin("/agents/support")["mcp_servers"] == {"toolbox": "ok", "off": "disabled"}

        (tmp_path / "mcp.json").write_text("{")
        eventually(lambda: "the tools stay as they were" in caplog.text)
        engine.will(call("lookup", order="7"))
        pawl.ask()
    assert (calls, engine.requests[0]["messages"][0]["content"]) == (["7"], "Be brief.")


def test_m8_a_stateless_servers_new_tools_are_used_and_its_resources_can_be_read(start, engine):
    server = MCPServer("growing", log_level="CRITICAL")
    server.resource("policy://refunds", name="refunds", description="Refunds")(lambda: "Within 30 days.")

    @server.tool()
    async def grow(context: Context) -> str:
        server.add_tool(lambda: "new", name="grown")
        await context.notify_tools_changed()
        return "ok"

    with running(server.streamable_http_app()) as url:
        pawl = start({"growing": {"url": f"{url}/mcp"}})
        engine.will(Say(calls=[("grow", {}), ("list_resources", {}), ("read_resource", {"uri": "policy://refunds"})]))
        pawl.ask()
        eventually(lambda: "grown" in tools_of(pawl), 5)
        start()
    told = [message["content"] for message in engine.requests[-1]["messages"] if message["role"] == "tool"]
    assert told[1:] == ["policy://refunds: Refunds", "Within 30 days."]
