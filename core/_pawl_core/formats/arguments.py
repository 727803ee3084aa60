"""The two ways in which models write a call's arguments. Each can write them, and read them with their offsets."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import orjson
from msgspec import Struct
from msgspec.structs import replace

from _pawl_core.formats.markup import MalformedError, after, past, past_space
from _pawl_core.json import MAX_DEPTH, Json, JsonPath, loads_exact

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"' + r"|'(?:[^'\\]|\\.)*+'", re.DOTALL)
_BARE_VALUE = re.compile(r"[^\s,)\]}]+")
_BARE_KEY = re.compile(r"[^\n:=,()\[\]{}]+")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_MAX_KEY_LENGTH = 256


@dataclass
class Span:
    """Where a value lies in a reply's text. All are offsets into that."""

    start: int
    end: int
    # The length of the quote or bracket at each end.
    margin: int = 0
    # The syntax of its members, if it is an object or a list.
    syntax: "Arguments | None" = None
    # The value with its key and any tags, and the key without its quotes.
    member: tuple[int, int] = (0, 0)
    key: tuple[int, int] = (0, 0)
    # The text that ends the value, where JSON's rules do not say.
    closer: str = ""
    # Its key came before, or its closing tag is missing. Engines let both pass.
    is_irregular: bool = False

    @property
    def inner(self) -> tuple[int, int]:
        return self.start + self.margin, self.end - self.margin


Spans: TypeAlias = dict[JsonPath, Span]


class LiteralArguments(Struct, frozen=True, tag="literal"):
    """A JSON object, or a relative of one: Gemma's `{city:<|"|>Oslo<|"|>}`, or Python's `(city='Oslo')`."""

    brackets: str = "{}"
    # A quote of several characters is a token of its own, and its strings have no escapes.
    quote: str = '"'
    quotes_keys: bool = True
    colon: str = ": "
    comma: str = ", "
    python_words: bool = False
    sorts_keys: bool = False

    @property
    def is_json(self) -> bool:
        return (self.brackets, self.quote, self.quotes_keys) == ("{}", '"', True)

    def write(self, arguments: Json) -> str:
        keys = sorted(arguments, key=str.lower) if self.sorts_keys else arguments
        members = (self.write_key(key) + self.write_value(arguments[key]) for key in keys)
        return self.brackets[0] + self.comma.join(members) + self.brackets[1]

    def write_key(self, key: str) -> str:
        return (self.write_value(key) if self.quotes_keys else key) + self.colon

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return self.nested.write(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        if isinstance(value, str) and len(self.quote) > 1:
            return self.quote + value + self.quote
        is_python = self.quote == "'" if isinstance(value, str) else self.python_words
        return repr(value) if is_python else json.dumps(value, ensure_ascii=False)

    def read(self, text: str, at: int, spans: Spans, path: JsonPath = ()) -> Json:
        """Reads the object that comes next, and adds it and its values to `spans`."""
        members: Json = {}
        start = past(self.brackets[0], text, at) - 1
        at = start + 1
        while (end := after(self.brackets[1], text, at)) is None:
            member = past_space(text, past(",", text, at) if members else at)
            key, key_span = self._read_key(text, member)
            is_repeat = key in members
            members[key] = self.read_value(text, past(self.colon, text, key_span.end), spans, (*path, key))
            span = spans[*path, key]
            span.member, span.key, at = (member, span.end), key_span.inner, span.end
            span.is_irregular = is_repeat
        spans[path] = Span(start, end, 1, self)
        return members

    def read_value(self, text: str, at: int, spans: Spans, path: JsonPath) -> Any:
        at = past_space(text, at)
        if len(path) >= MAX_DEPTH:
            raise MalformedError
        if text.startswith("{", at):
            return self.nested.read(text, at, spans, path)
        if text.startswith("[", at):
            return self._read_list(text, at, spans, path)
        value, spans[path] = self._read_string(text, at) or self._read_bare(text, at)
        return value

    @property
    def nested(self) -> "LiteralArguments":
        """Only the outermost level of a Python call is written as keywords."""
        return self if self.brackets == "{}" else replace(self, brackets="{}", quotes_keys=True, colon=": ")

    def _read_list(self, text: str, start: int, spans: Spans, path: JsonPath) -> list[Any]:
        items: list[Any] = []
        at = start + 1
        while (end := after("]", text, at)) is None:
            here = (*path, len(items))
            items.append(self.read_value(text, past(",", text, at) if items else at, spans, here))
            span = spans[here]
            span.member, at = (span.start, span.end), span.end
        spans[path] = Span(start, end, 1, self)
        return items

    def _read_key(self, text: str, at: int) -> tuple[str, Span]:
        if quoted := self._read_string(text, at):
            return quoted
        if self.quotes_keys or not (bare := _BARE_KEY.match(text, at)):
            raise MalformedError
        return (key := bare[0].rstrip()), Span(at, at + len(key))

    def _read_string(self, text: str, at: int) -> tuple[str, Span] | None:
        if (size := len(self.quote)) > 1:
            if not text.startswith(self.quote, at):
                return None
            if (end := text.find(self.quote, at + size)) < 0:
                raise MalformedError
            return text[at + size : end], Span(at, end + size, size, closer=self.quote)
        if not (quoted := _QUOTED.match(text, at)):
            return None
        return self._unquoted(quoted[0]), Span(*quoted.span(), 1, closer="'" if text[at] == "'" else "")

    def _unquoted(self, literal: str) -> str:
        with suppress(orjson.JSONDecodeError):
            return str(orjson.loads(literal))
        if not self.is_json:
            # Python allows half of a surrogate pair, which cannot be encoded.
            with suppress(ValueError, SyntaxError):
                return str(ast.literal_eval(literal)).encode().decode()
        raise MalformedError

    def _read_bare(self, text: str, at: int) -> tuple[Any, Span]:
        if bare := _BARE_VALUE.match(text, at):
            if bare[0] in _PYTHON_WORDS and not self.is_json:
                return _PYTHON_WORDS[bare[0]], Span(*bare.span())
            with suppress(orjson.JSONDecodeError):
                return loads_exact(bare[0]), Span(*bare.span())
        raise MalformedError


JSON = LiteralArguments()
# Some templates print a value as Python does.
_JSON_OR_PYTHON = (JSON, LiteralArguments(quote="'", python_words=True))


class TaggedArguments(Struct, frozen=True, tag="tagged"):
    """Each argument between tags, as in `<parameter=city>Oslo</parameter>`. A string is raw, and the rest is JSON."""

    key_open: str
    # What lies between a key and its value. Where the two are the same, only the schema tells "12" from 12.
    before_string: str
    before_other: str
    value_close: str
    comma: str = ""
    python_words: bool = False

    def write(self, arguments: Json) -> str:
        return self.comma.join(
            f"{self.key_open}{key}{self.before_string if isinstance(value, str) else self.before_other}"
            f"{self.write_value(value)}{self.value_close}"
            for key, value in arguments.items()
        )

    def write_key(self, key: str) -> str:
        return self.key_open + key + self.before_string

    def write_value(self, value: Any) -> str:
        is_plain = isinstance(value, str) or (self.python_words and not isinstance(value, dict | list))
        return str(value) if is_plain else JSON.write_value(value)

    def read(self, text: str, at: int, spans: Spans, schema: Json) -> Json:
        """Reads the arguments that come next, and adds them and their values to `spans`."""
        members: Json = {}
        start = at
        while (key_start := after(self.comma * bool(members) + self.key_open, text, at)) is not None:
            key_end, value_start, is_string = self._read_key(text, key_start)
            key, closer = text[key_start:key_end], self.value_close.strip()
            if (closed := text.find(closer, value_start)) < 0:
                raise MalformedError
            end, is_irregular = closed + len(closer), key in members
            if (next_key := text.find(self.key_open.strip(), value_start, closed)) >= 0:
                closed, end, is_irregular = next_key, next_key, True
            # The template's own line breaks round a value are no part of it.
            padding, _, _ = self.value_close.partition(closer)
            raw = text[value_start:closed].removesuffix(padding)
            members[key], spans[key,] = raw, Span(value_start, value_start + len(raw))
            if not is_string:
                self._read_typed(text, key, members, spans, schema if is_string is None else None)
            span = spans[key,]
            span.member, span.key, span.is_irregular = (at, end), (key_start, key_end), is_irregular
            span.closer, at = span.closer or self.value_close, span.member[1]
        spans[()] = Span(start, at, 0, self)
        return members

    def _read_key(self, text: str, start: int) -> tuple[int, int, bool | None]:
        """Where the key ends and the value begins, and whether the tags say that it is a string."""
        for end in range(start + 1, min(start + _MAX_KEY_LENGTH, len(text))):
            for markup in (self.before_string, self.before_other):
                if (value := after(markup, text, end)) is not None:
                    padding = markup[len(markup.rstrip()) :]
                    is_string = None if self.before_string == self.before_other else markup == self.before_string
                    return end, value + len(padding) * text.startswith(padding, value), is_string
        raise MalformedError

    def _read_typed(self, text: str, key: str, members: Json, spans: Spans, schema: Json | None) -> None:
        """Replaces a raw value by the JSON that it spells, unless the schema takes it as a string."""
        raw = spans[key,]
        for syntax in _JSON_OR_PYTHON:
            found: Spans = {}
            with suppress(MalformedError):
                value = syntax.read_value(text[: raw.end], raw.start, found, (key,))
                if isinstance(value, str) or text[found[key,].end : raw.end].strip():
                    return
                types = set() if schema is None else _types(schema, key)
                if "string" not in types or (value is None and "null" in types):
                    members[key] = value
                    spans |= found
                return


Arguments: TypeAlias = LiteralArguments | TaggedArguments


def _types(schema: Json, key: str) -> set[str]:
    """Which of "string" and "null" a property may be, through unions and local references."""
    types: set[str] = set()
    seen: set[int] = set()
    pending = [_member(schema, "properties", key)]
    while pending:
        if not isinstance(rule := pending.pop(), dict) or id(rule) in seen:
            continue
        seen.add(id(rule))
        named, listed = rule.get("type"), [*_listed(rule, "enum"), rule.get("const", 0)]
        types.update(each for each in ("string", "null") if each == named or each in _listed(rule, "type"))
        types.update("null" if each is None else "string" for each in listed if isinstance(each, str | None))
        pending += [*_listed(rule, "anyOf"), *_listed(rule, "oneOf"), *_listed(rule, "allOf")]
        if isinstance(target := rule.get("$ref"), str):
            pending.append(_member(schema, *target.split("/")[1:]))
    return types


def _member(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(rule: Json, keyword: str) -> list[Any]:
    return values if isinstance(values := rule.get(keyword), list) else []
