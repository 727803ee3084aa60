"""Formats times and tables, and escapes users' text so that it cannot act on the terminal."""

from collections.abc import Sequence
from datetime import datetime


def local_time(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")


def as_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(text if text.isprintable() else ascii(text) for text in map(str, row)))
    Console(markup=False, emoji=False, highlight=False).print(table)
