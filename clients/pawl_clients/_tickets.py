"""Reads labelled tickets from a CSV file, as spreadsheets and people save them."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from pawl_clients._errors import ClientError

TEXT_COLUMNS = ("text", "ticket", "message", "query", "prompt")
LABEL_COLUMNS = ("label", "desk", "category", "answer", "expected")
MAX_FILE_BYTES = 64 * 2**20

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 20


@dataclass(frozen=True)
class Ticket:
    text: str
    label: str


def read_tickets(path: Path, text_column: str | None = None, label_column: str | None = None) -> list[Ticket]:
    wanted = ((text_column,) if text_column else TEXT_COLUMNS, (label_column,) if label_column else LABEL_COLUMNS)
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    start, separator, header = _find_header(path, lines, wanted)
    text_at, label_at = (_column(path, header, names) for names in wanted)

    tickets = []
    rows = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            if not any(cell.strip() for cell in row) or list(map(_simplified, row)) == header:
                continue
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"more cells than the header has; put quotes around text that holds {separator!r}")
            text, label = (row[at].strip() if at < len(row) else "" for at in (text_at, label_at))
            if not (text and label):
                raise csv.Error(f"the {header[label_at if text else text_at]} is missing")
            tickets.append(Ticket(text, label))
    except csv.Error as error:
        raise ClientError(f"{path}, line {start + 1 + rows.line_num}: {error}") from error
    if not tickets:
        raise ClientError(f"{path}: no rows below the header")
    return tickets


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ClientError(f"{path}: over the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise ClientError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ClientError(f'{path}: not UTF-8 text; save it as "CSV UTF-8"') from error


def _find_header(path: Path, lines: list[str], wanted: tuple[tuple[str, ...], ...]) -> tuple[int, str, list[str]]:
    """The first line that names both columns gives the separator too."""
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in _SEPARATORS:
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            header = [_simplified(cell) for cell in next(cells, [])]
            if all(set(header) & set(map(_simplified, names)) for names in wanted):
                return number, separator, header
    text, label = (" or ".join(names) for names in wanted)
    raise ClientError(
        f"{path}: no header names both a text column ({text}) and a label column ({label}). The file begins "
        f"{''.join(lines[:1]).strip()[:80]!r}; choose columns with --text-column and --label-column"
    )


def _column(path: Path, header: list[str], names: tuple[str, ...]) -> int:
    found = [at for at, name in enumerate(header) if name in map(_simplified, names)]
    if len(found) > 1:
        clash = " and ".join(header[at] for at in found)
        raise ClientError(f"{path}: the columns {clash} could both be meant; use --text-column or --label-column")
    return found[0]


def _simplified(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
