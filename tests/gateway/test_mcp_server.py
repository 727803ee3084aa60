"""Pawl as an MCP server."""

import asyncio
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.support.scripted import call


@pytest.mark.parametrize("transport", ["http", "legacy", "stdio"])
def test_a_host_asks_goes_on_and_rates(pawl, engine, tool_calls, transport):
    bridge = StdioServerParameters(command=sys.executable, args=["-m", "pawl_cli", "mcp", "--url", pawl.url])
    engine.will(call("lookup", order="7"), "Shipped.", "Welcome.")

    async def host():
        mode = "auto" if transport == "http" else "legacy"
        async with Client(bridge if transport == "stdio" else f"{pawl.url}/mcp", mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["ask", "rate"]
            first = (await client.call_tool("ask", {"message": "Where is 7?", "user": "u1"})).structured_content
            second = await client.call_tool("ask", {"message": "Thanks", "previous_id": first["id"]})
            assert not (await client.call_tool("rate", {"id": first["id"], "rating": "up"})).is_error
            mistakes = [("ask", {"message": "Hi", "agent": "nobody"}), ("rate", {"id": first["id"]})]
            return first, second.structured_content, [await client.call_tool(*each) for each in mistakes]

    first, second, (no_agent, no_opinion) = asyncio.run(host())
    assert (first["answer"], first["version"], second["answer"], tool_calls) == ("Shipped.", "base", "Welcome.", ["7"])
    assert (pawl.record(second["id"])["parent"], pawl.record(first["id"])["feedback"][0]["rating"]) == (
        first["id"],
        "up",
    )
    assert (no_agent.is_error, "Agents: support, plain" in no_agent.content[0].text) == (True, True)
    assert (no_opinion.is_error, "needs a rating" in no_opinion.content[0].text) == (True, True)


def test_it_needs_the_key(start, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "client")
    pawl, listing = start(), {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"accept": "application/json, text/event-stream", "host": "pawl.example"}
    assert pawl.http.post("/mcp", json=listing, headers=headers).status_code == 401
    assert '"ask"' in pawl.http.post("/mcp", json=listing, headers=headers | {"authorization": "Bearer client"}).text
