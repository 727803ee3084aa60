"""The tokenizer, and what the learner must know about single tokens."""

from functools import cache
from typing import Any

from _pawl_core import hermes
from _pawl_learner.types import Slot

_PATTERNS = {"string": (hermes.STRING_PART, hermes.STRING_END), "number": (hermes.NUMBER_PART, hermes.NUMBER_END)}


class Vocabulary:
    def __init__(self, tokenizer: Any, stops: frozenset[int], size: int) -> None:
        self._size = size
        self.tokenizer = tokenizer
        self.backend = tokenizer.backend_tokenizer
        self.stops = stops
        self.controls = stops | set(tokenizer.added_tokens_decoder)
        self.call_opener: int = self.backend.encode(hermes.OPEN, add_special_tokens=False).ids[0]
        self._text = cache(lambda token: self.backend.decode([token], skip_special_tokens=False))

    def knows(self, tokens: list[int]) -> bool:
        return max(tokens) < self._size

    def fits(self, token: int, slot: Slot, sampled: int) -> bool:
        """Whether `token` is a valid alternative to `sampled`. Another letter case or spacing is none."""
        text = self._text(token)
        if text.strip().lower() == self._text(sampled).strip().lower():
            return False
        if slot.kind == "prose":
            return slot.may_end or (token not in self.controls and token != self.call_opener and not _is_blank(text))
        part, end = _PATTERNS[slot.kind]
        return token not in self.controls and bool(part.fullmatch(text) or (slot.may_end and end.fullmatch(text)))


def _is_blank(text: str) -> bool:
    """A lone space does not count as blank, since some tokenizers put one before every number."""
    return text != " " and not text.strip()
