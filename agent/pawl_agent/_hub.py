"""The agents' MCP tools, as the functions that a model sees and the text that it gets back."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import orjson
from mcp.server import MCPServer
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, ContentBlock, EmbeddedResource, ResourceLink, TextContent, TextResourceContents

from pawl_agent._connection import START_SECONDS, Connection
from pawl_core._config import McpServer
from pawl_core._errors import PawlError, first_line
from pawl_core._records import Json, ToolResult

MAX_RESULT_CHARACTERS = 32_000


class Callee(Protocol):
    async def call(self, tool: str, arguments: Json) -> CallToolResult: ...


@dataclass(frozen=True)
class ServerTool:
    connection: Callee
    name_on_server: str
    definition: Json


class Hub:
    def __init__(self, servers: Mapping[str, McpServer | MCPServer], call_timeout: float) -> None:
        self.connections = {name: Connection(name, server) for name, server in servers.items()}
        self._call_timeout = call_timeout
        # Set once each server has listed its tools, failed or missed the deadline.
        self.ready = asyncio.Event()
        # The last call that went wrong through no fault of its arguments: a server was gone, or too slow.
        self.fault: str | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(connection.run()) for connection in self.connections.values()]
        tasks.append(asyncio.create_task(self._await_servers()))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _await_servers(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                for connection in self.connections.values():
                    await connection.tried.wait()
        self.ready.set()

    async def require_all(self) -> None:
        """For an episode, which means nothing with some of its tools missing."""
        for connection in self.connections.values():
            await connection.tried.wait()
            if connection.error:
                raise PawlError(f"MCP server {connection.name}: {connection.error}")

    def tools(self, servers: Sequence[str]) -> dict[str, ServerTool]:
        """A name that two of the servers use becomes `server__name`."""
        offered = [(self.connections[s], tool) for s in dict.fromkeys(servers) for tool in self.connections[s].tools]
        uses = Counter(tool.name for _, tool in offered)
        tools = {}
        for connection, tool in offered:
            name = tool.name if uses[tool.name] == 1 else f"{connection.name}__{tool.name}"
            function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
            tools[name] = ServerTool(connection, tool.name, {"type": "function", "function": function})
        return tools

    async def call(self, tool: ServerTool | None, call: Json) -> ToolResult:
        """Never raises: a failure is a result, which the model can act on."""
        started = time.monotonic()
        try:
            if tool is None:
                raise ValueError(f"there is no tool named {call['function']['name']}")
            async with asyncio.timeout(self._call_timeout):
                result = await tool.connection.call(tool.name_on_server, _arguments(call))
        except TimeoutError:
            self.fault = f"no result in {self._call_timeout:g} s"
            return failure(call, f"{self.fault}; the tool may still have run", started, outage=True)
        except (ConnectionClosedError, SessionNotFoundError, PawlError) as error:
            self.fault = first_line(error)
            return failure(call, self.fault, started, outage=True)
        except Exception as error:  # noqa: BLE001  The SDK raises several kinds for a server that misbehaves.
            return failure(call, first_line(error), started)
        if result.is_error:
            return failure(call, _as_text(result), started)
        return ToolResult(call["id"], call["function"]["name"], _as_text(result), False, time.monotonic() - started)


def failure(call: Json, cause: str, started: float | None = None, *, outage: bool = False) -> ToolResult:
    seconds = 0.0 if started is None else time.monotonic() - started
    return ToolResult(call["id"], call["function"]["name"], f"Error: {cause}", True, seconds, outage)


def _arguments(call: Json) -> Json:
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := orjson.loads(call["function"]["arguments"] or "{}"), dict):
            return arguments
    raise ValueError("the arguments are not a JSON object")


def _as_text(result: CallToolResult) -> str:
    parts = [_block_as_text(block) for block in result.content]
    # Servers are told to repeat structured data as text, so it is added only where there is no text.
    if result.structured_content is not None and not any(isinstance(b, TextContent) for b in result.content):
        parts.append(orjson.dumps(result.structured_content).decode())
    text = "\n".join(parts) or "(the tool returned nothing)"
    if len(text) > MAX_RESULT_CHARACTERS:
        return f"{text[:MAX_RESULT_CHARACTERS]}\n[{len(text) - MAX_RESULT_CHARACTERS} more characters were cut]"
    return text


def _block_as_text(block: ContentBlock) -> str:
    match block:
        case TextContent(text=text) | EmbeddedResource(resource=TextResourceContents(text=text)):
            return text
        case EmbeddedResource():
            return f"[binary resource {block.resource.uri}]"
        case ResourceLink():
            return f"[link to {block.uri}]"
        case _:
            return f"[{block.type}, {block.mime_type}]"
