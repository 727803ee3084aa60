"""Puts lessons into a prompt, and takes them out again.

They go before the user's last message, and not in the system prompt: that stays cached, and users' words get no more
authority than a user has.
"""

from collections.abc import Callable, Sequence

import orjson

from _pawl_core.json import Json

_OPENING = "Lessons from earlier requests:"
_CLOSING = "Now the new request:"
# The block of lessons has no empty line, so the first one marks its end.
_GAP = "\n\n"


def quoted(text: str) -> str:
    return orjson.dumps(text).decode()


def last_user_text(messages: Sequence[Json]) -> str:
    content = next((each["content"] for each in reversed(messages) if each["role"] == "user"), "")
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def with_lessons(messages: list[Json], lessons: Sequence[str]) -> list[Json]:
    block = "\n".join([_OPENING, *(" ".join(["-", *each.split()]) for each in lessons), _CLOSING]) + _GAP
    return _edit_last_request(
        messages, lambda text: block + text, lambda parts: [{"type": "text", "text": block}, *parts]
    )


def without_lessons(messages: list[Json]) -> list[Json]:
    """Undoes `with_lessons`. The messages must have lessons, or the user's own text is cut."""
    return _edit_last_request(messages, lambda text: text.partition(_GAP)[2], lambda parts: parts[1:])


def _edit_last_request(
    messages: list[Json], text: Callable[[str], str], parts: Callable[[list[Json]], list[Json]]
) -> list[Json]:
    at = max(at for at, each in enumerate(messages) if each["role"] == "user")
    content = messages[at]["content"]
    changed = messages[at] | {"content": text(content) if isinstance(content, str) else parts(content)}
    return [*messages[:at], changed, *messages[at + 1 :]]
