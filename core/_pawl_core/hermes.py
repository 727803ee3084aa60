"""The Hermes tool-call format: a JSON object with `name` and `arguments`, between two tags."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import orjson

from _pawl_core.json import JsonPath, loads_exact
from _pawl_core.records import Json

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

BLOCK = re.compile(f"{OPEN}(.*?)(?:{CLOSE}|\\Z)", re.DOTALL)

# What may stand between a string's quotes, and what may end one.
STRING_PART = re.compile(r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrtu])*\\?')
STRING_END = re.compile(STRING_PART.pattern + r'"(?:[\]}\s]*|[\]}]*,.*)')
NUMBER_PART = re.compile(r"\s?-?[\d.]+|\s?-")
NUMBER_END = re.compile(r"[\]}]+\s*|[\]}]*,.*")

_ATOM = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*")(?P<colon>\s*:)?|[\[\]{}]|[^\s\[\]{},:"]+')
# Enough of the text after an edit for its last token to come out as it would in place.
_LOOKAHEAD = 8
# And enough to tell one key from another.
_KEY_CHARACTERS = 64


def parse_call(body: str) -> Json | None:
    """The call written between the tags, or None if it is malformed."""
    try:
        call = loads_exact(body)
    except orjson.JSONDecodeError:
        return None
    return call if isinstance(call, dict) and isinstance(call.get("name"), str) else None


@dataclass(frozen=True)
class Edit:
    """Another way for a reply to go: the same up to `offset`, and then `text` and whatever may follow it."""

    offset: int
    text: str


@dataclass
class _Span:
    # Where its key begins, or the value itself in a list.
    member: int
    start: int
    end: int


class WrittenCall:
    """A well-formed call in a reply's text: where its parts lie, and how it would read with one of them changed.

    A path leads from the arguments to a value.
    """

    def __init__(self, text: str, block: re.Match[str], call: Json, spans: dict[JsonPath, _Span]) -> None:
        self._text = text
        self._spans = spans
        self.start, self.end = block.span()
        self.name: str = call["name"]
        self.arguments: Any = call.get("arguments", {})
        self.has_arguments = "arguments" in call

    def span(self, path: JsonPath) -> tuple[int, int]:
        """Of a string's characters without its quotes, or of another value."""
        span = self._span(path)
        quoted = self._text[span.start] == '"'
        return span.start + quoted, span.end - quoted

    def with_name(self, name: str) -> Edit:
        return self._replacing(self._spans["name",], name)

    def with_value(self, path: JsonPath, value: Any) -> Edit:
        return self._replacing(self._span(path), value)

    def skipping_to(self, path: JsonPath, later: str | int) -> Edit:
        """Leaves out the members from that at `path` up to a later one."""
        return Edit(self._span(path).member, self._from(self._span((*path[:-1], later)).member, _KEY_CHARACTERS))

    def closing_after(self, holder: JsonPath, last: str | int | None) -> Edit:
        """Ends an object or a list after that member, or with none."""
        offset = self._span(holder).start + 1 if last is None else self._span((*holder, last)).end
        return Edit(offset, self._from(self._span(holder).end - 1))

    def adding_before(self, path: JsonPath, key: str) -> Edit:
        return Edit(self._span(path).member, f"{_spelled(key)}: ")

    def adding_after(self, holder: JsonPath, last: str | int | None, key: str | None) -> Edit:
        """One more member at the end. In a list it has no key, and begins as the last one does."""
        offset = self.closing_after(holder, last).offset
        if key is None:
            assert last is not None
            return Edit(offset, f", {self._from(self._span((*holder, last)).start, 2)}")
        return Edit(offset, f"{', ' * (last is not None)}{_spelled(key)}: ")

    def _span(self, path: JsonPath) -> _Span:
        return self._spans["arguments", *path]

    def _replacing(self, span: _Span, value: Any) -> Edit:
        return Edit(span.start, _spelled(value) + self._from(span.end))

    def _from(self, offset: int, length: int = _LOOKAHEAD) -> str:
        return self._text[offset : offset + length]


def written_calls(text: str) -> list[WrittenCall | None]:
    """None for one that is malformed, or has a key twice."""

    def read(block: re.Match[str]) -> WrittenCall | None:
        call = parse_call(block[1])
        if call is None or call.keys() - {"name", "arguments"} or (spans := _spans(text, *block.span(1))) is None:
            return None
        return WrittenCall(text, block, call, spans)

    return list(map(read, BLOCK.finditer(text)))


def _spans(text: str, start: int, end: int) -> dict[JsonPath, _Span] | None:
    """Of every value in some well-formed JSON."""
    spans: dict[JsonPath, _Span] = {}
    holders: list[JsonPath] = []
    sizes: Counter[JsonPath] = Counter()
    key: re.Match[str] | None = None
    for atom in _ATOM.finditer(text, start, end):
        if atom["colon"]:
            key = atom
        elif atom[0] in ("]", "}"):
            spans[holders.pop()].end = atom.end()
        else:
            path: JsonPath = ()
            if holders:
                path = (*holders[-1], orjson.loads(key["string"]) if key else sizes[holders[-1]])
                sizes[holders[-1]] += 1
            if path in spans:
                return None
            spans[path], key = _Span((key or atom).start(), *atom.span()), None
            if atom[0] in ("[", "{"):
                holders.append(path)
    return spans


def _spelled(value: Any) -> str:
    return orjson.dumps(value).decode()
