"""The Hermes tool-call format: a JSON object with `name` and `arguments`, between two tags."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import orjson

from _pawl_core.json import Json, JsonPath, loads_exact

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

BLOCK = re.compile(f"{OPEN}(.*?)(?:{CLOSE}|\\Z)", re.DOTALL)

# These match the text of a token that continues, or that ends, a JSON string or number.
STRING_PART = re.compile(r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrtu])*\\?')
STRING_END = re.compile(STRING_PART.pattern + r'"(?:[\]}\s]*|[\]}]*,.*)')
NUMBER_PART = re.compile(r"\s?-?[\d.]+|\s?-")
NUMBER_END = re.compile(r"[\]}]+\s*|[\]}]*,.*")

_JSON_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*")(?P<colon>\s*:)?|[\[\]{}]|[^\s\[\]{},:"]+')
# An edit includes this many following characters, so that its last token is tokenised as it would be in place.
_LOOKAHEAD = 8
# This many characters are enough to tell one key from another.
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
    """An alternative to a reply: the same text up to `offset`, and then `text`."""

    offset: int
    text: str


@dataclass
class _Span:
    # The offset of the value's key, or of the value itself in a list.
    member: int
    start: int
    end: int


class WrittenCall:
    """A well-formed tool call in a reply's text. It locates the call's parts, and builds edits that change one.

    A `path` leads from the arguments to a value, and `container` is the path of an object or a list.
    """

    def __init__(self, text: str, block: re.Match[str], call: Json, spans: dict[JsonPath, _Span]) -> None:
        self._text = text
        self._spans = spans
        self.start, self.end = block.span()
        self.name: str = call["name"]
        self.arguments: Any = call.get("arguments", {})
        self.has_arguments = "arguments" in call

    def span(self, path: JsonPath) -> tuple[int, int]:
        """The start and end offsets of a value. Those of a string leave out its quotes."""
        span = self._span(path)
        quoted = self._text[span.start] == '"'
        return span.start + quoted, span.end - quoted

    def key_span(self, path: JsonPath) -> tuple[int, int]:
        """The start and end offsets of the key of the value at `path`, without its quotes."""
        span = self._span(path)
        return span.member + 1, self._text.rindex('"', span.member, span.start)

    def with_name(self, name: str) -> Edit:
        return self._replacing(self._spans["name",], name)

    def with_value(self, path: JsonPath, value: Any) -> Edit:
        return self._replacing(self._span(path), value)

    def skipping_to(self, path: JsonPath, later: str | int) -> Edit:
        """Leaves out the members from the one at `path` up to its sibling `later`."""
        return Edit(self._span(path).member, self._from(self._span((*path[:-1], later)).member, _KEY_CHARACTERS))

    def closing_after(self, container: JsonPath, last: str | int | None) -> Edit:
        """Ends an object or a list after the member `last`, or leaves it empty if that is None."""
        offset = self._span(container).start + 1 if last is None else self._span((*container, last)).end
        return Edit(offset, self._from(self._span(container).end - 1))

    def adding_before(self, path: JsonPath, key: str) -> Edit:
        return Edit(self._span(path).member, f"{_json_text(key)}: ")

    def adding_after(self, container: JsonPath, last: str | int | None, key: str | None) -> Edit:
        """Appends a member. In a list it has no key, and begins as the last member does."""
        offset = self.closing_after(container, last).offset
        if key is None:
            assert last is not None
            return Edit(offset, f", {self._from(self._span((*container, last)).start, 2)}")
        return Edit(offset, f"{', ' * (last is not None)}{_json_text(key)}: ")

    def _span(self, path: JsonPath) -> _Span:
        return self._spans["arguments", *path]

    def _replacing(self, span: _Span, value: Any) -> Edit:
        return Edit(span.start, _json_text(value) + self._from(span.end))

    def _from(self, offset: int, length: int = _LOOKAHEAD) -> str:
        return self._text[offset : offset + length]


def written_calls(text: str) -> list[WrittenCall | None]:
    """Every tool call in a reply, with None in place of one that is malformed or repeats a key."""

    def read(block: re.Match[str]) -> WrittenCall | None:
        call = parse_call(block[1])
        if call is None or call.keys() - {"name", "arguments"} or (spans := _spans(text, *block.span(1))) is None:
            return None
        return WrittenCall(text, block, call, spans)

    return list(map(read, BLOCK.finditer(text)))


def _spans(text: str, start: int, end: int) -> dict[JsonPath, _Span] | None:
    """Locates every value in the well-formed JSON at `text[start:end]`."""
    spans: dict[JsonPath, _Span] = {}
    containers: list[JsonPath] = []
    sizes: Counter[JsonPath] = Counter()
    key: re.Match[str] | None = None
    for token in _JSON_TOKEN.finditer(text, start, end):
        if token["colon"]:
            key = token
        elif token[0] in ("]", "}"):
            spans[containers.pop()].end = token.end()
        else:
            path: JsonPath = ()
            if containers:
                path = (*containers[-1], orjson.loads(key["string"]) if key else sizes[containers[-1]])
                sizes[containers[-1]] += 1
            if path in spans:
                return None
            spans[path], key = _Span((key or token).start(), *token.span()), None
            if token[0] in ("[", "{"):
                containers.append(path)
    return spans


def _json_text(value: Any) -> str:
    return orjson.dumps(value).decode()
