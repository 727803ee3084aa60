"""Keeps the details of the conversation that a lesson came from out of other people's prompts."""

import json
import re
from dataclasses import replace

import orjson

from _pawl_core import Interaction, Json, Lesson, text_of
from _pawl_core.privacy import COMMON_WORDS, MASK, mask_words, personal_words, words_in

# How a lesson that gives a whole reply begins.
ANSWER = "the right answer is "
_CALL = re.compile(r"call (?P<name>.+?) with (?P<arguments>.*?)(?:, then (?=call )|$)", re.DOTALL)
# Words that belong to no user: common ones, and those that `rules.py` puts around a lesson's own text.
_PUBLIC_WORDS = COMMON_WORDS | words_in(f"{ANSWER} call true false null; a reviewer said; private")
# Limits of the stemming that lets "refund" match "refunds" and "refunded".
_LONGEST_ENDING, _SHORTEST_STEM = 3, 4


def calls_in(text: str) -> list[Json]:
    """Parses the tool calls out of a lesson's text, as `rules.py` writes them."""
    return [call.groupdict() for call in _CALL.finditer(text)] if text.startswith("call ") else []


def details_of(text: str, source: Interaction | None, names: set[str]) -> str:
    """Returns the words to hide: people's names, and words that the lesson repeats from its conversation."""
    supplied = "\n".join(text_of(each) for step in (source.steps[-1:] if source else []) for each in step.own_messages)
    return " ".join(sorted((personal_words(text, names) | (words_in(text) & words_in(supplied))) - _PUBLIC_WORDS))


def has_free_words(text: str, source: Interaction | None) -> bool:
    """Whether the text has words that are neither common nor in the tools' definitions."""
    tools = orjson.dumps([step.tools for step in source.steps] if source else []).decode()
    return bool(words_in(text) - words_in(tools) - _PUBLIC_WORDS)


def limit_of(lesson: Lesson) -> str | None:
    """Tells the operator which prompts a lesson is limited to, if it is limited."""
    if lesson.edited or not lesson.details or calls_in(text := lesson.text or ""):
        return None
    limit = "only" if text.startswith(ANSWER) else "whole only"
    return f"{limit} for prompts that have these words, unless you edit it: {lesson.details}"


class Recipient:
    """A prompt that is to get lessons. It is shown only those details of a lesson that it contains already."""

    def __init__(self, prompt: str) -> None:
        self._words = words_in(prompt) | _PUBLIC_WORDS
        self._stems = {stem for word in self._words for stem in _stems(word)}

    def shown(self, lesson: Lesson) -> Lesson | None:
        """Returns the lesson with other people's details masked. An answer with gaps, or a bare mask, gives None."""
        request, text = lesson.request, lesson.text or ""
        if request and not (lesson.edited and lesson.details is None):
            request = mask_words(request.replace(MASK, "…"), self._lacks, "…")
        if not lesson.edited:
            details = set(filter(self._lacks, words_in(text if lesson.details is None else lesson.details)))
            if details and text.startswith(ANSWER):
                return None
            text = ", then ".join(_without_arguments(each, details) for each in calls_in(text)) or text
            text = mask_words(text, details.__contains__, MASK)
            if details and not calls_in(text) and words_in(text) <= _PUBLIC_WORDS:
                return None
        return replace(lesson, request=request, text=text)

    def _lacks(self, word: str) -> bool:
        return not (word in self._words or word in self._stems or _stems(word) & self._words)


def _without_arguments(call: Json, hidden: set[str]) -> str:
    """Names the arguments that have hidden words, in place of showing them: a small model would copy the masks."""
    as_written = f"call {call['name']} with {call['arguments']}"
    try:
        arguments = dict(json.loads(call["arguments"]))
    except (TypeError, ValueError):
        return as_written
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in arguments.items()}
    gone = [name for name, text in texts.items() if MASK in text or hidden & words_in(f"{text} {json.dumps(text)}")]
    if not gone:
        return as_written
    kept = json.dumps({name: value for name, value in arguments.items() if name not in gone}, ensure_ascii=False)
    return f"call {call['name']} with {kept}, and take {' and '.join(gone)} from the request"


def _stems(word: str) -> set[str]:
    lengths = range(max(len(word) - _LONGEST_ENDING, _SHORTEST_STEM), len(word))
    return {word[:length] for length in lengths} if word.isalpha() else set()
