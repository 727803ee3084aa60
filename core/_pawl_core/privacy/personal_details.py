"""Says which words of a text are one person's details, and hides them from a reader who does not have them."""

import re
from collections.abc import Callable, Iterator

from _pawl_core.words import WORD_OR_RUN

# An escaped line break is matched first, or it would join the word after it.
_WORD = re.compile(rf"\\[nrt]|({WORD_OR_RUN})")
_BEFORE_A_SENTENCE = re.compile(r'(?:\A|[.!?]\s|\n|\\n|\w ")\Z')
# English words that say nothing about anyone.
COMMON_WORDS = frozenset(
    """
    a about after again all also am an and any are as at be because been before being both but by can cannot could d
    did didn do does doesn don done each else for from get got had has have he hello her here hi him his how however i
    if in into is isn it its just know let like ll m me more much my need next no not now of off ok okay on once one
    only or other our out over please re s same see she should so some sorry still sure t than thank thanks that the
    their them then there these they this those to too under up us ve very want was we were what when where which while
    who why will with won would yes yet you your yours
    """.split()  # noqa: SIM905
)


def word_matches(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _WORD.finditer(text) if match[1])


def words_in(text: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(text) if word}


def possible_names(text: str) -> set[str]:
    """A fallback for the named-entity model, which errs towards finding too many names."""
    return {word.casefold() for word in _unusual(text) if _is_letters(word)}


def personal_words(text: str, names: set[str]) -> set[str]:
    """In a text that names someone, a number or a date is likely to be theirs too."""
    return names | {word.casefold() for word in _unusual(text)} if names else set()


def mask_words(text: str, is_hidden: Callable[[str], bool], mask: str) -> str:
    """Replaces the hidden words with `mask`. A run of them with only spaces or commas between gets one mask."""
    kept: list[str] = []
    cursor = 0
    for word in word_matches(text):
        if is_hidden(word[0].casefold()):
            between = text[cursor : word.start()]
            kept += [between, mask] if not kept or between.strip(" ,") else []
            cursor = word.end()
    return "".join(kept) + text[cursor:]


def _unusual(text: str) -> Iterator[str]:
    """Numbers and capitalised words, but not common words or those that merely begin a sentence."""
    for match in word_matches(text):
        word, (start, end) = match[0], match.span()
        opens = word.istitle() and _BEFORE_A_SENTENCE.search(text[max(start - 4, 0) : start])
        # As in "Ann Lee", "Mrs. Lee" and "Ann, your order".
        may_be_name = text[end : end + 1] == "," or text[end : end + 3].lstrip(". ")[:1].isupper()
        is_plain = word.islower() or word.casefold() in COMMON_WORDS or (opens and not may_be_name)
        if not (_is_letters(word) and is_plain):
            yield word


def _is_letters(word: str) -> bool:
    return word.isalpha() or all(each.isalpha() or not each.isalnum() for each in word)
