"""Finds people's names and addresses, with a model for named entities."""

import logging
from functools import cache, cached_property
from typing import Any

from transformers import pipeline

from pawl_core._details import possible_names, words_in
from pawl_core._errors import first_line

log = logging.getLogger(__name__)

# A text that is longer than the model's context is read in windows, which share this many tokens.
_OVERLAP = 32


class NameFinder:
    def __init__(self, model: str) -> None:
        self._model = model

    @property
    def has_model(self) -> bool:
        return self._tagger is not None

    def names_in(self, text: str) -> set[str]:
        """Their words. A place counts only with a person or a number, as in an address."""
        if self._tagger is None:
            return possible_names(text)
        entities = self._tagger(text, stride=_OVERLAP)
        people, places = (
            words_in(" ".join(text[each["start"] : each["end"]] for each in entities if each["entity_group"] == kind))
            for kind in ("PER", "LOC")
        )
        return people | places if people or any(map(str.isdigit, text)) else set()

    @cached_property
    def _tagger(self) -> Any:
        try:
            return _load(self._model) if self._model else None
        except (OSError, ValueError) as error:
            log.warning("privacy.name_model cannot be loaded, so names are told by capitals: %s", first_line(error))
            return None


@cache
def _load(model: str) -> Any:
    return pipeline("token-classification", model, aggregation_strategy="first", device="cpu")
