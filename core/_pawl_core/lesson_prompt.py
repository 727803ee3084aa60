"""Puts lessons into a prompt, and takes them out again.

They go before the user's last message, and not in the system prompt: that stays cached, and users' words get no more
authority than a user has.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]

_OPENING = "Lessons from earlier requests:"
_CLOSING = "Now the new request:"
# No line of a briefing is empty, so this ends it.
_GAP = "\n\n"


def quoted(text: str) -> str:
    return orjson.dumps(text).decode()


def last_request(messages: Sequence[Json]) -> str:
    content = next((each["content"] for each in reversed(messages) if each["role"] == "user"), "")
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def with_lessons(messages: list[Json], lessons: Sequence[str]) -> list[Json]:
    briefing = "\n".join([_OPENING, *(" ".join(["-", *each.split()]) for each in lessons), _CLOSING]) + _GAP
    return _changed(messages, lambda text: briefing + text, lambda parts: [{"type": "text", "text": briefing}, *parts])


def without_lessons(messages: list[Json]) -> list[Json]:
    """Only for messages that have some."""
    return _changed(messages, lambda text: text.partition(_GAP)[2], lambda parts: parts[1:])


def _changed(messages: list[Json], text: Callable[[str], str], parts: Callable[[list[Json]], list[Json]]) -> list[Json]:
    at = max(at for at, each in enumerate(messages) if each["role"] == "user")
    content = messages[at]["content"]
    changed = messages[at] | {"content": text(content) if isinstance(content, str) else parts(content)}
    return [*messages[:at], changed, *messages[at + 1 :]]
