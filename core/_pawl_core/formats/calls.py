"""The syntax of a model's tool calls."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson
from msgspec import Struct

from _pawl_core.formats.arguments import JSON, Arguments, Spans, TaggedArguments
from _pawl_core.formats.markup import MalformedError, after, first_tag, past, past_space
from _pawl_core.formats.written_call import WrittenCall
from _pawl_core.json import Json, loads_exact

_NAME = re.compile(r"[\w./-]+")
# Llama writes either, whatever its template shows.
_ARGUMENT_KEYS = ("arguments", "parameters")


class CallSyntax(Struct, frozen=True):
    """A reply's calls are `first`, each call with `between` them, and `last`.

    A call is `open`, its name, `after_name`, its arguments and `close`. With an `envelope`, the part between `open`
    and `close` is instead one JSON object, which has the name and the arguments under those two keys.
    """

    open: str
    close: str
    arguments: Arguments = JSON
    after_name: str = ""
    envelope: tuple[str, str] | None = None
    first: str = ""
    # None if a reply can make only one call.
    between: str | None = ""
    last: str = ""
    # What lies between a reply's text and its calls, or None if a reply cannot have both.
    after_text: str | None = ""

    @property
    def stands_alone(self) -> bool:
        """Whether each call has tags of its own at both ends, and no markup joins it to the others."""
        joins = self.first + (self.between or "") + self.last
        return bool(first_tag(self.open) and first_tag(self.close)) and not joins.strip()

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        """Takes each call's name and arguments."""
        if len(calls) > 1 and self.between is None:
            raise ValueError("this model makes one call at a time")
        return self.first + (self.between or "").join(self._write_one(*call) for call in calls) + self.last

    def _write_one(self, name: str, arguments: Json) -> str:
        if self.envelope:
            return (
                self.open + self.arguments.write(dict(zip(self.envelope, (name, arguments), strict=True))) + self.close
            )
        return self.open + name + self.after_name + self.arguments.write(arguments) + self.close

    def read(self, text: str, start: int, schemas: Mapping[str, Json]) -> tuple[list[WrittenCall], int]:
        """Reads the calls that follow one another from `start`, and returns where they end. Raises MalformedError."""
        calls = [self._read_one(text, start, past(self.first + self.open, text, start), schemas)]
        while self.between is not None and (at := after(self.between + self.open, text, calls[-1].end)) is not None:
            try:
                calls.append(self._read_one(text, past_space(text, calls[-1].end), at, schemas))
            except MalformedError:
                break
        return calls, _past_closing(self.last, text, calls[-1].end)

    def _read_one(self, text: str, start: int, at: int, schemas: Mapping[str, Json]) -> WrittenCall:
        if self.envelope:
            return self._read_envelope(text, start, at, *self.envelope)
        name_start = past_space(text, at)
        name = _name_at(text, name_start, schemas)
        name_span = name_start, name_start + len(name)
        spans: Spans = {}
        at = past(self.after_name, text, name_span[1])
        if isinstance(self.arguments, TaggedArguments):
            arguments = self.arguments.read(text, at, spans, schemas.get(name, {}))
            # Only the closing tag shows that no argument was cut off.
            end = past(self.close, text, spans[()].end)
            # A last value that lacks its closing tag would run on into the next call.
            if _is_irregular(spans) and self.close.strip() and self.close.strip() in text[at : spans[()].end]:
                raise MalformedError
        else:
            arguments = self.arguments.read(text, at, spans)
            end = _past_closing(self.close, text, spans[()].end)
        return WrittenCall(text, start, end, name, name_span, arguments, spans, _is_irregular(spans))

    def _read_envelope(self, text: str, start: int, at: int, name_key: str, arguments_key: str) -> WrittenCall:
        spans: Spans = {}
        call = JSON.read(text, at, spans)
        key = next((key for key in (arguments_key, *_ARGUMENT_KEYS) if key in call), None)
        name, arguments = call.get(name_key), call[key] if key else {}
        has_extras = bool(call.keys() - {name_key, key, "type"}) or _is_irregular(spans)
        inner = {path[1:]: span for path, span in spans.items() if path[:1] == (key,)}
        if self.first + self.open and isinstance(arguments, str | None):
            arguments, inner, has_extras = _unquoted(arguments or "{}"), {}, True
        # With no tag before it, an object that has only a name is an answer.
        if not (isinstance(name, str) and isinstance(arguments, dict) and (key or self.first + self.open)):
            raise MalformedError
        end = _past_closing(self.close, text, spans[()].end)
        return WrittenCall(text, start, end, name, spans[name_key,].inner, arguments, inner, has_extras)


def _name_at(text: str, at: int, offered: Iterable[str]) -> str:
    """Any usual name, since a model may make one up, or an offered one with other characters."""
    names = [name for name in offered if text.startswith(name, at) and not _NAME.fullmatch(name)]
    if not (name := max([*names, usual[0] if (usual := _NAME.match(text, at)) else ""], key=len)):
        raise MalformedError
    return name


def _unquoted(arguments: str) -> Any:
    """Some models write their arguments as OpenAI's API has them, in a string."""
    try:
        return loads_exact(arguments)
    except orjson.JSONDecodeError:
        raise MalformedError from None


def _is_irregular(spans: Spans) -> bool:
    return any(span.is_irregular for span in spans.values())


def _past_closing(markup: str, text: str, at: int) -> int:
    """A reply that ends after a whole call may leave out its closing tags, as on vLLM."""
    return at if past_space(text, at) == len(text) else past(markup, text, at)
