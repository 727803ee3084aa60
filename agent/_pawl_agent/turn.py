"""What is asked of an agent, and what happens while it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from msgspec import Struct, field

from _pawl_agent.agent import Agent
from _pawl_agent.context import Summaries
from _pawl_agent.engines.chunks import Delta
from _pawl_agent.engines.hosted import HostedModel
from _pawl_agent.tools.search import SEARCH, in_use, search_tool
from _pawl_agent.tools.tool import NOBODY, Caller, ServerTool
from _pawl_core import BASE, TEACHER, Json, Lesson, Step, ToolResult, Version, conversation_steps, tokens_of
from _pawl_core.chat import named_tool


@dataclass(frozen=True)
class ToolStarted:
    call: Json
    tool: ServerTool | None


@dataclass(frozen=True)
class ToolFinished:
    result: ToolResult


Event: TypeAlias = Delta | ToolStarted | ToolFinished


class Turn(Struct, dict=True):
    """It stays readable if the loop is cut short."""

    agent: Agent
    version: Version | None
    messages: list[Json]
    client_tools: list[Json]
    sampling: Json
    stream: bool
    shows_logprobs: bool = False
    # The replica that served the conversation last.
    replica: str | None = None
    caller: Caller = NOBODY
    # Engines share a cached prefix only among requests with the same one.
    cache_salt: str | None = None
    # In place of the agent's, where a request narrows them or adds some.
    tools: dict[str, ServerTool] | None = None
    max_calls: int | None = None
    # Finds a call's result in another turn. With it, only approved calls are run.
    recorded: Callable[[Json], ToolResult] | None = None
    # None: nothing is summarised.
    memory: Summaries | None = None
    # Earlier calls to run first. `messages` has a place for the result of each.
    approved: list[Json] = field(default_factory=list)
    lessons: list[Lesson] = field(default_factory=list)
    # It answers in place of the base model.
    teacher: HostedModel | None = None

    approved_results: list[ToolResult] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # By the step's number: when its engine call began and ended.
    timings: dict[int, tuple[float, float]] = field(default_factory=dict)
    # The pieces of the reply's text.
    said: list[str] = field(default_factory=list)
    client_calls: list[Json] = field(default_factory=list)
    awaiting_approval: list[Json] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return "".join(self.said)

    @property
    def version_name(self) -> str:
        return self.version.name if self.version else TEACHER if self.teacher else BASE

    @cached_property
    def client_tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.client_tools}

    @cached_property
    def server_tools(self) -> dict[str, ServerTool]:
        """All that the model may call, whether or not it is shown them."""
        given = self.agent.tools if self.tools is None else self.tools
        tools = {name: tool for name, tool in given.items() if name not in self.client_tool_names}
        if len(tools) > self.agent.config.search_tools_above and SEARCH not in self.client_tool_names:
            return tools | {SEARCH: search_tool(tools)}
        return tools

    @property
    def tokens_left(self) -> int | None:
        """A limit on tokens holds for all steps together."""
        limit: int | None = self.sampling.get("max_tokens", self.agent.sampling_defaults.get("max_tokens"))
        return limit and max(limit - tokens_of(conversation_steps(self.steps))[1], 0)

    @property
    def wants_json(self) -> bool:
        return self.sampling.get("response_format", {}).get("type") in ("json_object", "json_schema")

    def all_tools(self) -> list[Json]:
        return [tool.definition for tool in self.server_tools.values()] + self.client_tools

    def shown_tools(self, messages: list[Json]) -> list[Json]:
        if not (self.agent.tools if self.tools is None else self.tools):
            return self.client_tools
        names = list(tools := self.server_tools)
        if len(tools) > self.agent.config.search_tools_above and SEARCH in tools:
            wanted = [SEARCH, named_tool(self.sampling.get("tool_choice")), *in_use(messages, tools)]
            names = [name for name in dict.fromkeys(wanted) if name in tools and name]
        shown = [tools[name].definition for name in names]
        if self.wants_json:  # Unless a tool is strict, vLLM's grammar for the format leaves no way to call one.
            shown = [tool | {"function": tool["function"] | {"strict": True}} for tool in shown]
        return shown + self.client_tools
