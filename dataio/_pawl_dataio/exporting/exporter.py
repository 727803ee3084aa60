"""Writes an agent's data to a file, a row at a time."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import orjson

from _pawl_core import Json, PawlError
from _pawl_core.config import Config
from _pawl_core.privacy import PrivacyFilter
from _pawl_dataio.cells import escape_cell
from _pawl_dataio.exporting.formats import table_row, trl_rows
from _pawl_dataio.exporting.labels import Labeller, LeftOutError
from _pawl_dataio.exporting.output import atomic_output
from _pawl_store import Store

_UNRATED = "it has no rating that counts"
_NOTHING_FOR = {
    "sft": "it has no sound reply that was approved or corrected",
    "dpo": "it has no sound correction or retry",
    "kto": "it has no sound reply that was approved, and none that was disliked",
}


def export_data(
    config: Config,
    store: Store,
    agent: str,
    kind: str,
    path: Path,
    *,
    force: bool,
    masked: bool,
    advance: Callable[[], None],
) -> Json:
    left_out = Counter[str]()
    rows = _rows(store, agent, kind, PrivacyFilter.of(config.privacy), masked, left_out, advance)
    with atomic_output(path, force=force) as file:
        file.touch(0o600)  # The file is as private as the store.
        if not (count := (_write_csv if kind == "csv" else _write_jsonl)(file, rows)):
            reasons = "; ".join(f"{reason} ({times})" for reason, times in left_out.most_common())
            raise PawlError(f"{agent} has nothing to export as {kind}: {reasons or 'it has no interactions'}")
    return {"rows": count, "left_out": dict(left_out.most_common())}


def _rows(
    store: Store,
    agent: str,
    kind: str,
    privacy: PrivacyFilter,
    masked: bool,
    left_out: Counter[str],
    advance: Callable[[], None],
) -> Iterator[Json]:
    labeller = Labeller(store, agent)
    for entry in store.exports.entries(agent):
        advance()
        try:
            if kind == "csv":
                yield table_row(labeller.of(entry.id), privacy if masked else PrivacyFilter())
                continue
            if not (entry.has_feedback and (labelled := labeller.of(entry.id)).labels):
                raise LeftOutError(_UNRATED)
            steps = labeller.rated_steps(labelled)
            if not (rows := [row for step in steps for row in trl_rows(kind, *step, privacy, masked=masked)]):
                raise LeftOutError(_NOTHING_FOR[kind])
            yield from rows
        except LeftOutError as reason:
            left_out[str(reason)] += 1


def _write_jsonl(path: Path, rows: Iterator[Json]) -> int:
    count = 0
    with path.open("wb") as file:
        for count, row in enumerate(rows, 1):
            file.write(orjson.dumps(_mark_first_row(row) if count == 1 else row, option=orjson.OPT_APPEND_NEWLINE))
    return count


def _mark_first_row(row: Json) -> Json:
    """Adds a key to the first messages. If they all had the same keys, `datasets` would fail at a later tool call."""
    lists = {column: value for column, value in row.items() if isinstance(value, list)}
    return row | {column: [first | {"first_row": True}, *rest] for column, (first, *rest) in lists.items()}


def _write_csv(path: Path, rows: Iterator[Json]) -> int:
    count = 0
    # Without the byte-order mark, Excel would not read it as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        for count, row in enumerate(rows, 1):
            if count == 1:
                writer.writerow(row)
            writer.writerow(map(_cell, row.values()))
    return count


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return escape_cell(value) if isinstance(value, str) else value
