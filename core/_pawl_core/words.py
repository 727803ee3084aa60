"""Divides text into words, in any script. The patterns are slow to compile, so that is left until their first use."""

import re
import unicodedata

# `\w` leaves out combining marks, such as Hindi's vowels. Cut at those, a word would be letters that everyone uses.
# The range stops short of the variation selectors, which follow emoji.
_MARKS = "".join(each for each in map(chr, range(0xFE00)) if unicodedata.category(each)[0] == "M")
# The scripts in which a word need not end at a space: Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean.
UNSPACED = (
    r"\u0e01-\u0e46\u0e81-\u0ec6\u1000-\u103f\u1780-\u17d7\u3005-\u3007\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    r"\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_UNSPACED_LETTER = rf"[{UNSPACED}](?<=\w)[{_MARKS}]*"
_WORD = rf"\w[\w{_MARKS}]*"

# Case folding does not join Turkish's dotted and dotless i. Arabic is typed with or without its vowels and hamza.
_SPELLINGS = str.maketrans(
    "\u0131\u0622\u0623\u0625", "i\u0627\u0627\u0627", "\u0307\u0640" + "".join(map(chr, range(0x64B, 0x653)))
)

# A pattern for a word without underscores, or for a whole run of letters where the script does not show its words.
WORD_OR_RUN = rf"[^\W_{UNSPACED}]+(?:[{_MARKS}]+[^\W_{UNSPACED}]*)*|(?:{_UNSPACED_LETTER})+"


def folded(text: str) -> str:
    """Removes differences of letter case, character width and Unicode composition, for comparing texts."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold().translate(_SPELLINGS)


def whole_words(text: str) -> list[str]:
    """Returns the words in order, folded. Where the script does not show its words, a whole clause is one."""
    return re.findall(_WORD, folded(text))


def words_of(text: str) -> list[str]:
    """Like `whole_words`, but where the script does not show its words, each letter is one."""
    return re.findall(_WORD, _spaced(folded(text)))


def plain_words(text: str) -> list[str]:
    """Like `words_of`, but `card_arrival` is two words."""
    return words_of(text.replace("_", " "))


def words_and_punctuation(text: str) -> list[str]:
    return re.findall(rf"{_WORD}|\S", _spaced(text))


def mentions(text: str, wanted: str) -> bool:
    """Returns whether `text` has `wanted` as whole words, in any letter case. 4 is not in 14, 4.5, 4,000 or -4."""
    text, words = _spaced(folded(text)), r"\s+".join(map(re.escape, _spaced(folded(wanted)).split()))
    starts = re.compile(rf"(?<![\w{_MARKS}])(?<!\d[.,])(?!(?<=-)\d)")
    ends = re.compile(rf"(?![.,]\d|[\w{_MARKS}])")
    places = (match.span(1) for match in re.finditer(f"(?=({words}))", text))
    return any(starts.match(text, start) and ends.match(text, end) for start, end in places)


def _spaced(text: str) -> str:
    return re.sub(_UNSPACED_LETTER, r" \g<0> ", text)
