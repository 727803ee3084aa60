"""Keeps the details of the conversation that a lesson came from out of other people's prompts."""

from dataclasses import replace

import orjson

from pawl_core._details import hidden, personal_words, unusual_words, words_in
from pawl_core._private import MASK
from pawl_core._records import Interaction, Lesson, text_of

# What `_lessons.py` puts around a lesson's own words.
_FRAME = words_in("call with then true false null; the right answer is; a reviewer said; private")


def details_of(text: str, source: Interaction | None, names: set[str]) -> str:
    """The words to hide: those of the people named, and those that the lesson repeats from its conversation.

    Any word of a call's values counts. In prose, words in lower case are shared by chance, and do not.
    """
    steps = source.steps[-1:] if source else []
    supplied = "\n".join(text_of(each) for step in steps for each in step.own_messages if each["role"] != "assistant")
    repeated = words_in(text) & (words_in(supplied) if text.startswith("call ") else unusual_words(supplied))
    return " ".join(sorted((personal_words(text, names) | repeated) - _FRAME))


def has_free_words(text: str, source: Interaction | None) -> bool:
    tools = orjson.dumps([step.tools for step in source.steps] if source else []).decode()
    return bool(words_in(text) - words_in(tools) - _FRAME)


def for_reader(lesson: Lesson, known: set[str]) -> Lesson:
    """`known` has the words that the reader's own prompt holds. Of another's request, no others are shown."""
    request, text = lesson.request, lesson.text or ""
    if request and lesson.interaction:
        request = hidden(request.replace(MASK, ""), lambda word: word not in known, "…")
    if not lesson.edited:
        details = words_in(text if lesson.details is None else lesson.details) - known - _FRAME
        text = hidden(text, details.__contains__, MASK)
    return replace(lesson, request=request, text=text)
