"""Checks each record, and makes a row of it: a conversation, who had it and when, and what they thought of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from _pawl_core import Json
from _pawl_dataio.importing.columns import BadRowError, moment, number, shown, thumb
from _pawl_dataio.importing.files import InputFile
from _pawl_dataio.importing.layouts import Exchange, correction_in, exchange_in

_MAX_NAME_CHARACTERS = 512


@dataclass(frozen=True)
class ImportRow:
    line: int
    exchange: Exchange
    # What makes two rows the same. The opinion is no part of it, so that it can be changed.
    identity: str
    id: str | None
    user: str | None
    conversation: str | None
    created: float | None
    # Fields of `Feedback`.
    opinion: Json
    model_labelled: bool
    # It has the shape of an exported table, whose rows are whole interactions.
    is_from_table: bool


@dataclass(frozen=True)
class RowReader:
    source: InputFile
    # The worst and the best number that a rating or a score can be.
    scale: tuple[float, float] | None = None
    date_format: str | None = None

    def __iter__(self) -> Iterator[ImportRow | tuple[int, str]]:
        """Rows, and the line and cause of each bad one."""
        for line, record in self.source.records():
            try:
                yield self._row(line, record) if isinstance(record, dict) else (line, str(record))
            except BadRowError as error:
                yield line, str(error)
            except (orjson.JSONEncodeError, RecursionError):
                yield line, "it is nested too deeply"

    def opinion_in(self, record: Json) -> Json:
        opinion: Json = {"comment": record.get("comment"), "correction": correction_in(record)}
        if not isinstance(opinion["comment"], str | None):
            raise BadRowError("the comment should be text")
        given = [self._approval(field, record[field]) for field in ("rating", "score") if record.get(field, "") != ""]
        if len(given) == 2 and _leaning(given[0]) * _leaning(given[1]) < 0:
            conflict = f"the rating {shown(record['rating'])} and the score {shown(record['score'])} disagree"
            raise BadRowError(f"{conflict}; if the score is something else, leave it out with --column score=")
        for each in given:
            opinion |= each
        return {field: value for field, value in opinion.items() if value not in (None, "")}

    def _row(self, line: int, record: Json) -> ImportRow:
        exchange = exchange_in(record)
        facts = exchange.facts | {field: value for field, value in record.items() if value != ""}
        user, conversation = _name(facts, "user") or _name(facts, "safety_identifier"), _name(facts, "conversation_id")
        created = None if facts.get("created") is None else moment(facts["created"], self.date_format)

        opinion = self.opinion_in(record) | ({"correction": exchange.chosen} if exchange.chosen else {})
        # Two levels deeper than the store will write them, so that nothing passes here and fails there.
        orjson.dumps([[exchange.tools, opinion]])
        identity = orjson.dumps([exchange.messages, exchange.replies, user, created], option=orjson.OPT_SORT_KEYS)
        flags = bool(thumb(record.get("model_labelled"))), "steps" in record or isinstance(record.get("prompt"), str)
        return ImportRow(
            line, exchange, identity.decode(), _name(facts, "id"), user, conversation, created, opinion, *flags
        )

    def _approval(self, field: str, value: Any) -> Json:
        if (liked := thumb(value)) is not None:
            return {"rating": "up" if liked else "down"}
        if (amount := number(value)) is None:
            advice = "if this column is something else, name the right one with --column"
            raise BadRowError(f"the {field} {shown(value)} is not up, down or a number; {advice}")
        if self.scale:
            worst, best = self.scale
            if not 0 <= (share := (amount - worst) / (best - worst)) <= 1:
                raise BadRowError(f"the {field} {shown(value)} is not from {worst:g} to {best:g}")
            return {"score": share}
        advice = "give its worst and best, such as --scale 1 5"
        if amount == 1 and field in self._on_another_scale:
            raise BadRowError(f"the {field} 1 could be the best or the worst, since others are higher; {advice}")
        if field == "rating" and amount == 0 and self._has_negative_votes:
            return {}
        if field == "rating" and amount in (1, 0, -1):
            return {"rating": "up" if amount == 1 else "down"}
        if not 0 <= amount <= 1:
            raise BadRowError(f"the {field} {shown(value)} is not from 0 to 1; for another scale, {advice}")
        return {"score": amount}

    @cached_property
    def _has_negative_votes(self) -> bool:
        """Where a thumbs-down is -1, a 0 is no vote."""
        return any(number(each.get("rating")) == -1 for _, each in self.source.records() if isinstance(each, dict))

    @cached_property
    def _on_another_scale(self) -> set[str]:
        """One star must not be read as a thumbs-up. One stray number among many is only a bad row."""
        above, within = Counter[str](), Counter[str]()
        for record in (each for _, each in self.source.records() if isinstance(each, dict)):
            for field in ("rating", "score"):
                if (amount := number(record.get(field))) is not None:
                    (above if amount > 1 else within)[field] += 1
        return {field for field, count in above.items() if count > 1 or count >= within[field]}


def _leaning(approval: Json) -> float:
    return float(approval.get("score", {"up": 1, "down": 0}.get(approval.get("rating", ""), 0.5))) - 0.5


def _name(facts: Json, field: str) -> str | None:
    if (value := facts.get(field)) is None:
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if not isinstance(value, str | int) or len(str(value)) > _MAX_NAME_CHARACTERS:
        raise BadRowError(f"the {field} should be text of up to {_MAX_NAME_CHARACTERS} characters, not {shown(value)}")
    return str(value).strip() or None
