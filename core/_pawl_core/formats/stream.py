"""Reads a reply as its text arrives, in time linear in its length.

It gives out only what no later text can change. At the end `ModelFormat.read` reads the whole, and what is left of that
is given out, so the parts add up to the same however the text was cut.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from _pawl_core.formats.markup import MalformedError, after, partial_marker_start
from _pawl_core.formats.model_format import ModelFormat
from _pawl_core.json import Json

# Each attempt reads the call from its start.
_MAX_ATTEMPTS = 16


@dataclass
class ReplyDelta:
    """What some new text adds to a reply."""

    thought: str = ""
    content: str = ""
    # Each call's name and arguments.
    calls: list[tuple[str, Json]] = field(default_factory=list)


class Trimmer:
    """Holds white space back until more text follows it."""

    def __init__(self, *, keeps_leading: bool = False) -> None:
        self._has_begun = keeps_leading
        self._space: list[str] = []

    def add(self, text: str) -> str:
        if not self._has_begun:
            text = text.lstrip()
            self._has_begun = bool(text)
        if not (words := text.rstrip()):
            self._space.append(text)
            return ""
        ready, self._space = "".join(self._space) + words, [text[len(words) :]]
        return ready


class ReplyStream:
    """The arguments are those of `ModelFormat.read`."""

    def __init__(self, model_format: ModelFormat, schemas: Mapping[str, Json] | None, *, in_thought: bool) -> None:
        self._format, self._schemas, self._in_thought = model_format, schemas, in_thought
        self._syntaxes = model_format.calls if schemas is not None else ()
        self._call_markers = list(map(model_format.call_marker, self._syntaxes))
        self._channel_markers = channels.markers if (channels := model_format.channels) else []
        self._pieces: list[str] = []
        self._thought_length = self._content_length = self._call_count = 0
        self._delta = ReplyDelta()

        # Each state takes new text. If that leads to another state, it returns what is left for that one.
        self._state: Callable[[str], str] = self._before_thought if model_format.thought else self._before_answer
        self._held: list[str] = []
        # The end of the text, where that may be the start of some markup.
        self._tail = ""
        self._trimmer = Trimmer(keeps_leading=True)
        self._has_thought = False
        self._attempts = 0

    def add(self, text: str, *, last: bool) -> ReplyDelta:
        self._pieces.append(text)
        if last:
            return self._rest()
        delta = self._delta = ReplyDelta()
        while text:
            text = self._state(text)
        self._thought_length += len(delta.thought)
        self._content_length += len(delta.content)
        self._call_count += len(delta.calls)
        return delta

    def _rest(self) -> ReplyDelta:
        reply = self._format.read("".join(self._pieces), self._schemas, in_thought=self._in_thought)
        calls = [(call.name, call.arguments) for call in reply.calls[self._call_count :]]
        return ReplyDelta(reply.thought[self._thought_length :], reply.content[self._content_length :], calls)

    def _opening(self, markup: str, text: str) -> tuple[str, int | None] | None:
        """Holds text until it shows whether it begins with `markup`. Then returns it, and the offset past that."""
        self._held.append(text)
        if text.isspace():
            return None
        text = "".join(self._held)
        end = after(markup, text, 0) if markup else None
        if end is None and "".join(markup.split()).startswith("".join(text.split())):
            return None
        self._held = []
        return text, end

    def _until(self, markers: list[str], text: str) -> tuple[str, str]:
        """Splits new text at the first marker. The second part is empty if there is none yet."""
        text = self._tail + text
        if starts := [at for marker in markers if (at := text.find(marker)) >= 0]:
            self._tail = ""
            # Another marker may have begun before it.
            start = min(*starts, partial_marker_start(text, markers))
            return text[:start], text[start:]
        safe = partial_marker_start(text, markers)
        self._tail = text[safe:]
        return text[:safe], ""

    def _before_thought(self, text: str) -> str:
        assert self._format.thought is not None
        if not (opening := self._opening(self._format.thought.open, text)):
            return ""
        text, end = opening
        self._has_thought = end is not None or self._in_thought
        self._state = self._thinking if self._has_thought else self._before_answer
        self._trimmer = Trimmer(keeps_leading=not self._has_thought)
        return text[end:]

    def _thinking(self, text: str) -> str:
        assert self._format.thought is not None
        close = self._format.thought.close.strip()
        thought, rest = self._until([close], text)
        self._delta.thought += self._trimmer.add(thought)
        if rest:
            self._state, self._trimmer = self._before_answer, Trimmer(keeps_leading=True)
        return rest.removeprefix(close)

    def _before_answer(self, text: str) -> str:
        if not (opening := self._opening(self._format.answer_open, text)):
            return ""
        text, end = opening
        self._state = self._answering
        if end is not None:
            self._call_markers = []
            return text[end:]
        unmarked = (each for each, marker in zip(self._syntaxes, self._call_markers, strict=True) if not marker)
        if any(not syntax.envelope or text.lstrip().startswith("{") for syntax in unmarked):
            self._state = self._waiting
        self._call_markers = list(filter(None, self._call_markers))
        return text.lstrip() if self._has_thought else text

    def _answering(self, text: str) -> str:
        prose, rest = self._until(self._call_markers + self._channel_markers, text)
        self._delta.content += self._trimmer.add(prose)
        if rest:
            stands_alone = len(self._syntaxes) == 1 and self._syntaxes[0].stands_alone
            self._state, self._attempts = self._calling if stands_alone else self._waiting, 0
        return rest

    def _calling(self, text: str) -> str:
        """Gives a call out as soon as its closing tag has come."""
        assert self._schemas is not None
        (syntax,) = self._syntaxes
        close = syntax.close.split()[-1]
        recent = self._tail + text
        if (at := recent.find(close)) < 0:
            self._held.append(text)
            self._tail = recent[-len(close) :]
            return ""
        end = at + len(close) - len(self._tail)
        self._held.append(text[:end])
        self._tail, self._attempts = "", self._attempts + 1
        with suppress(MalformedError):
            written = "".join(self._held)
            call = syntax.read(written, 0, self._schemas)[0][0]
            self._delta.calls.append((call.name, call.arguments))
            self._state, self._held, self._trimmer = self._answering, [], Trimmer(keeps_leading=True)
            return written[call.end :] + text[end:]
        if self._attempts >= _MAX_ATTEMPTS:
            self._state = self._waiting
        return text[end:]

    def _waiting(self, _: str) -> str:
        """Only the end of the reply shows what this text is."""
        return ""
