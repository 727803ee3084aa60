"""Builds a step from the engine's chunks."""

import secrets
from dataclasses import dataclass

from pawl_core._chat import tool_call
from pawl_core._errors import ApiError
from pawl_core._records import Json, Step


@dataclass(slots=True)
class Delta:
    """More of the reply that the client sees."""

    content: str
    reasoning: str
    logprobs: list[Json]
    # What parts it from an earlier step's text, in a dialect that has one text for all steps.
    gap: str = ""


class StepAssembler:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._calls: dict[int, Json] = {}
        # Logprobs of tokens that have shown no text yet. They go out with the next that does.
        self._held_logprobs: list[Json] = []
        # White space with which the step begins. It is dropped if only calls follow.
        self._held_space: str | None = ""

    def add(self, chunk: Json) -> Delta:
        step = self._step
        step.prompt_token_ids = chunk.get("prompt_token_ids") or step.prompt_token_ids
        step.usage = chunk.get("usage") or step.usage
        choice = (chunk.get("choices") or [{}])[0]
        message = choice.get("delta") or choice.get("message") or {}
        logprobs = (choice.get("logprobs") or {}).get("content") or []
        content = message.get("content") or ""
        reasoning = message.get("reasoning") or message.get("reasoning_content") or ""

        step.token_ids += choice.get("token_ids") or []
        step.logprobs += [entry["logprob"] for entry in logprobs]
        step.content += content
        step.reasoning += reasoning
        step.finish_reason = choice.get("finish_reason") or step.finish_reason
        for number, fragment in enumerate(message.get("tool_calls") or []):
            self._add_fragment(fragment.get("index", number), fragment)

        self._held_logprobs += logprobs
        if self._held_space is not None:
            content = self._held_space + content
            content, self._held_space = (content, None) if content.strip() else ("", content)
        if not content:
            return Delta("", reasoning, [])
        logprobs, self._held_logprobs = self._held_logprobs, []
        return Delta(content, reasoning, logprobs)

    def finish(self) -> Delta:
        if self._step.finish_reason not in ("stop", "length", "tool_calls", "content_filter"):
            raise ApiError(502, "The engine ended its reply before it was finished.")
        self._step.tool_calls = [self._calls[index] for index in sorted(self._calls)]
        return Delta("", "", []) if self._calls else Delta(self._held_space or "", "", self._held_logprobs)

    def _add_fragment(self, index: int, fragment: Json) -> None:
        call = self._calls.setdefault(index, tool_call(f"call_{secrets.token_hex(12)}", "", ""))
        function = fragment.get("function") or {}
        call["id"] = fragment.get("id") or call["id"]
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments") or ""
