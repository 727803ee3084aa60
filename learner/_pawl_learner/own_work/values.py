"""Varies the values that a model made up for a call. Left alone, it copies a schema's examples and limits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from random import Random
from typing import Any, Self

from _pawl_core.privacy import words_in

_DATE_OR_TIME = re.compile(r"\d[-/:.]\d|\b(19|20)\d\d\b")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_YEARS = range(1900, 2100)
_MAX_FACTOR, _MAX_DAYS = 3, 4 * 365


@dataclass(frozen=True)
class Variation:
    """All of a call's dates move together, and its quantities are scaled alike, so that they keep their order."""

    days: int
    factor: float
    rng: Random

    @classmethod
    def draw(cls, rng: Random) -> Self:
        return cls(rng.randrange(_MAX_DAYS), _MAX_FACTOR ** rng.uniform(-1, 1), rng)

    def of(self, value: Any, name: str) -> Iterator[Any]:
        """Yields other values for the argument `name`, the preferred first. Its schema may refuse any."""
        if isinstance(value, str) and _ISO_DATE.match(value):
            with suppress(ValueError, OverflowError):
                yield f"{date.fromisoformat(value[:10]) + timedelta(self.days)}{value[10:]}"
        elif _is_id(value, name):
            yield type(value)(re.sub(r"\d{1,18}", self._digits, str(value)))
        elif type(value) in (int, float) and abs(value) < 10**15 and value not in _YEARS:
            for scaled in (value * self.factor, value / self.factor):
                yield round(scaled, 2) if value % 1 else round(scaled) or value

    def _digits(self, match: re.Match[str]) -> str:
        return str(self.rng.randrange(10 ** (len(match[0]) - 1), 10 ** len(match[0])))


def is_unguessable(value: Any, name: str) -> bool:
    """Whether it is an id or a date, which a request either states or leaves unknown."""
    return _is_id(value, name) or (isinstance(value, str) and bool(_ISO_DATE.match(value)))


def _is_id(value: Any, name: str) -> bool:
    is_named = bool(words_in(name) & {"id", "number"}) and not name.startswith("number of")
    if isinstance(value, str):
        # One digit alone is more often part of a word, as in "mp3".
        has_digits = re.search(r"\d" if is_named else r"\d\d", value)
        return bool(has_digits) and " " not in value and not _DATE_OR_TIME.search(value)
    return is_named and type(value) is int and 0 <= value < 10**18
