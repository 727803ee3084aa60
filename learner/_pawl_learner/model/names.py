"""Finds people's names and addresses, with a model for named entities."""

import logging
from functools import cache, cached_property
from typing import Any

from transformers import pipeline

from _pawl_core import first_line
from _pawl_core.modeling import without_load_report
from _pawl_core.privacy import possible_names, words_in

log = logging.getLogger(__name__)

# A text that is longer than the model's context is read in windows, which share this many tokens.
_OVERLAP = 32


class NameFinder:
    def __init__(self, model: str) -> None:
        self._model = model

    def can_read(self, text: str) -> bool:
        """Whether the model has loaded, and knows the text's script."""
        if self._tagger is None:
            return False
        tokenizer = self._tagger.tokenizer
        return tokenizer.unk_token not in tokenizer.tokenize(" ".join(words_in(text)))

    def names_in(self, text: str) -> set[str]:
        """The words of the text's names. A place counts only with a person or a number, as in an address."""
        if self._tagger is None:
            return possible_names(text)
        found = [each for each in self._tagger(text, stride=_OVERLAP) if each["entity_group"] in ("PER", "LOC")]
        is_personal = any(
            each["entity_group"] == "PER" or any(map(str.isdigit, text[max(each["start"] - 3, 0) : each["end"] + 2]))
            for each in found
        )
        return words_in(" ".join(text[each["start"] : each["end"]] for each in found)) if is_personal else set()

    @cached_property
    def _tagger(self) -> Any:
        try:
            return _load(self._model) if self._model else None
        except (OSError, ValueError) as error:
            log.warning("privacy.name_model cannot be loaded, so names are told by capitals: %s", first_line(error))
            return None


@cache
def _load(model: str) -> Any:
    with without_load_report():
        return pipeline("token-classification", model, aggregation_strategy="first", device="cpu")
