"""The one agent loop: ask the engine, run the server's tools, and ask again until there is a reply."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from pawl_agent._agents import Agent
from pawl_agent._assembly import Delta, StepAssembler
from pawl_agent._engine import NEUTRAL_SAMPLING
from pawl_agent._hub import Hub, failure
from pawl_core._chat import named_tool
from pawl_core._config import EngineConfig
from pawl_core._errors import ApiError
from pawl_core._records import BASE, Json, Step, Version, transcript

# One engine call, as `Pool.chat` makes it.
Chat: TypeAlias = Callable[[Version | None, Json, str | None], AsyncGenerator[tuple[str, Json]]]


@dataclass
class Turn:
    """What is asked of an agent, and what has come of it so far. It stays readable if the loop is cut short."""

    agent: Agent
    version: Version | None
    messages: list[Json]
    client_tools: list[Json]
    sampling: Json
    stream: bool
    # The replica that served the conversation last.
    replica: str | None = None
    steps: list[Step] = field(default_factory=list)
    content: str = ""
    client_calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def version_name(self) -> str:
        return self.version.name if self.version else BASE

    @cached_property
    def client_tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.client_tools}

    @property
    def tokens_left(self) -> int | None:
        """A limit on tokens holds for all steps together."""
        limit = (self.agent.sampling_defaults | self.sampling).get("max_tokens")
        return limit and max(limit - sum(step.usage.get("completion_tokens", 0) for step in self.steps), 0)


class AgentLoop:
    def __init__(self, engine: EngineConfig, chat: Chat, hub: Hub) -> None:
        self._engine = engine
        self._chat = chat
        self._hub = hub

    async def run(self, turn: Turn) -> AsyncGenerator[Delta]:
        """Yields at least once, as soon as the engine has taken the request. The caller keeps the version loaded."""
        messages = turn.agent.with_system_prompt(turn.messages)
        while turn.finish_reason is None:
            step = self._new_step(turn, messages)
            turn.steps.append(step)
            async with aclosing(self._generate(turn, step)) as deltas:
                async for delta in deltas:
                    turn.content += delta.content
                    yield delta

            turn.client_calls = [c for c in step.tool_calls if c["function"]["name"] in turn.client_tool_names]
            server_calls = [call for call in step.tool_calls if call not in turn.client_calls]
            cut_off = step.finish_reason == "length"
            if cut_off:
                step.tool_results = [failure(call, "not run: the reply was cut off") for call in server_calls]
            else:
                await self._run_tools(turn, step, server_calls)
            messages = [*messages, *transcript(step.content, step.tool_calls, step.tool_results)]

            if turn.client_calls and not cut_off:
                turn.finish_reason = "tool_calls"
            elif not server_calls:
                turn.finish_reason = step.finish_reason
            elif cut_off or turn.tokens_left == 0:
                turn.finish_reason = "length"
            elif len(turn.steps) == turn.agent.config.max_steps:
                turn.finish_reason = "length"
                note = _paragraph(turn, f"[Stopped at the agent's limit of {len(turn.steps)} steps.]")
                turn.content += note
                yield Delta(note, "", [])

    def _new_step(self, turn: Turn, messages: list[Json]) -> Step:
        served = [tool.definition for name, tool in turn.agent.tools.items() if name not in turn.client_tool_names]
        tools = served + turn.client_tools
        sampling = NEUTRAL_SAMPLING | turn.agent.sampling_defaults | turn.sampling
        if turn.tokens_left:
            sampling["max_tokens"] = turn.tokens_left

        choice = sampling.get("tool_choice")
        forced = choice == "required" or named_tool(choice) is not None
        if forced and not any(named_tool(choice) in (None, tool["function"]["name"]) for tool in tools):
            raise ApiError(400, "tool_choice asks for a tool that is not offered.", param="tool_choice")
        if forced and turn.steps:
            # Forcing every step would leave no way to answer.
            sampling["tool_choice"], forced = "auto", False
        if not tools:
            sampling = {
                key: value for key, value in sampling.items() if key not in ("tool_choice", "parallel_tool_calls")
            }

        return Step(
            base_model=self._engine.model,
            version=turn.version_name,
            revision=turn.agent.revision,
            sampling=sampling,
            messages=messages,
            tools=tools,
            constrained=forced or _may_apply_grammar(sampling, tools),
            logprobs_mode=self._engine.logprobs_mode,
        )

    async def _generate(self, turn: Turn, step: Step) -> AsyncGenerator[Delta]:
        body = step.sampling | {"messages": step.messages, "logprobs": True, "return_token_ids": True}
        if step.tools:
            body["tools"] = step.tools
        if turn.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        assembler = StepAssembler(step)
        async with aclosing(self._chat(turn.version, body, turn.replica)) as chunks:
            async for replica, chunk in chunks:
                step.replica = turn.replica = replica
                delta = assembler.add(chunk)
                begins_text = delta.content and delta.content == step.content
                yield replace(delta, content=_paragraph(turn, delta.content)) if begins_text else delta
        assembler.finish()
        if not step.tool_calls:
            yield Delta("", "", assembler.held_logprobs)

    async def _run_tools(self, turn: Turn, step: Step, calls: list[Json]) -> None:
        """In order, since one call may depend on the effect of the last."""
        for call in calls:
            started = time.monotonic()
            try:
                step.tool_results.append(await self._hub.call(turn.agent.tools.get(call["function"]["name"]), call))
            except asyncio.CancelledError:
                step.tool_results.append(failure(call, "cancelled; the tool may still have run", started))
                raise


def _may_apply_grammar(sampling: Json, tools: list[Json]) -> bool:
    """Under a grammar, even raw logprobs are renormalised. Some of vLLM's parsers apply one to unforced calls too."""
    if sampling.get("response_format", {"type": "text"}) != {"type": "text"} or "structured_outputs" in sampling:
        return True
    strict = any(tool["function"].get("strict") for tool in tools) or sampling.get("parallel_tool_calls") is False
    return strict and sampling.get("tool_choice") != "none"


def _paragraph(turn: Turn, text: str) -> str:
    return f"\n\n{text}" if turn.content else text
