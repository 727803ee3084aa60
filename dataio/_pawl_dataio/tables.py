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
    # Simplified.
    names: list[str]


def simplified(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def find_header(lines: Iterator[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Takes the lines up to the first that passes, which gives the separator too."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            if is_header(names := list(map(simplified, next(cells, [])))):
                return Header(number, separator, names)
    return None


def rows_below(
    header: Header, lines: Iterable[str], max_characters: int = sys.maxsize
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row's first line, and as many cells as the header has, or else what is wrong with the row."""
    feed, width, doubtful_until = _Feed(lines, max_characters), len(header.names), 0
    rows = csv.reader(feed, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    while True:
        line += len(feed.taken)
        feed.begin_row()
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            # A quote that is never closed swallows the rows below it, so they are read again.
            swallowed, first = len(feed.taken), feed.taken[0]
            feed.give_back_all_but_one()
            # Plain TSV has no quoting, so there a quote may just be text.
            row = first.rstrip("\r\n").split("\t")
            if header.separator != "\t" or len(row) != width or len(first) > max_characters:
                doubtful_until = max(doubtful_until, line + swallowed)
                yield line, csv.Error(f"{error}; is a quote left open, or not doubled?")
                continue
        if not any(cell.strip() for cell in row) or list(map(simplified, row)) == header.names:
            continue
        if any(cell.strip() for cell in row[width:]):
            advice = f"put quotes around text that holds {header.separator!r}"
            yield line, csv.Error(f"more cells than the header has; {advice}")
        elif len(row) < width and line < doubtful_until:
            yield line, csv.Error("it seems to be part of the broken row above")
        else:
            yield line, row[:width] + [""] * (width - len(row))


class _Feed:
    """Gives lines to the parser, and keeps those of the current row."""

    def __init__(self, lines: Iterable[str], max_characters: int) -> None:
        self._lines = iter(lines)
        self._given_back: deque[str] = deque()
        self._limit = max_characters
        self._characters = 0
        self.taken: list[str] = []

    def begin_row(self) -> None:
        self.taken, self._characters = [], 0

    def give_back_all_but_one(self) -> None:
        self._given_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if self.taken and self._given_back:  # It is within quotes, as the broken row was here, and would end as badly.
            raise csv.Error("the row does not end")
        self.taken.append(line := self._given_back.popleft() if self._given_back else next(self._lines))
        self._characters += len(line)
        if self._characters > self._limit:
            raise csv.Error(f"the row is over the limit of {self._limit:,} characters")
        return line
