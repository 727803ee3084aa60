"""Which of a call's arguments and values the user spoke of, going by their words alone.

What a request mentions is only evidence: `blame.py` learns from an agent's own thumbs how far it holds there.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from _pawl_core import Json, text_of
from _pawl_core.chat import has_word
from _pawl_core.privacy import COMMON_WORDS, words_in

# Words that agree in this many letters count as the same, so that "travelling" mentions `travelers`.
_STEM = 5
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


def named_in(text: str, names: Collection[str]) -> set[str]:
    """The names that the text has whole, or by a word that is in no other of them."""
    return {name for name in names if has_word(text, name)} | _singled_out(names, _stems_of(text))


class Mentions:
    def __init__(self, messages: Iterable[Json]) -> None:
        self._words = words_in(" ".join(text_of(each) for each in messages if each["role"] == "user"))
        self._stems = {word[:_STEM] for word in self._words}

    def keys_among(self, values: Mapping[str, Sequence[Any]], given: Json) -> set[str]:
        """Those of an object's keys that the user mentioned, by name or by one of the `values` that each may have.

        A word counts only if it is in no other key's name, or in no value that another key was `given`.
        """
        named = _singled_out(values, self._stems)

        def is_mentioned(key: str) -> bool:
            taken = [value for other, value in given.items() if other != key]
            return key in named or bool(self.values_among(values[key], taken))

        return set(filter(is_mentioned, values))

    def values_among(self, values: Iterable[Any], taken: Iterable[Any] = ()) -> list[Any]:
        """The values whose words the user all used. The words of the `taken` values are accounted for already."""
        accounted_for = _words_of(list(taken))
        pairs = ((value, _words_of(value) - accounted_for) for value in values)
        return [value for value, words in pairs if words - COMMON_WORDS and words <= self._words]


def _singled_out(names: Iterable[str], said: set[str]) -> set[str]:
    """The names that have one of the `said` stems to themselves."""
    stems = {name: _stems_of(name) for name in names}
    uses = Counter(stem for own in stems.values() for stem in own)
    return {name for name, own in stems.items() if any(uses[stem] == 1 for stem in own & said)}


def _stems_of(key: str) -> set[str]:
    return {word[:_STEM] for word in words_in(_CAMEL_HUMP.sub(" ", key)) - COMMON_WORDS}


def _words_of(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return {word for each in (value.values() if isinstance(value, dict) else value) for word in _words_of(each)}
    return set() if value is None or isinstance(value, bool) else words_in(str(value))
