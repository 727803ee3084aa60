"""Turns tokens into the parts of a reply as they arrive. Streamed and plain replies both go through it."""

import json
import secrets
from typing import Any

from tokenizers.decoders import DecodeStream

from _pawl_core import Json, hermes
from _pawl_core.chat import tool_call

THINK, END_THINK = "<think>", "</think>"


def _partial_marker_start(text: str, markers: list[str]) -> int:
    """The offset at which the end of `text` may be the start of a marker, or its length if there is none."""
    earliest = max(len(text) - max(map(len, markers), default=0) + 1, 0)
    starts = (at for at in range(earliest, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(starts, len(text))


class Detokenizer:
    """Yields whole characters, and never any part of a stop string."""

    def __init__(self, tokenizer: Any, stops: list[str], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        text = self._held + (self._stream.step(self._tokenizer, token) or "")
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = _partial_marker_start(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


class ReasoningParser:
    """Separates the reasoning with which a reply begins from the rest, as vLLM's reasoning parsers do."""

    def __init__(self, *, thinking: bool) -> None:
        self.thinking = thinking
        self._answering = False
        self._held = ""

    def add(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes the next text, and returns the new reasoning and the new content."""
        if self._answering:
            return "", text
        text, self._held = self._held + text, ""
        if not self.thinking:
            start = text.lstrip()
            if start.startswith(THINK):
                self.thinking, text = True, start.removeprefix(THINK)
            elif THINK.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._answering = True
                return "", text
        reasoning, end, rest = text.partition(END_THINK)
        self._answering = bool(end)
        if end or last:
            return reasoning, rest
        safe = _partial_marker_start(text, [END_THINK])
        self._held = text[safe:]
        return text[:safe], ""


class ToolCallParser:
    """Separates Hermes tool calls from content. A malformed call stays in the content, as it does on vLLM."""

    def __init__(self) -> None:
        self._held = ""
        self._after_call = False

    def add(self, text: str, *, last: bool) -> tuple[str, list[Json]]:
        self._held += text
        content, calls = "", []
        while (block := hermes.BLOCK.search(self._held)) and (last or block[0].endswith(hermes.CLOSE)):
            if call := hermes.parse_call(block[1]):
                content += self._held[: block.start()].rstrip()
                arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False, separators=(",", ":"))
                calls.append(tool_call(f"call_{secrets.token_hex(12)}", call["name"], arguments))
            else:
                content += self._held[: block.end()]
            self._held, self._after_call = self._held[block.end() :], call is not None

        if last:
            return content + (self._held.rstrip() if self._after_call else self._held), calls
        # White space waits too, since it is dropped if a call follows.
        ready = self._held[: block.start() if block else _partial_marker_start(self._held, [hermes.OPEN])].rstrip()
        self._held = self._held[len(ready) :]
        return content + ready, calls
