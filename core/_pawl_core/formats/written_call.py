"""A tool call as it stands in a reply's text."""

from dataclasses import dataclass
from typing import Any

from _pawl_core.formats.arguments import Arguments, Spans
from _pawl_core.json import Json, JsonPath

# An edit includes this many following characters, so that it is tokenised as it would be in place.
_LOOKAHEAD = 64


@dataclass(frozen=True)
class Edit:
    """An alternative to a reply: the same text up to `offset`, and then `text`."""

    offset: int
    text: str


@dataclass
class WrittenCall:
    """A well-formed call. It locates the call's parts, and builds edits that change one.

    A `path` leads from the arguments to a value, and `container` is the path of an object or a list.
    """

    # The whole reply, and the call's offsets in it.
    text: str
    start: int
    end: int
    name: str
    name_span: tuple[int, int]
    arguments: Json
    # It is empty if the call leaves its arguments out.
    spans: Spans
    # Whether an engine drops or mends part of it, such as a repeated key, or a member beside its name and arguments.
    has_extras: bool = False

    def with_name(self, name: str) -> Edit:
        start, end = self.name_span
        return Edit(start, name + self._from(end))

    def with_value(self, path: JsonPath, value: Any) -> Edit:
        span = self.spans[path]
        return Edit(span.start, self._syntax(path[:-1]).write_value(value) + self._from(span.end))

    def skipping_to(self, path: JsonPath, later: str | int) -> Edit:
        """Leaves out the members from the one at `path` up to its sibling `later`."""
        return Edit(self.spans[path].member[0], self._from(self.spans[*path[:-1], later].member[0]))

    def closing_after(self, container: JsonPath, last: str | int | None) -> Edit:
        """Ends an object or a list after the member `last`, or leaves it empty if that is None."""
        start, end = self.spans[container].inner
        return Edit(start if last is None else self.spans[*container, last].member[1], self._from(end))

    def adding_before(self, path: JsonPath, key: str) -> Edit:
        return Edit(self.spans[path].member[0], self._syntax(path[:-1]).write_key(key))

    def adding_after(self, container: JsonPath, last: str | int | None, key: str | None) -> Edit:
        """Appends a member. In a list it has no key, and begins as the last member does."""
        offset, syntax = self.closing_after(container, last).offset, self._syntax(container)
        if key is None:
            assert last is not None
            return Edit(offset, syntax.comma + self._from(self.spans[*container, last].start))
        return Edit(offset, syntax.comma * (last is not None) + syntax.write_key(key))

    def _syntax(self, container: JsonPath) -> Arguments:
        syntax = self.spans[container].syntax
        assert syntax is not None
        return syntax

    def _from(self, offset: int) -> str:
        return self.text[offset : offset + _LOOKAHEAD]
