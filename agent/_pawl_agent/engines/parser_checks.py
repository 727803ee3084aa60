"""Checks an engine's tool and reasoning parsers, by comparing its replies with what the model's format reads."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from _pawl_agent.engines.client import EngineRefusalError
from _pawl_core import Json
from _pawl_core.chat import thinking_settings, tool_call
from _pawl_core.formats import ModelFormat, WrittenReply

Outcome: TypeAlias = tuple[Literal["ok", "failed", "skipped"], str]

_QUESTION: Json = {"role": "user", "content": "What is the weather in Paris? Use the tool."}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Gets the weather.", "parameters": _CITY}}
# Mistral takes only ids of nine letters and digits.
_CALL_ID = "doctor001"
_AFTER_CALL: list[Json] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL_ID, "weather", '{"city": "Paris"}')]},
    {"role": "tool", "tool_call_id": _CALL_ID, "content": "Sunny."},
]
# The tool's name, and then its key next to markup. Every syntax has that, even with its special tokens dropped.
_LOOKS_LIKE_CALL = re.compile(r"weather.{0,80}city(?:[\"'<>=]|:\S)", re.DOTALL)
_CALL_TOKENS, _THOUGHT_TOKENS, _GREETING_TOKENS = 256, 512, 128


@dataclass(frozen=True)
class KnownModel:
    """What the tokenizer tells of the model."""

    format: ModelFormat
    # Gives the text of some tokens, special ones included.
    decode: Callable[[list[int]], str]
    # What to do about a parser that fails.
    advice: str


@dataclass(frozen=True)
class ParserChecks:
    # Takes a request's fields, and returns the engine's reply.
    chat: Callable[..., Awaitable[Json]]
    model: KnownModel | None
    context_tokens: int

    async def tool_parser(self) -> Outcome:
        settings, tokens = {}, _CALL_TOKENS + _THOUGHT_TOKENS
        if self.model:
            if not self.model.format.has_tools:
                return "skipped", "the model's chat template takes no tools"
            settings = thinking_settings(self.model.format, thinks=False)
            tokens = _CALL_TOKENS + _THOUGHT_TOKENS * self.model.format.can_think
        try:
            reply = await self._ask([_QUESTION], tokens, tools=[_TOOL], tool_choice="auto", **settings)
            await self._ask(_AFTER_CALL, 1, tools=[_TOOL], tool_choice="auto")
        except EngineRefusalError as refusal:
            return self._failed(refusal.cause.rstrip("."))
        message, written = reply["choices"][0]["message"], self._read(reply, {"weather": _CITY})
        parsed = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        made = [call.name for call in written.calls] if written else []
        if parsed:
            is_misread = made and made != parsed
            return self._failed(f"it read the model's calls of {made} as {parsed}") if is_misread else ("ok", "")
        if made or _LOOKS_LIKE_CALL.search(message.get("content") or ""):
            return self._failed("it did not parse the model's call")
        return "skipped", "the engine takes tools, but the model made no call to parse"

    async def reasoning_parser(self) -> Outcome:
        """Asks with the model's default, and then with thinking switched the other way."""
        if self.model is None or self.model.format.unreadable:
            return "skipped", "the model's format is not known"
        found, has_thought = self.model.format, False
        switched = thinking_settings(found, thinks=not found.thinks_by_default)
        for settings in ({}, switched) if switched else ({},):
            try:
                reply = await self._ask([{"role": "user", "content": "Say hello."}], _GREETING_TOKENS, **settings)
            except EngineRefusalError as refusal:
                return self._failed(refusal.cause.rstrip("."))
            if (written := self._read(reply, None)) is None:
                return "skipped", "the engine gives no token ids"
            if problem := _misread_thought(written, reply["choices"][0]["message"]):
                if written.thought and not found.can_think:
                    return "failed", f"{problem}; give vLLM this model's --reasoning-parser, which Pawl cannot derive"
                return self._failed(problem)
            has_thought |= bool(written.thought)
        if found.can_think and not has_thought:
            return "skipped", "the model wrote no thought to parse"
        return "ok", "" if has_thought else "none is needed"

    async def _ask(self, messages: list[Json], max_tokens: int, **fields: object) -> Json:
        # vLLM refuses a limit that leaves no room for the prompt.
        max_tokens = min(max_tokens, self.context_tokens // 2)
        return await self.chat(messages=messages, max_tokens=max_tokens, temperature=0, top_logprobs=0, **fields)

    def _read(self, reply: Json, schemas: dict[str, Json] | None) -> WrittenReply | None:
        choice = reply["choices"][0]
        if not (self.model and reply.get("prompt_token_ids") and (tokens := choice.get("token_ids"))):
            return None
        text = self.model.decode(tokens if choice.get("finish_reason") == "length" else tokens[:-1])
        in_thought = self.model.format.opens_thought(self.model.decode(reply["prompt_token_ids"]))
        return self.model.format.read(text, schemas, in_thought=in_thought)

    def _failed(self, problem: str) -> Outcome:
        unknown = "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"
        return "failed", f"{problem}; {self.model.advice if self.model else unknown}"


def _misread_thought(written: WrittenReply, message: Json) -> str | None:
    thought = (message.get("reasoning") or message.get("reasoning_content") or "").strip()
    if written.thought and not thought:
        return "it did not set the model's thought apart from its answer"
    if written.content.strip() and thought and not (message.get("content") or "").strip():
        return "it took the model's answer for a thought"
    return None
