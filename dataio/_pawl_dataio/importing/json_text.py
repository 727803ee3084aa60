"""Reads JSON as data tools write it: with NaN for an empty cell, and with all rows in one array."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_NOT_A_NUMBER = re.compile(rf"({_STRING})|NaN")
_STRUCTURE = re.compile(rf"{_STRING}|[\[\]{{}}]".encode())


def without_nan(text: str) -> str:
    return _NOT_A_NUMBER.sub(lambda found: found[1] or "null", text) if "NaN" in text else text


def array_items(path: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """Yields the line number and text of each item but bare numbers. Only one item is in memory at a time."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    depth, start, line = 0, 0, 1

    def item(end: int) -> tuple[int, str]:
        return line, data[start : min(end, start + max_bytes)].decode(errors="surrogateescape")

    for token in _STRUCTURE.finditer(data):
        if depth == 1:
            line, start = line + data[start : token.start()].count(b"\n"), token.start()
        first = data[token.start()]
        depth += (first in b"[{") - (first in b"]}")
        if depth == 1 and start:
            yield item(token.end())
    if depth > 1:
        yield item(len(data))
