"""Holds the connections to a set of MCP servers, lists their tools as functions, and runs calls to them."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import orjson
from mcp.server import MCPServer
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from _pawl_agent.tools.connection import START_SECONDS, McpConnection
from _pawl_agent.tools.images import images_in
from _pawl_agent.tools.questions import QuestionError
from _pawl_agent.tools.tool import MAX_RESULT_CHARACTERS, Caller, ServerTool, as_text, sanitise
from _pawl_core import Json, PawlError, ToolResult, first_line, loads_exact
from _pawl_core.chat import converted_call
from _pawl_core.config import McpServer

_MAX_QUESTION_CHARACTERS = 64_000


class McpHub:
    def __init__(
        self, servers: Mapping[str, McpServer | MCPServer], call_timeout: float, *, may_ask: bool = False
    ) -> None:
        self._connect = partial(McpConnection, may_ask=may_ask)
        self.connections = {name: self._connect(name, server) for name, server in servers.items()}
        self.call_timeout = call_timeout
        # Set once each server has listed its tools, failed or missed the deadline.
        self.ready = asyncio.Event()
        # The last outage that a call met: its server was gone, or too slow.
        self.fault: str | None = None
        self._draining: dict[McpConnection, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for connection in self.connections.values():
            connection.start()
        starting = asyncio.create_task(_all_tried(self.connections.values()))
        starting.add_done_callback(lambda _: self.ready.set())
        try:
            yield
        finally:
            for task in (starting, *self._draining.values()):
                task.cancel()
            closing = [connection.stop() for connection in (*self.connections.values(), *self._draining)]
            await asyncio.gather(starting, *closing, return_exceptions=True)

    async def update(self, servers: Mapping[str, McpServer]) -> None:
        """A new or changed server takes over once it has been tried. Turns under way keep the connection they had."""
        kept = {name: each for name, each in self.connections.items() if each.server == servers.get(name)}
        new = {name: self._connect(name, server) for name, server in servers.items() if name not in kept}
        for connection in new.values():
            connection.start()
        try:
            await _all_tried(new.values())
        finally:
            for name, old in self.connections.items():
                if name not in kept:
                    self._draining[old] = asyncio.create_task(self._drain(old))
                if name in new and new[name].error:
                    new[name].tools, new[name].instructions = old.tools, old.instructions
            self.connections = kept | new

    async def _drain(self, connection: McpConnection) -> None:
        await asyncio.sleep(self.call_timeout)
        await connection.finish_calls()
        await connection.stop()
        del self._draining[connection]

    async def require_all(self) -> None:
        """Raises unless every server is connected. An episode with some of its tools missing is worthless."""
        for connection in self.connections.values():
            await connection.tried.wait()
            if connection.error:
                raise PawlError(f"MCP server {connection.name}: {connection.error}")

    def down(self) -> list[str]:
        return [name for name, connection in self.connections.items() if connection.error]

    def listed(self, servers: Sequence[str]) -> list[ServerTool]:
        tools = []
        for connection in (self.connections[name] for name in dict.fromkeys(servers) if name in self.connections):
            guards = isinstance(connection.server, McpServer) and connection.server.destructive_needs_approval
            for name, offer in connection.tools.items():
                function = {"name": name, "description": offer.description, "parameters": offer.parameters}
                definition = {"type": "function", "function": function}
                facts = offer.read_only, connection.secrets, offer.needs_conversation, connection.instructions
                needs_approval = guards and offer.destructive
                tools.append(ServerTool(connection, name, definition, connection.name, needs_approval, *facts))
        return tools

    def tools(self, servers: Sequence[str]) -> dict[str, ServerTool]:
        return tools_by_name(self.listed(servers))

    async def call(self, tool: ServerTool | None, call: Json, caller: Caller, *, images: bool = False) -> ToolResult:
        """Runs a tool call. A failure is not raised but returned as a result, which the model can act on.

        Raises `QuestionError` if the tool needs an answer from the user first. Images are kept only with `images`.
        """
        started = time.monotonic()
        if tool is None:
            return failed_result(call, f"there is no tool named {call['function']['name']}")

        def redacted(text: str, limit: int = MAX_RESULT_CHARACTERS) -> str:
            return sanitise(text, (*tool.secrets(), *caller.headers.values()), limit)

        try:
            async with asyncio.timeout(self.call_timeout):
                arguments = _arguments(converted_call(call, tool.definition["function"].get("parameters")))
                result = await tool.connection.call(tool.name_on_server, arguments, caller)
            text = redacted(as_text(result))
        except QuestionError as asked:
            with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):  # Text that was cut is no longer JSON.
                text = redacted(orjson.dumps(asked.question).decode(), _MAX_QUESTION_CHARACTERS)
                raise QuestionError(orjson.loads(text)) from None
            return failed_result(call, "the tool asked the user a question that is too long to pass on", started)
        except TimeoutError:
            self.fault = f"no result in {self.call_timeout:g} s"
            return failed_result(call, f"{self.fault}; the tool may still have run", started, outage=True)
        except (ConnectionClosedError, SessionNotFoundError, PawlError) as error:
            self.fault = redacted(first_line(error))
            return failed_result(call, self.fault, started, outage=True)
        except Exception as error:  # noqa: BLE001  The SDK raises several kinds for a server that misbehaves.
            return failed_result(call, redacted(first_line(error)), started)
        seconds, (urls, notes) = time.monotonic() - started, await images_in(result) if images else ([], "")
        text = f"Error: {text}" if result.is_error else text
        return ToolResult(call["id"], call["function"]["name"], text + notes, result.is_error, seconds, images=urls)


def tools_by_name(tools: Sequence[ServerTool]) -> dict[str, ServerTool]:
    """Indexes tools by the name that the model sees. A name that two servers use becomes `server__name`."""
    uses, named = Counter(tool.name_on_server for tool in tools), {}
    # Prefixed names are added last, so that no server can claim such a name for a tool of its own.
    for tool in sorted(tools, key=lambda tool: uses[tool.name_on_server] > 1):
        name = tool.name_on_server if uses[tool.name_on_server] == 1 else f"{tool.server}__{tool.name_on_server}"
        if (function := tool.definition["function"])["name"] != name:
            tool = replace(tool, definition=tool.definition | {"function": function | {"name": name}})
        named[name] = tool
    return named


def failed_result(call: Json, cause: str, started: float | None = None, *, outage: bool = False) -> ToolResult:
    seconds = 0.0 if started is None else time.monotonic() - started
    return ToolResult(call["id"], call["function"]["name"], f"Error: {cause}", True, seconds, outage)


async def _all_tried(connections: Iterable[McpConnection]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(START_SECONDS):
            for connection in connections:
                await connection.tried.wait()


def _arguments(call: Json) -> Json:
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := loads_exact(call["function"]["arguments"]), dict):
            return arguments
    raise ValueError("the arguments are not a JSON object")
