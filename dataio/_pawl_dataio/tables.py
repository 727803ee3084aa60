"""Reads CSV as spreadsheets and people save it: with any usual separator, title rows, and empty or repeated rows."""

import csv
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]  # Each has been through `normalise_name`.


def normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def find_header(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Reads lines until one passes `is_header`, trying each separator on it."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            if is_header(names := list(map(normalise_name, next(cells, [])))):
                return Header(number, separator, names)
    return None


def rows_below(
    header: Header, lines: Iterable[str], max_characters: int = sys.maxsize
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yields each row's line number, with either its cells (as many as the header has) or its error."""
    buffer, width, doubtful_until = _LineBuffer(lines, max_characters), len(header.names), 0
    rows = csv.reader(buffer, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    while True:
        line += len(buffer.row_lines)
        buffer.begin_row()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            # A quote that is never closed swallows the rows below it, so they are read again.
            swallowed, first = len(buffer.row_lines), buffer.row_lines[0]
            buffer.unread_all_but_first()
            # Plain TSV has no quoting, so there a quote may just be text.
            row = first.rstrip("\r\n").split("\t")
            if header.separator != "\t" or len(row) != width or len(first) > max_characters:
                doubtful_until = max(doubtful_until, line + swallowed)
                yield line, csv.Error(f"{error}; is a quote left open, or not doubled?")
                continue
        if not any(cell.strip() for cell in row) or list(map(normalise_name, row)) == header.names:
            continue
        if any(cell.strip() for cell in row[width:]):
            advice = f"put quotes around text that holds {header.separator!r}"
            yield line, csv.Error(f"more cells than the header has; {advice}")
        elif len(row) < width and line < doubtful_until:
            yield line, csv.Error("it seems to be part of the broken row above")
        else:
            yield line, row[:width] + [""] * (width - len(row))


class _LineBuffer:
    """Feeds lines to the CSV parser, and keeps those of the current row so that they can be read again."""

    def __init__(self, lines: Iterable[str], max_characters: int) -> None:
        self._lines = iter(lines)
        self._unread: deque[str] = deque()
        self._limit = max_characters
        self._characters = 0
        self.row_lines: list[str] = []

    def begin_row(self) -> None:
        self.row_lines, self._characters = [], 0

    def unread_all_but_first(self) -> None:
        self._unread.extendleft(reversed(self.row_lines[1:]))
        del self.row_lines[1:]

    def __iter__(self) -> "_LineBuffer":
        return self

    def __next__(self) -> str:
        if self.row_lines and self._unread:  # A re-read line ends within quotes, as the broken row did.
            raise csv.Error("the row does not end")
        self.row_lines.append(line := self._unread.popleft() if self._unread else next(self._lines))
        self._characters += len(line)
        if self._characters > self._limit:
            raise csv.Error(f"the row is over the limit of {self._limit:,} characters")
        return line
