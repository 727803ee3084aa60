"""Reads a reply by the `response_template` that some checkpoints ship. It gives no offsets to train on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from _pawl_core.formats.stream import ReplyDelta, Trimmer
from _pawl_core.json import Json, is_too_deep

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


def response_fields(tokenizer: Any) -> set[str]:
    """The parts of a reply that the checkpoint's response template finds. Empty if it has none that works."""
    try:
        tokenizer.get_response_parser(prefix="")
    except (AttributeError, KeyError, TypeError, ValueError):
        return set()
    return set(tokenizer.response_template["fields"])


class ResponseTemplateStream:
    """The end of the `prompt` is enough. With no `tools`, and from a part that cannot be parsed, all is content."""

    def __init__(self, tokenizer: Any, prompt: str, tools: list[Json]) -> None:
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=tools)
        self._may_call = bool(tools)
        self._thought, self._content = Trimmer(), Trimmer()
        # The text since a part of the reply was last given out.
        self._unread: list[str] = []
        self._has_failed = False

    def add(self, text: str, *, last: bool) -> ReplyDelta:
        delta = ReplyDelta()
        # The parser gives no offsets. Fed one character at a time, it shows where a part that it fails on began.
        for character in text:
            self._unread.append(character)
            self._take(partial(self._parser.feed, character), delta)
        if last:
            self._take(lambda: self._parser.finalize()[1], delta)
        if self._has_failed:
            delta.content += self._content.add("".join(self._unread))
            self._unread = []
        return delta

    def _take(self, parse: Callable[[], list[Json]], delta: ReplyDelta) -> None:
        try:
            for event in () if self._has_failed else parse():
                self._handle(event, delta)
        except (KeyError, TypeError, ValueError, RecursionError):
            self._has_failed = True

    def _handle(self, event: Json, delta: ReplyDelta) -> None:
        if event["field"] == "tool_calls" and self._may_call:
            if event["type"] == "region_close":
                delta.calls += map(_call, value if isinstance(value := event["value"], list) else [value])
                self._unread = []
        elif event["type"] == "region_chunk":
            if event["field"] in _THOUGHT_FIELDS:
                delta.thought += self._thought.add(event["text"])
            else:
                delta.content += self._content.add(event["text"])
            # What follows the chunk may be the start of a call.
            self._unread = ["".join(self._unread).partition(event["text"])[2]]


def _call(value: Any) -> tuple[str, Json]:
    match value:
        case {"function": {"name": str(name), "arguments": dict(arguments)}} if not is_too_deep(arguments):
            return name, arguments
    raise ValueError("not a tool call")
