"""A turn of the agent loop, and the events that it emits."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from msgspec import Struct, field, structs

from _pawl_agent.agent import Agent
from _pawl_agent.context import Summaries
from _pawl_agent.engines.chunks import Delta
from _pawl_agent.hosted.teacher import Teacher
from _pawl_agent.optional_fields import OptionalFields
from _pawl_agent.tools.search import SEARCH, recently_used, search_tool
from _pawl_agent.tools.tool import NO_CALLER, Answer, Caller, ServerTool
from _pawl_core import BASE, TEACHER, Json, Lesson, Step, ToolResult, Version, conversation_steps, token_counts
from _pawl_core.chat import ANY_MODEL, Prompter, named_tool


@dataclass(frozen=True)
class ToolStarted:
    call: Json
    tool: ServerTool | None


@dataclass(frozen=True)
class ToolFinished:
    result: ToolResult


Event: TypeAlias = Delta | ToolStarted | ToolFinished


class Turn(Struct, dict=True):
    """The inputs and outputs of one run of the agent loop. If the loop is cut short, the outputs so far remain."""

    agent: Agent
    # None is the base model.
    version: Version | None
    messages: list[Json]
    client_tools: list[Json]
    sampling: Json
    stream: bool
    shows_logprobs: bool = False
    # The replica that served the conversation last.
    replica: str | None = None
    caller: Caller = NO_CALLER
    # Engines share a cached prefix only among requests with the same salt.
    cache_salt: str | None = None
    # Replaces the agent's tools, where a request narrows them or adds some.
    tools: dict[str, ServerTool] | None = None
    max_calls: int | None = None
    # Looks up a call's result in an earlier interaction. If it is set, only approved calls are really run.
    recorded_result: Callable[[Json], ToolResult] | None = None
    # Awaited before and after each tool call, so that a crash leaves a record of the tools that ran.
    save_progress: Callable[[], Awaitable[None]] | None = None
    # If None, nothing is summarised.
    summaries: Summaries | None = None
    # Earlier calls that the client has now approved. They run first, and `messages` has a placeholder for each result.
    approved_calls: list[Json] = field(default_factory=list)
    # By call id, the user's answers to what some of those calls asked.
    answers: dict[str, Answer] = field(default_factory=dict)
    # Gives the trace context for a call's id.
    trace_of: Callable[[str], Mapping[str, str]] | None = None
    lessons: list[Lesson] = field(default_factory=list)
    # A hosted model that answers in place of the base model.
    teacher: Teacher | None = None
    # A hosted model that takes over if no engine can answer.
    fallback: Teacher | None = None
    # If set, the version only drafts each step, which needs this confidence for its kind. See `AgentLoop._draft`.
    thresholds: Mapping[str, float] | None = None
    # Even a draft that has the confidence is dropped.
    withholds: bool = False
    # It has the format of the model that answers, where that is known.
    prompter: Prompter = ANY_MODEL
    # Replaces the neutral sampling settings. The learner gives none, since it needs the model's whole distribution.
    recommended_sampling: Json | None = None
    optional_fields: OptionalFields | None = None
    # The model has refused a prompt with tools' images, so it gets placeholders from then on.
    refuses_screenshots: bool = False

    # The outputs begin here.
    approved_results: list[ToolResult] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # When each engine call began and ended, by the index of its step.
    timings: dict[int, tuple[float, float]] = field(default_factory=dict)
    text_parts: list[str] = field(default_factory=list)
    client_calls: list[Json] = field(default_factory=list)
    awaiting_approval: list[Json] = field(default_factory=list)
    # By call id, what some of those calls ask the user. They have started, and wait for an answer.
    questions: dict[str, Json] = field(default_factory=dict)
    finish_reason: str | None = None

    def caller_of(self, call: Json) -> Caller:
        trace = self.trace_of(call["id"]) if self.trace_of else {}
        answer = self.answers.pop(call["id"], None)
        return replace(self.caller, trace=trace, answer=answer) if trace or answer else self.caller

    def await_answer(self, call: Json, question: Json) -> ToolFinished:
        """Returns the event that ends the call for now. Its result is not logged, since the real one is to come."""
        self.awaiting_approval.append(call)
        self.questions[call["id"]], self.finish_reason = question, "tool_calls"
        return ToolFinished(ToolResult(call["id"], call["function"]["name"], "(it asks the user)", False, 0.0))

    def use(self, version: Version | None, prompter: Prompter) -> None:
        """Has a local version answer users, with the sampling that its model recommends."""
        self.version, self.prompter = version, prompter
        self.recommended_sampling = prompter.format.sampling if prompter.format else None

    def hand_to(self, teacher: Teacher) -> None:
        """Has a hosted model answer from here on. What is known of the local model's format does not hold for it."""
        self.teacher, self.version, self.fallback = teacher, None, None
        self.prompter, self.recommended_sampling, self.refuses_screenshots = ANY_MODEL, None, False
        if self.summaries:
            self.summaries = structs.replace(self.summaries, limit_is_known=False)

    def take_reply(self, step: Step) -> None:
        """Makes one step the whole reply, where it did not come through the loop."""
        self.text_parts, self.client_calls = [step.content] if step.content else [], step.tool_calls
        self.finish_reason = "tool_calls" if step.tool_calls and step.finish_reason == "stop" else step.finish_reason

    def add_text(self, delta: Delta, earlier_parts: int) -> Delta:
        """Adds a delta to the reply. The first text after the `earlier_parts` of earlier steps starts a paragraph."""
        if delta.content:
            if earlier_parts and len(self.text_parts) == earlier_parts:
                delta.separator = "\n\n"
            self.text_parts.append(delta.separator + delta.content)
        return delta

    @property
    def content(self) -> str:
        return "".join(self.text_parts)

    @property
    def reasoning(self) -> str:
        return "\n\n".join(step.reasoning for step in self.steps if step.reasoning and step.purpose == "act")

    @property
    def version_name(self) -> str:
        return self.version.name if self.version else TEACHER if self.teacher else BASE

    @cached_property
    def client_tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.client_tools}

    @cached_property
    def server_tools(self) -> dict[str, ServerTool]:
        """Every server tool that the model may call, whether or not the prompt lists it."""
        given = self.agent.tools if self.tools is None else self.tools
        tools = {name: tool for name, tool in given.items() if name not in self.client_tool_names}
        if len(tools) > self.agent.config.search_tools_above and SEARCH not in self.client_tool_names:
            return tools | {SEARCH: search_tool(tools)}
        return tools

    @property
    def tokens_left(self) -> int | None:
        """What is left of `max_tokens`, which is one limit for all steps together."""
        limit: int | None = self.sampling.get("max_tokens", self.agent.sampling_defaults.get("max_tokens"))
        return limit and max(limit - token_counts(conversation_steps(self.steps))[1], 0)

    @property
    def is_text_only(self) -> bool:
        """Whether the model is known to see no images."""
        return self.prompter.format is not None and not self.prompter.format.sees_images

    @property
    def screenshots(self) -> int:
        """How many of the tools' latest images the prompt keeps."""
        return 0 if self.is_text_only or self.refuses_screenshots else self.agent.config.screenshots

    @property
    def wants_json(self) -> bool:
        return self.sampling.get("response_format", {}).get("type") in ("json_object", "json_schema")

    def all_tools(self) -> list[Json]:
        return [tool.definition for tool in self.server_tools.values()] + self.client_tools

    def callable_tools(self) -> list[Json]:
        """Those that `tool_choice` allows."""
        match self.sampling.get("tool_choice"):
            case "none":
                return []
            case {"function": {"name": name}}:
                return [each for each in self.all_tools() if each["function"]["name"] == name]
        return self.all_tools()

    def shown_tools(self, messages: list[Json]) -> list[Json]:
        """Returns the tools that the prompt lists. If there are too many, only the search tool and recent ones."""
        if not (self.agent.tools if self.tools is None else self.tools):
            return self.client_tools
        names = list(tools := self.server_tools)
        if len(tools) > self.agent.config.search_tools_above and SEARCH in tools:
            wanted = [SEARCH, named_tool(self.sampling.get("tool_choice")), *recently_used(messages, tools)]
            names = [name for name in dict.fromkeys(wanted) if name in tools and name]
        shown = [tools[name].definition for name in names]
        # Unless a tool is strict, vLLM's grammar for the format leaves no way to call one.
        if self.wants_json and not self.teacher:
            shown = [tool | {"function": tool["function"] | {"strict": True}} for tool in shown]
        return shown + self.client_tools
