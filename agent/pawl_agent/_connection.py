"""One MCP server: connects, keeps its tool list, calls its tools and reconnects."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, Tool, ToolListChangedNotification

from pawl_core._config import McpServer
from pawl_core._errors import PawlError, first_line
from pawl_core._records import Json

log = logging.getLogger(__name__)

START_SECONDS = 10
# Longer than start-up waits: a server that `npx` or `uvx` must first download joins late.
_CONNECT_SECONDS = 120
_REFRESH_SECONDS = 30
_MAX_BACKOFF_SECONDS = 30


class Connection:
    def __init__(self, name: str, server: McpServer | MCPServer) -> None:
        self.name = name
        # The last good list. It outlives a lost connection, so that the agent's revision does not flap.
        self.tools: list[Tool] = []
        self.error: str | None = "it has not listed its tools yet"
        self.tried = asyncio.Event()
        self._server = server
        self._client: Client | None = None
        self._connected = asyncio.Event()
        self._wake = asyncio.Event()

    async def run(self) -> None:
        """Owns the connection, because the SDK must open and close it in one task."""
        backoff = 0.5
        while True:
            try:
                async with AsyncExitStack() as stack:
                    await self._connect(stack)
                    backoff = 0.5
                    await self._keep_tools_fresh()
            except Exception as error:  # noqa: BLE001  Whatever a server does, it costs only its own tools.
                self._drop(self._client)
                self.error = self._cause(error)
                self.tried.set()
                log.warning("MCP server %s: %s; trying again in %g s", self.name, self.error, backoff)
                self._wake.clear()
                await self._sleep(backoff)
                backoff = min(backoff * 2, _MAX_BACKOFF_SECONDS)

    async def call(self, tool: str, arguments: Json) -> CallToolResult:
        try:
            return await self._call(tool, arguments)
        except SessionNotFoundError:
            # The server restarted and refused the call unread. Only then is it safe to send it again.
            return await self._call(tool, arguments)

    async def _call(self, tool: str, arguments: Json) -> CallToolResult:
        if self._client is None:
            self._wake.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(START_SECONDS):
                    await self._connected.wait()
        if (client := self._client) is None:
            raise PawlError(f"the server {self.name} is not connected")
        try:
            return await client.call_tool(tool, arguments)
        except (ConnectionClosedError, SessionNotFoundError):
            self._drop(client)
            raise

    def _drop(self, client: Client | None) -> None:
        if self._client is client:
            self._client = None
            self._connected.clear()
            self._wake.set()

    async def _connect(self, stack: AsyncExitStack) -> None:
        server = self._server
        transport: Any
        if isinstance(server, MCPServer):
            transport = server
        elif server.url:
            http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(START_SECONDS, read=None))
            await stack.enter_async_context(http)
            transport = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        else:
            transport = StdioServerParameters(
                command=server.command or "", args=server.args, env=server.env, cwd=server.cwd
            )
        async with asyncio.timeout(_CONNECT_SECONDS):
            client = await stack.enter_async_context(Client(transport, message_handler=self._on_message, cache=None))
            self.tools = await _list_tools(client)
        if self.error and self.tried.is_set():
            log.info("MCP server %s: connected; tools: %d", self.name, len(self.tools))
        self._client, self.error = client, None
        self._wake.clear()
        self._connected.set()
        self.tried.set()

    async def _keep_tools_fresh(self) -> None:
        while True:
            await self._sleep(_REFRESH_SECONDS)
            if self._client is None:
                return
            # A busy server may be slow to list. That is no reason to cut off its calls.
            with suppress(TimeoutError):
                async with asyncio.timeout(START_SECONDS):
                    self.tools = await _list_tools(self._client)

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()
        self._wake.clear()

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {_CONNECT_SECONDS} s"
        if isinstance(error, OSError) and isinstance(self._server, McpServer) and self._server.command:
            return f"cannot start {self._server.command!r} in {self._server.cwd}: {error.strerror}"
        return first_line(error)

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, ToolListChangedNotification):
            self._wake.set()


async def _list_tools(client: Client) -> list[Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools
