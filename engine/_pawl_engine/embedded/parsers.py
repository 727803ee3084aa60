"""Chooses how a request's tokens become a thought, content and calls. Streamed and plain replies are read alike."""

from typing import Any

from _pawl_core.formats import ReplyStream, ResponseTemplateStream, format_of, response_fields
from _pawl_engine.embedded.detokenizer import Detokenizer
from _pawl_engine.embedded.protocol import EngineRequest

# Enough tokens to hold the markup with which a prompt begins the reply.
_PROMPT_END = 64


class ReplyParsers:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._format = found = format_of(tokenizer)
        self._needs_response_template = bool(found.unreadable and response_fields(tokenizer))
        markup = found.answer_open + (found.write_thought("") if found.thought else "")
        added = tokenizer.added_tokens_decoder.items()
        self._not_markup = frozenset(token for token, each in added if each.special and each.content not in markup)

    def opens_thought(self, prompt: list[int]) -> bool:
        return self._format.thought is not None and self._format.opens_thought(self._end_of(prompt))

    def detokenizer(self, request: EngineRequest) -> Detokenizer:
        # The tags of calls may be special tokens too. A grammar lets no others through.
        keeps_all = request.tools or request.has_grammar or self._needs_response_template
        return Detokenizer(self._tokenizer, request.stop, () if keeps_all else self._not_markup)

    def parser(self, request: EngineRequest, prompt: list[int]) -> ReplyStream | ResponseTemplateStream:
        may_call = bool(request.tools) and request.tool_choice != "none"
        # A grammar is written from the derived format, so only that can read its replies.
        if self._needs_response_template and not request.has_grammar:
            tools = request.plain_tools() if may_call else []
            return ResponseTemplateStream(self._tokenizer, self._end_of(prompt), tools)
        schemas = {tool.function.name: tool.function.parameters or {} for tool in request.tools}
        return ReplyStream(self._format, schemas if may_call else None, in_thought=self.opens_thought(prompt))

    def _end_of(self, prompt: list[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(prompt[-_PROMPT_END:], skip_special_tokens=False))
