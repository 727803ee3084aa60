"""Offers a gateway's `/mcp` on standard input and output, for hosts that start their servers themselves."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp.types import INTERNAL_ERROR, CallToolRequestParams, CallToolResult, ListToolsResult


async def serve_stdio(url: str) -> None:
    async def list_tools(_: Any, __: Any) -> ListToolsResult:
        async with _connected(url) as gateway:
            return ListToolsResult(tools=(await gateway.list_tools()).tools)

    async def call_tool(_: Any, call: CallToolRequestParams) -> CallToolResult:
        async with _connected(url) as gateway:
            return await gateway.call_tool(call.name, call.arguments)

    server: Server[Any] = Server("pawl", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


@asynccontextmanager
async def _connected(url: str) -> AsyncIterator[Client]:
    """Connects for one request, so that the gateway may start later than the host, or restart."""
    key = os.environ.get("PAWL_API_KEY") or os.environ.get("PAWL_ADMIN_KEY") or "none"
    timeout = httpx2.Timeout(10, read=None)
    async with httpx2.AsyncClient(headers={"authorization": f"Bearer {key.strip()}"}, timeout=timeout) as http:
        try:
            if (await http.get(f"{url}/v1/models")).status_code == httpx2.codes.UNAUTHORIZED:
                raise MCPError(INTERNAL_ERROR, f"the gateway at {url} needs its key; set PAWL_API_KEY")
        except httpx2.TransportError as error:
            raise MCPError(INTERNAL_ERROR, f"no gateway answers at {url}; start one with `pawl up`") from error
        async with Client(streamable_http_client(f"{url}/mcp", http_client=http), cache=None) as client:
            yield client
