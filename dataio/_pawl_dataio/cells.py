"""Keeps text as text in a spreadsheet, by a leading apostrophe that an import takes off again."""

import re
import unicodedata

# What databases and data frames write for an empty cell.
BLANKS = frozenset({"null", "none", "nan", "n/a", "#n/a", "\\n"})

_FORMULA = ("=", "+", "-", "@", "#", "'")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would turn into a number, a date or a truth value.
_VALUE = re.compile(rf"true|false|(?=\D*\d)(?>[\W\det]|[ap]m|{_MONTH})+")


def guarded(text: str) -> str:
    return f"'{text}" if _needs_guard(text) else text


def unguarded(cell: str) -> str:
    """A guarded cell is exact. In others, white space at the ends and the kind of line break are accidents."""
    if cell.startswith("'") and _needs_guard(cell[1:]):
        return cell[1:]
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n")


def _needs_guard(text: str) -> bool:
    if text != text.strip() or "\r" in text or not text[:1].isprintable():
        return True
    # Some spreadsheets take a full-width sign for the plain one.
    plain = unicodedata.normalize("NFKC", text).casefold()
    return plain.startswith(_FORMULA) or plain in BLANKS or bool(_VALUE.fullmatch(plain))
