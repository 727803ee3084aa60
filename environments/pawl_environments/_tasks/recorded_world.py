"""Answers tool calls from a recording, or by imitating it, so that no live server is called again."""

import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from mcp.types import CallToolResult, TextContent

from _pawl_agent import Caller, ServerTool
from _pawl_core import Json, PawlError, Step
from _pawl_core.chat import ArgumentSchema
from pawl_environments._types import Call, World

# Takes a tool's `function`, a call's arguments and earlier calls of that tool, and makes up a result.
Imitate: TypeAlias = Callable[[Json, Json, Sequence[Call]], Awaitable[str]]


def call_key(name: str, arguments: Any) -> str:
    """Returns a key that is equal for calls that differ only in the order of their keys, or as 5 does from 5.0."""
    numbers = json.loads(json.dumps(arguments), parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)
    return json.dumps([name, numbers], sort_keys=True)


@dataclass(frozen=True, kw_only=True)
class RecordedWorld(World):
    # The tool definitions that the agent sees. None means those of the servers, or else `default_tools`.
    tools: list[Json] | None
    default_tools: Sequence[Json] = ()
    recording: Sequence[Call] = ()
    # The recording's calls, step by step, where episodes roll out along it.
    recorded_steps: Sequence[Sequence[Call]] = ()
    # A call that is not in the recording gets an error. With a list here, even an empty one, a model imitates the tool.
    examples: Sequence[Call] | None = None
    # The tools without which no episode could pass.
    needed: Sequence[str] = ()
    # Fields of the recorded request, such as `response_format`.
    sampling: Json = field(default_factory=dict)
    # An episode with a step for which this holds is left out.
    is_personal: Callable[[Step], bool] | None = None

    @classmethod
    def of(cls, world: World) -> "RecordedWorld":
        """Any other world is one with nothing recorded, whose tools are those of its servers."""
        if isinstance(world, RecordedWorld):
            return world
        return cls(tools=None, **{each.name: getattr(world, each.name) for each in fields(World)})

    def discloses(self, steps: Sequence[Step]) -> bool:
        return self.is_personal is not None and any(map(self.is_personal, steps))

    def offer(self, served: dict[str, ServerTool], imitate: Imitate) -> dict[str, ServerTool]:
        """Returns the agent's tools. A served tool of the same name answers each, or failing that the recording."""
        offered = served
        if self.tools is not None or not served:
            definitions = self.default_tools if self.tools is None else self.tools
            recording, offered = _Recording(self, definitions, imitate), {}
            for definition in definitions:
                name = definition["function"]["name"]
                copy = served.get(name, ServerTool(recording, name, definition))
                offered[name] = ServerTool(copy.connection, copy.name_on_server, definition)
        for name in self.needed:
            if name not in offered:
                known = ", ".join(offered) or "none; give the case `tools`, or its environment `mcp_servers`"
                raise PawlError(f"a case expects a call to {name}, and its tools are: {known}")
        return offered


class _Recording:
    def __init__(self, world: RecordedWorld, definitions: Sequence[Json], imitate: Imitate) -> None:
        self._world, self._imitate = world, imitate
        self._functions = {each["function"]["name"]: each["function"] for each in definitions}
        self._results: defaultdict[str, deque[str]] = defaultdict(deque)
        for call in world.recording:
            self._results[call_key(call.name, call.arguments)].append(call.result)

    async def call(self, tool: str, arguments: Json, caller: Caller) -> CallToolResult:
        world, function = self._world, self._functions[tool]
        if results := self._results[call_key(tool, arguments)]:
            # A repeated call gets each of its results in turn, and then the last again.
            return _result(results.popleft() if len(results) > 1 else results[0])
        if world.examples is None:
            return _result("there is no result for this call", is_error=True)
        if not ArgumentSchema(function.get("parameters") or {}).accepts(arguments):
            return _result("the arguments do not fit the tool's schema", is_error=True)
        examples = [each for each in (*world.examples, *world.recording) if each.name == tool]
        return _result(await self._imitate(function, arguments, examples))


def _result(text: str, *, is_error: bool = False) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=text)], is_error=is_error)
