"""What a file's columns or keys are called, and how their ratings and dates are spelled."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from time import time
from typing import Any

from _pawl_core import PawlError
from _pawl_dataio.tables import normalise_name

# Each field, and the other names that it goes by.
FIELDS: dict[str, tuple[str, ...]] = {
    "messages": ("conversations",),
    "prompt": ("input", "request", "question", "instruction", "query", "text", "message", "ticket", "user message"),
    # The text that an instruction is about, as in Alpaca's and Dolly's layouts.
    "context": (),
    "response": ("completion", "output", "answer", "reply", "assistant", "choices"),
    "chosen": ("preferred output",),
    "rejected": ("non preferred output",),
    "system": ("system prompt",),
    "history": (),
    "steps": (),
    "tool_calls": (),
    "tools": (),
    "images": (),
    "rating": ("label", "thumb", "thumbs", "feedback", "vote"),
    "score": (),
    "comment": ("comments",),
    "correction": (),
    "correction_calls": (),
    "model_labelled": (),
    "id": (),
    "user": ("user id", "safety identifier"),
    "conversation_id": ("session id",),
    "created": ("created at", "timestamp", "date", "time"),
}
# These columns of an export say where a row came from. An import ignores them without saying so.
_DESCRIPTIVE = {"origin", "version", "revision", "private", "chat_template_kwargs"}

_UP = {"up", "thumbs up", "thumb up", "👍", "good", "like", "liked", "positive", "yes", "y", "true"}
_DOWN = {"down", "thumbs down", "thumb down", "👎", "bad", "dislike", "disliked", "negative", "no", "n", "false"}
# A spreadsheet saves TRUE and FALSE in its own language: here German, French, Spanish, Portuguese, Italian and Dutch.
_UP |= {"wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "ja", "oui", "sí", "sim", "sì"}
_DOWN |= {"falsch", "faux", "falso", "onwaar", "nein", "non", "não", "nee"}
# As Unix seconds, anything smaller would be in 1973, and anything larger is in milliseconds.
_EARLIEST, _LATEST = 10**8, 10**11
_CLOCKS_DIFFER_SECONDS = 86_400


class BadRowError(Exception):
    """The row cannot be imported. The message is the cause."""


class ColumnNames:
    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` has the user's own name for some fields, or an empty one for a field that is not to be read."""
        if unknown := chosen.keys() - FIELDS.keys():
            raise PawlError(f"--column: there is no field {min(unknown)!r}; there are {', '.join(FIELDS)}")
        self._chosen = {normalise_name(name): field for field, name in chosen.items() if name}
        usual = {normalise_name(n): field for field in FIELDS if field not in chosen for n in (field, *FIELDS[field])}
        self._fields = usual | self._chosen

    def fields_among(self, names: Iterable[str]) -> set[str]:
        return {field for name in names if (field := self._fields.get(normalise_name(name)))}

    def missing_from(self, names: Iterable[str]) -> set[str]:
        return self._chosen.keys() - set(map(normalise_name, names))

    def assign(self, names: list[str]) -> tuple[dict[str, int], list[str]]:
        """Returns each field's index in `names`, and the names that are not read. A field's own name beats an alias."""
        indexes: dict[str, list[int]] = {}
        plain = list(map(normalise_name, names))
        instructs = "instruction" in plain and self._fields.get("instruction") == "prompt"
        for at, name in enumerate(plain):
            field = self._fields.get(name)
            if name in ("input", "context") and name not in self._chosen:
                field = "context" if instructs else field if name == "input" else None
            if field:
                indexes.setdefault(field, []).append(at)
        assigned = {}
        for field, found in indexes.items():
            found = [at for at in found if normalise_name(names[at]) == normalise_name(field)] or found
            if len(found) > 1:
                clash = " and ".join(short_repr(names[at]) for at in found[:2])
                raise BadRowError(f"{clash} could both be the {field}; choose with --column {field}=NAME")
            assigned[field] = found[0]
        unread = [name for at, name in enumerate(names) if at not in assigned.values()]
        return assigned, [name for name in unread if name and name not in _DESCRIPTIVE]


def short_repr(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"


def parse_thumb(value: Any) -> bool | None:
    word = normalise_name(re.sub("[\ufe0f\U0001f3fb-\U0001f3ff]", "", str(value)))  # An emoji's style and skin tone.
    return True if word in _UP else False if word in _DOWN else None


def parse_number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text = str(value).strip().replace("\u2212", "-").replace(",", ".")
    with suppress(ValueError):
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return None


def parse_timestamp(value: Any, date_format: str | None) -> float:
    """Returns Unix seconds. A time without an offset is in UTC, so that a file means the same on every machine."""
    seconds = _calendar(str(value).strip(), date_format) or parse_number(value) or 0
    seconds = seconds / 1000 if seconds > _LATEST else seconds
    if not seconds >= _EARLIEST:
        advice = "Unix time or a date such as 2031-05-17 14:00; for others, give --date-format"
        raise BadRowError(
            f"the date {short_repr(value)} is not {f'of the form {date_format}' if date_format else advice}"
        )
    if seconds > time() + _CLOCKS_DIFFER_SECONDS:
        raise BadRowError(f"the date {short_repr(value)} is in the future")
    return seconds


def _calendar(text: str, date_format: str | None) -> float | None:
    with suppress(ValueError, re.error):
        if date_format:
            when = datetime.strptime(text, date_format)
        elif day := re.match(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
            rest = re.sub(r"^ +(?=\d:)", " 0", text[day.end() :].upper()).replace(" UTC", "Z")
            when = datetime.fromisoformat(f"{day[1]}-{day[2]:0>2}-{day[3]:0>2}{rest}")
        else:
            return None
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    return None
