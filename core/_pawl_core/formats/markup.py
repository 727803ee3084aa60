"""Compares and matches the markup that a template puts round a message's parts."""

import re
from functools import lru_cache
from os.path import commonprefix

# Such as `<tool_call>`, `<|end|>`, `[TOOL_CALLS]`, or the `<function=` before a name.
TAG = re.compile(r"<[^<>\n]{1,64}>|\[/?[A-Z_]{2,32}\]|<\w+=$")
_PIECE = re.compile(f"{TAG.pattern}|.", re.DOTALL)


class MalformedError(Exception):
    """The text is not in the syntax that was expected."""


def common_start(*texts: str) -> str:
    """The longest start that the texts share, without splitting a tag."""
    return "".join(commonprefix([_PIECE.findall(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(reversed(commonprefix([_PIECE.findall(text)[::-1] for text in texts])))


def first_tag(text: str) -> str:
    return tag[0] if (tag := TAG.search(text)) else ""


def last_tag_offset(text: str) -> int:
    """Where the last tag begins, or the text's length if it has none."""
    return max((tag.start() for tag in TAG.finditer(text)), default=len(text))


def partial_marker_start(text: str, markers: list[str]) -> int:
    """The offset at which the end of `text` may be the start of a marker, or its length if there is none."""
    earliest = max(len(text) - max(map(len, markers), default=0) + 1, 0)
    starts = (at for at in range(earliest, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(starts, len(text))


def is_cut_off(markup: str, text: str) -> bool:
    """Whether `text` is a start of `markup` that holds a whole tag, and so cannot be ordinary text."""
    return markup.startswith(text) and bool(first_tag(text))


@lru_cache(maxsize=256)
def _pattern(markup: str) -> re.Pattern[str]:
    words = TAG.sub(r" \g<0> ", markup).split()
    return re.compile("".join(rf"\s*+{re.escape(word)}" for word in words))


def after(markup: str, text: str, at: int) -> int | None:
    """The offset just past `markup`, if that comes next. A model may write other white space than its template."""
    return match.end() if (match := _pattern(markup).match(text, at)) else None


def past(markup: str, text: str, at: int) -> int:
    """Like `after`, for markup that must come next."""
    if (end := after(markup, text, at)) is None:
        raise MalformedError
    return end


def past_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at
