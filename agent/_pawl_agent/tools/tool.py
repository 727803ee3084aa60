"""A tool that the gateway runs itself, and the caller on whose behalf it is called."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from mcp.types import CallToolResult

from _pawl_core import Json


@dataclass(frozen=True)
class Caller:
    user: str | None = None
    # The request's headers that `mcp.forward` passes on to MCP servers.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # A hash that tells conversations apart, for tools that keep something for each.
    conversation: str | None = None


CONVERSATION_META = "pawl/conversation"
NO_CALLER = Caller()


class ToolConnection(Protocol):
    async def call(self, tool: str, arguments: Json, caller: Caller) -> CallToolResult: ...


@dataclass(frozen=True)
class ServerTool:
    connection: ToolConnection
    name_on_server: str
    definition: Json
    server: str = ""
    needs_approval: bool = False
    # This is only the server's claim, so it is used only where a client filters by it.
    read_only: bool = False
    secrets: tuple[str, ...] = field(default=(), repr=False)
    needs_conversation: bool = False

    def matches(self, patterns: Iterable[str]) -> bool:
        """Matches the tool's own and server-qualified names, since other servers can change the one the model sees."""
        names = (self.name_on_server, f"{self.server}/{self.name_on_server}", f"{self.server}__{self.name_on_server}")
        return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
