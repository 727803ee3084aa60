"""Which of a call's arguments and values the user spoke of, going by their words alone.

This is only evidence for `blame.py`, which learns from an agent's own thumbs how far it holds there.
"""

import re
from collections.abc import Iterable
from typing import Any

from _pawl_core import Json, text_of
from _pawl_core.privacy import COMMON_WORDS, words_in

# Words that agree in this many letters count as the same, so that "travelling" mentions `travelers`.
_STEM = 5
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class Mentions:
    def __init__(self, messages: Iterable[Json]) -> None:
        self._words = words_in(" ".join(text_of(each) for each in messages if each["role"] == "user"))
        self._stems = {word[:_STEM] for word in self._words}

    def of_key(self, key: str, declared: Iterable[str]) -> bool:
        """Whether the user used a word that is in this argument's name, and in no other's."""
        others = {stem for each in declared if each != key for stem in _stems_of(each)}
        return not self._stems.isdisjoint(_stems_of(key) - others)

    def of_value(self, value: Any, taken: Iterable[Any] = ()) -> bool:
        """Whether the user used all of its words. Those of the `taken` values are accounted for already."""
        words = _words_of(value) - {word for each in taken for word in _words_of(each)}
        return bool(words - COMMON_WORDS) and words <= self._words


def _stems_of(key: str) -> set[str]:
    return {word[:_STEM] for word in words_in(_CAMEL_HUMP.sub(" ", key)) - COMMON_WORDS}


def _words_of(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return {word for each in (value.values() if isinstance(value, dict) else value) for word in _words_of(each)}
    return set() if value is None or isinstance(value, bool) else words_in(str(value))
