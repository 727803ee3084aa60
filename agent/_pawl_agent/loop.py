"""The one agent loop: ask the engine, run the server's tools, and ask again until there is a reply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import TypeAlias

import orjson

from _pawl_agent.context import ContextWindow
from _pawl_agent.engines.chunks import Delta, StepAssembler
from _pawl_agent.engines.client import NEUTRAL_SAMPLING
from _pawl_agent.engines.hosted import HostedModel
from _pawl_agent.engines.pool import OnChunk
from _pawl_agent.tools.hub import McpHub, failed_result
from _pawl_agent.tools.search import SEARCH
from _pawl_agent.turn import Event, ToolFinished, ToolStarted, Turn
from _pawl_core import (
    TEACHER,
    ApiError,
    Json,
    Step,
    ToolResult,
    Version,
    conversation_steps,
    tool_message,
    transcript,
    with_lessons,
)
from _pawl_core.chat import escape_messages, escape_tools, named_tool
from _pawl_core.config import EngineConfig

log = logging.getLogger(__name__)

# One engine call, as `Pool.chat` makes it.
EngineCall: TypeAlias = Callable[[Version | None, Json, str | None, OnChunk], Awaitable[None]]
# The loop waits for it, so a slow listener holds the engine back.
OnEvent: TypeAlias = Callable[[Event], Awaitable[None]]

_PARAGRAPH = "\n\n"
# Thinking would use up a summary's tokens before it began.
_SUMMARY_SAMPLING = NEUTRAL_SAMPLING | {"temperature": 0.3, "chat_template_kwargs": {"enable_thinking": False}}
_TEACHER_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stream", "stream_options"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop", "seed", "reasoning_effort"),
)


async def _tell_nobody(_: Event) -> None:
    pass


class AgentLoop:
    def __init__(self, engine: EngineConfig, chat: EngineCall, hub: McpHub) -> None:
        self._engine = engine
        self._chat = chat
        self._hub = hub

    async def run(self, turn: Turn, tell: OnEvent = _tell_nobody) -> None:
        """Tells at least once, and only when a tool or the engine has begun. The caller keeps the version loaded."""
        messages = turn.messages
        if turn.approved:
            await self._run_tools(turn, turn.approved, turn.approved_results, tell)
        if turn.approved_results:
            results = {each.call_id: tool_message(each.call_id, each.content) for each in turn.approved_results}
            messages = [results.get(message.get("tool_call_id", ""), message) for message in messages]
        window = ContextWindow(turn.agent.with_system_prompt(_format_notice(turn) + messages), turn.memory)
        for step in conversation_steps(turn.steps):
            window.messages += transcript(step.content, step.tool_calls, step.tool_results)
        while turn.finish_reason is None:
            step = await self._speak(turn, window, tell)
            if step.tool_calls:
                await self._act(turn, step, tell)
                window.measure(step)
                window.messages += transcript(step.content, step.tool_calls, step.tool_results)
            else:
                turn.finish_reason = step.finish_reason

    async def _speak(self, turn: Turn, window: ContextWindow, tell: OnEvent) -> Step:
        while True:
            tools, tokens_left = turn.shown_tools(window.messages), turn.tokens_left
            sampling = _sampling(turn, tools, tokens_left)
            await window.fit(tools, tokens_left, partial(self._summarise, turn))
            step = self._new_step(turn, sampling, window.view(), tools)
            if turn.lessons:
                step.messages = with_lessons(step.messages, [lesson.as_shown for lesson in turn.lessons])
                step.lessons = [lesson.id for lesson in turn.lessons]
            try:
                await self._generate(turn, step, tell)
                return step
            except ApiError as error:
                if step.replica or not window.can_recover(error, step):
                    raise
                turn.steps.pop()

    async def _act(self, turn: Turn, step: Step, tell: OnEvent) -> None:
        turn.client_calls = [call for call in step.tool_calls if call["function"]["name"] in turn.client_tool_names]
        server_calls = [call for call in step.tool_calls if call not in turn.client_calls]
        if cut_off := step.finish_reason == "length":
            step.tool_results = [failed_result(call, "not run: the reply was cut off") for call in server_calls]
        elif server_calls:
            guarded = {name for name, tool in turn.server_tools.items() if tool.needs_approval}
            turn.awaiting_approval = [call for call in server_calls if call["function"]["name"] in guarded]
            free = [call for call in server_calls if call["function"]["name"] not in guarded]
            await self._run_tools(turn, free, step.tool_results, tell)

        if (turn.client_calls or turn.awaiting_approval) and not cut_off:
            turn.finish_reason = "tool_calls"
        elif cut_off or turn.tokens_left == 0:
            turn.finish_reason = "length"
        elif (count := len(conversation_steps(turn.steps))) >= turn.agent.config.max_steps:
            turn.finish_reason = "length"
            await tell(_say(turn, Delta(f"[Stopped at the agent's limit of {count} steps.]", "", []), begins=True))

    async def _summarise(self, turn: Turn, prompt: str, max_tokens: int) -> Step:
        sampling = _SUMMARY_SAMPLING | {"max_tokens": max_tokens}
        step = self._new_step(turn, sampling, [{"role": "user", "content": prompt}], [])
        step.purpose = "summary"
        log.info("%s: summarising a long conversation, in up to %d tokens", turn.agent.name, max_tokens)
        try:
            await self._generate(turn, step, None)
        except ApiError:
            turn.steps.pop()
            raise
        return step

    def _new_step(self, turn: Turn, sampling: Json, messages: list[Json], tools: list[Json]) -> Step:
        step = Step(
            base_model=turn.teacher.model if turn.teacher else self._engine.model,
            origin="teacher" if turn.teacher else "sampled",
            version=turn.version_name,
            revision=turn.agent.revision,
            sampling=sampling,
            messages=messages,
            tools=tools,
            constrained=_may_apply_grammar(sampling, tools),
            logprobs_mode=self._engine.logprobs_mode,
        )
        turn.steps.append(step)
        return step

    async def _generate(self, turn: Turn, step: Step, tell: OnEvent | None) -> None:
        """Without `tell`, the step is no part of the reply."""
        step.messages, step.tools = escape_messages(step.messages), step.tools and escape_tools(step.tools)
        body = {**step.sampling, "messages": step.messages, "logprobs": True, "return_token_ids": True}
        if step.tools:
            body["tools"] = step.tools
        if turn.cache_salt:
            body["cache_salt"] = turn.cache_salt
        if tell and turn.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        assembler, said_before = StepAssembler(step, shows_logprobs=turn.shows_logprobs), len(turn.said)

        async def take(replica: str, chunk: bytes) -> None:
            delta = assembler.add(chunk)
            step.replica = turn.replica = replica
            if tell:
                await tell(_say(turn, delta, begins=len(turn.said) == said_before))

        began = time.time()
        try:
            if turn.teacher:
                await _taught(turn.teacher, body, take)
            else:
                await self._chat(turn.version, body, turn.replica, take)
        finally:
            assembler.keep_text()
            turn.timings[len(turn.steps) - 1] = began, time.time()
        if (rest := assembler.finish()) and tell:
            await tell(_say(turn, rest, begins=len(turn.said) == said_before))

    async def _run_tools(self, turn: Turn, calls: list[Json], results: list[ToolResult], tell: OnEvent) -> None:
        """In order, since one call may depend on the effect of the last."""
        for call in calls:
            tool, started = turn.server_tools.get(call["function"]["name"]), time.monotonic()
            await tell(ToolStarted(call, tool))
            if turn.max_calls is not None and sum(len(step.tool_results) for step in turn.steps) >= turn.max_calls:
                results.append(failed_result(call, f"not run: the request allows {turn.max_calls} calls"))
            elif turn.recorded and call not in turn.approved and call["function"]["name"] != SEARCH:
                results.append(turn.recorded(call))
            else:
                try:
                    results.append(await self._hub.call(tool, call, turn.caller))
                except asyncio.CancelledError:
                    results.append(failed_result(call, "cancelled; the tool may still have run", started))
                    raise
            await tell(ToolFinished(results[-1]))


async def _taught(teacher: HostedModel, body: Json, take: OnChunk) -> None:
    """Only OpenAI's own fields, and not at their defaults, which some of its models refuse."""
    request = {key: body[key] for key in _TEACHER_FIELDS if key in body and body[key] != NEUTRAL_SAMPLING.get(key)}
    if "max_tokens" in body:
        request["max_completion_tokens"] = body["max_tokens"]
    try:
        async with aclosing(teacher.chat(request)) as chunks:
            async for chunk in chunks:
                await take(TEACHER, orjson.dumps(chunk))
    except ApiError as error:
        if error.status != 400:  # That is the client's fault, and may quote its words.
            log.warning("%s", error)
        raise


def _say(turn: Turn, delta: Delta, *, begins: bool) -> Delta:
    if begins and delta.content and turn.said:
        delta.gap = _PARAGRAPH
    if delta.content:
        turn.said.append(delta.gap + delta.content)
    return delta


def _format_notice(turn: Turn) -> list[Json]:
    """Under a grammar of calls or JSON, a model that was not told of the format calls a tool whenever it would talk."""
    if not (turn.wants_json and (turn.server_tools or turn.client_tools)):
        return []
    schema = turn.sampling["response_format"].get("json_schema", {}).get("schema")
    fitting = f" that fits this schema: {orjson.dumps(schema).decode()}" if schema else "."
    return [{"role": "system", "content": f"Give your final answer as JSON{fitting}"}]


def _sampling(turn: Turn, tools: list[Json], tokens_left: int | None) -> Json:
    sampling = {**NEUTRAL_SAMPLING, **turn.agent.sampling_defaults, **turn.sampling}
    if tokens_left:
        sampling["max_tokens"] = tokens_left
    if _is_forced(choice := sampling.get("tool_choice")):
        if conversation_steps(turn.steps) or turn.approved:
            sampling["tool_choice"] = "auto"  # Forcing every step would leave no way to answer.
        elif not any(named_tool(choice) in (None, tool["function"]["name"]) for tool in tools):
            raise ApiError(400, "tool_choice asks for a tool that is not offered.", param="tool_choice")
    if not tools:
        sampling.pop("tool_choice", None)
        sampling.pop("parallel_tool_calls", None)
    return sampling


def _is_forced(choice: str | Json | None) -> bool:
    return choice == "required" or isinstance(choice, dict)


def _may_apply_grammar(sampling: Json, tools: list[Json]) -> bool:
    """Under a grammar, even raw logprobs are renormalised. Some of vLLM's parsers apply one to unforced calls too."""
    if sampling.get("response_format", {"type": "text"}) != {"type": "text"} or "structured_outputs" in sampling:
        return True
    if not tools:
        return False
    choice = sampling.get("tool_choice")
    strict = any(tool["function"].get("strict") for tool in tools) or sampling.get("parallel_tool_calls") is False
    return _is_forced(choice) or (strict and choice != "none")
