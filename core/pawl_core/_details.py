"""Says which words of a text are one person's details, and hides them from a reader who does not have them."""

import re
from collections.abc import Callable, Iterator

# An escaped line break is matched first, or it would join the word after it.
_WORD = re.compile(r"\\[nrt]|([^\W_]+)")
_BEFORE_A_SENTENCE = re.compile(r'(?:\A|[.!?]\s|\n|\\n|\w ")\Z')


def words_of(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _WORD.finditer(text) if match[1])


def words_in(text: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(text) if word}


def unusual_words(text: str) -> set[str]:
    """All but those in lower case, and those that have a capital only because they begin a sentence."""
    return {word.casefold() for word in _unusual(text)}


def possible_names(text: str) -> set[str]:
    """Stands in for the model that finds names, and errs towards finding too many."""
    return {word.casefold() for word in _unusual(text) if word.isalpha() and not word.isupper()}


def personal_words(text: str, names: set[str]) -> set[str]:
    """In a text that names someone, a number or a date is likely to be theirs too."""
    return names | unusual_words(text) if names else set()


def hidden(text: str, is_hidden: Callable[[str], bool], mask: str) -> str:
    """One mask stands for hidden words that only spaces or commas part."""
    kept: list[str] = []
    cursor = 0
    for word in words_of(text):
        if is_hidden(word[0].casefold()):
            between = text[cursor : word.start()]
            kept += [between, mask] if not kept or between.strip(" ,") else []
            cursor = word.end()
    return "".join(kept) + text[cursor:]


def _unusual(text: str) -> Iterator[str]:
    for match in words_of(text):
        word, (start, end) = match[0], match.span()
        opens = word.istitle() and _BEFORE_A_SENTENCE.search(text[max(start - 4, 0) : start])
        is_plain = word.islower() or word == "I" or (opens and not text[end + 1 : end + 2].isupper())
        if not (word.isalpha() and is_plain):
            yield word
