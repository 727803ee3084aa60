"""Renders a request with the model's own chat template."""

from typing import Any

from jinja2 import TemplateError

from _pawl_core import ApiError, first_line
from _pawl_core.chat import render_prompt, template_options
from _pawl_core.formats import format_of
from _pawl_engine.embedded.protocol import EngineRequest


class PromptRenderer:
    def __init__(self, tokenizer: Any, model_name: str, context_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        self._context_tokens = context_tokens
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._has_tools = format_of(tokenizer).has_tools

    def render(self, request: EngineRequest) -> list[int]:
        messages = [message.plain() for message in request.messages]
        if not all(isinstance(message["content"], str) for message in messages):
            raise ApiError(400, "The embedded engine takes text only.", param="messages")
        tools = request.plain_tools()
        if not self._has_tools and (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
            raise ApiError(
                400,
                f"The chat template of {self._model_name} takes no tools, so it cannot use tools. "
                "Set engine.model to a model whose template takes them.",
                param="tools",
            )
        # Text that cannot possibly fit is refused before the slow work of tokenising it.
        at_least = sum(len(message["content"]) for message in messages) // self._longest_token
        self._check_length(at_least, "at least ")
        try:
            tokens = render_prompt(self._tokenizer, messages, tools, template_options(dict(request)))
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(400, f"The model's chat template refused these messages: {first_line(error)}") from error
        self._check_length(len(tokens))
        return tokens

    def _check_length(self, length: int, qualifier: str = "") -> None:
        if length >= self._context_tokens:
            raise ApiError(
                400,
                f"This model's maximum context length is {self._context_tokens} tokens, but the prompt has "
                f"{qualifier}{length}. Shorten the messages.",
                code="context_length_exceeded",
                param="messages",
            )
