"""Reads labelled tickets from a CSV file, as spreadsheets and people save them."""

import csv
import io
from pathlib import Path

from _pawl_core import PawlError
from _pawl_dataio.tables import Header, find_header, normalise_name, rows_below

TEXT_COLUMNS = ("text", "ticket", "message", "query", "prompt")
LABEL_COLUMNS = ("label", "desk", "category", "answer", "expected")
MAX_FILE_BYTES = 64 * 2**20


def read_tickets(path: Path, text_column: str | None = None, label_column: str | None = None) -> list[tuple[str, str]]:
    """Returns each row's text and label."""
    wanted = ((text_column,) if text_column else TEXT_COLUMNS, (label_column,) if label_column else LABEL_COLUMNS)
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    header = _find_header(path, lines, wanted)
    text_at, label_at = (_column(path, header.names, names) for names in wanted)

    tickets = []
    for line, row in rows_below(header, lines[header.line :]):
        if isinstance(row, csv.Error):
            raise PawlError(f"{path}, line {line}: {row}")
        text, label = row[text_at].strip(), row[label_at].strip()
        if not (text and label):
            raise PawlError(f"{path}, line {line}: the {header.names[label_at if text else text_at]} is missing")
        tickets.append((text, label))
    if not tickets:
        raise PawlError(f"{path}: no rows below the header")
    return tickets


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PawlError(f"{path}: over the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise PawlError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PawlError(f'{path}: not UTF-8 text; save it as "CSV UTF-8"') from error


def _find_header(path: Path, lines: list[str], wanted: tuple[tuple[str, ...], ...]) -> Header:
    if header := find_header(iter(lines), lambda found: all(set(found) & set(map(normalise_name, n)) for n in wanted)):
        return header
    text, label = (" or ".join(names) for names in wanted)
    raise PawlError(
        f"{path}: no header names both a text column ({text}) and a label column ({label}). The file begins "
        f"{''.join(lines[:1]).strip()[:80]!r}; choose columns with --text-column and --label-column"
    )


def _column(path: Path, header: list[str], names: tuple[str, ...]) -> int:
    found = [at for at, name in enumerate(header) if name in map(normalise_name, names)]
    if len(found) > 1:
        clash = " and ".join(header[at] for at in found)
        raise PawlError(f"{path}: the columns {clash} could both be meant; use --text-column or --label-column")
    return found[0]
