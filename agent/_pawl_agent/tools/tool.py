"""A server's tool as an agent has it, and whom it is called for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from mcp.types import CallToolResult

from _pawl_core import Json


@dataclass(frozen=True)
class Caller:
    user: str | None = None
    # Those of the request's headers that some server is to get.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # A hash that tells conversations apart, for tools that keep something for each.
    conversation: str | None = None


CONVERSATION = "pawl/conversation"
NOBODY = Caller()


class Callee(Protocol):
    async def call(self, tool: str, arguments: Json, caller: Caller) -> CallToolResult: ...


@dataclass(frozen=True)
class ServerTool:
    connection: Callee
    name_on_server: str
    definition: Json
    server: str = ""
    needs_approval: bool = False
    # The server's own word, so it is only ever used where a client asks for that.
    read_only: bool = False
    secrets: tuple[str, ...] = field(default=(), repr=False)
    needs_conversation: bool = False

    def matches(self, patterns: Iterable[str]) -> bool:
        """Not by the name that the model sees alone, since another server's tools can change that."""
        names = (self.name_on_server, f"{self.server}/{self.name_on_server}", f"{self.server}__{self.name_on_server}")
        return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
