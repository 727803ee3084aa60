"""Escapes CSV cells with a leading apostrophe, so that a spreadsheet keeps them as text. An import removes it."""

import re
import unicodedata

# What databases and data frames write for an empty cell.
BLANKS = frozenset({"null", "none", "nan", "n/a", "#n/a", "\\n"})

_FORMULA = ("=", "+", "-", "@", "#", "'")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would turn into a number, a date or a truth value.
_VALUE = re.compile(rf"true|false|(?=\D*\d)(?>[\W\det]|[ap]m|{_MONTH})+")


def escape_cell(text: str) -> str:
    return f"'{text}" if _needs_escape(text) else text


def unescape_cell(cell: str) -> str:
    """An escaped cell is returned exactly. Any other is stripped, and its line breaks are normalised."""
    if cell.startswith("'") and _needs_escape(cell[1:]):
        return cell[1:]
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n")


def _needs_escape(text: str) -> bool:
    if text != text.strip() or "\r" in text or not text[:1].isprintable():
        return True
    # Some spreadsheets take a full-width sign for the plain one.
    plain = unicodedata.normalize("NFKC", text).casefold()
    return plain.startswith(_FORMULA) or plain in BLANKS or bool(_VALUE.fullmatch(plain))
