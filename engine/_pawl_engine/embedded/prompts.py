"""Renders a request with the model's own chat template."""

from typing import Any

from jinja2 import TemplateError

from _pawl_core import ApiError, first_line, hermes
from _pawl_core.chat import render_prompt
from _pawl_engine.embedded.protocol import EngineRequest
from _pawl_engine.embedded.stream_parsers import THINK, ReasoningParser


class PromptRenderer:
    def __init__(self, tokenizer: Any, model_name: str, context_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        self._context_tokens = context_tokens
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        template = tokenizer.get_chat_template(tools=[{}])
        self._has_tools = hermes.OPEN in template and "tools" in template and "<function=" not in template
        self._thinks = THINK in template

    def render(self, request: EngineRequest) -> list[int]:
        messages = [message.plain() for message in request.messages]
        if not all(isinstance(message["content"], str) for message in messages):
            raise ApiError(400, "The embedded engine takes text only.", param="messages")
        tools = request.plain_tools()
        if not self._has_tools and (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
            raise ApiError(
                400,
                f"The chat template of {self._model_name} has no Hermes-style tool calls ({hermes.OPEN} tags around "
                "JSON), so it cannot use tools. Set engine.model to a model whose template has them.",
                param="tools",
            )
        # Text that cannot possibly fit is refused before the slow work of tokenising it.
        at_least = sum(len(message["content"]) for message in messages) // self._longest_token
        self._check_length(at_least, "at least ")
        try:
            tokens = render_prompt(self._tokenizer, messages, tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(400, f"The model's chat template refused these messages: {first_line(error)}") from error
        self._check_length(len(tokens))
        return tokens

    def reasoning_parser(self, prompt: list[int]) -> ReasoningParser | None:
        if not self._thinks:
            return None
        # Some templates end the prompt with the opening tag.
        return ReasoningParser(thinking=self._tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK))

    def _check_length(self, length: int, qualifier: str = "") -> None:
        if length >= self._context_tokens:
            raise ApiError(
                400,
                f"This model's maximum context length is {self._context_tokens} tokens, but the prompt has "
                f"{qualifier}{length}. Shorten the messages.",
                code="context_length_exceeded",
                param="messages",
            )
