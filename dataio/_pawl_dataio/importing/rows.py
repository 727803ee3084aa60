"""Validates each record, and makes an `ImportRow` of it: a conversation with its user, its time and its feedback."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from _pawl_core import Json
from _pawl_dataio.importing.columns import BadRowError, parse_number, parse_thumb, parse_timestamp, short_repr
from _pawl_dataio.importing.files import InputFile
from _pawl_dataio.importing.layouts import Exchange, correction_in, exchange_in

_MAX_NAME_LENGTH = 512


@dataclass(frozen=True)
class ImportRow:
    line: int
    exchange: Exchange
    # Rows with the same identity are the same row. It leaves out the feedback, so that a new import can change that.
    identity: str
    id: str | None
    user: str | None
    conversation: str | None
    created: float | None
    # Keyword arguments for `Feedback`.
    feedback: Json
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
        """Yields each good row, and the line number and cause of each bad one."""
        for line, record in self.source.records():
            try:
                yield self._row(line, record) if isinstance(record, dict) else (line, str(record))
            except BadRowError as error:
                yield line, str(error)
            except (orjson.JSONEncodeError, RecursionError):
                yield line, "it is nested too deeply"

    def feedback_in(self, record: Json) -> Json:
        feedback: Json = {"comment": record.get("comment"), "correction": correction_in(record)}
        if not isinstance(feedback["comment"], str | None):
            raise BadRowError("the comment should be text")
        given = [self._approval(field, record[field]) for field in ("rating", "score") if record.get(field, "") != ""]
        if len(given) == 2 and _signed_approval(given[0]) * _signed_approval(given[1]) < 0:
            conflict = f"the rating {short_repr(record['rating'])} and the score {short_repr(record['score'])} disagree"
            raise BadRowError(f"{conflict}; if the score is something else, leave it out with --column score=")
        for each in given:
            feedback |= each
        return {field: value for field, value in feedback.items() if value not in (None, "")}

    def _row(self, line: int, record: Json) -> ImportRow:
        exchange = exchange_in(record)
        fields = exchange.logged_fields | {field: value for field, value in record.items() if value != ""}
        user = _name(fields, "user") or _name(fields, "safety_identifier")
        conversation = _name(fields, "conversation_id")
        created = None if fields.get("created") is None else parse_timestamp(fields["created"], self.date_format)

        feedback = self.feedback_in(record) | ({"correction": exchange.chosen} if exchange.chosen else {})
        # This raises if they are too deep to store. The two extra levels leave a margin.
        orjson.dumps([[exchange.tools, feedback]])
        identity = orjson.dumps([exchange.messages, exchange.replies, user, created], option=orjson.OPT_SORT_KEYS)
        is_from_table = "steps" in record or isinstance(record.get("prompt"), str)
        flags = bool(parse_thumb(record.get("model_labelled"))), is_from_table
        return ImportRow(
            line, exchange, identity.decode(), _name(fields, "id"), user, conversation, created, feedback, *flags
        )

    def _approval(self, field: str, value: Any) -> Json:
        if (liked := parse_thumb(value)) is not None:
            return {"rating": "up" if liked else "down"}
        if (amount := parse_number(value)) is None:
            advice = "if this column is something else, name the right one with --column"
            raise BadRowError(f"the {field} {short_repr(value)} is not up, down or a number; {advice}")
        if self.scale:
            worst, best = self.scale
            if not 0 <= (share := (amount - worst) / (best - worst)) <= 1:
                raise BadRowError(f"the {field} {short_repr(value)} is not from {worst:g} to {best:g}")
            return {"score": share}
        advice = "give its worst and best, such as --scale 1 5"
        if amount == 1 and field in self._on_another_scale:
            raise BadRowError(f"the {field} 1 could be the best or the worst, since others are higher; {advice}")
        if field == "rating" and amount == 0 and self._has_negative_votes:
            return {}
        if field == "rating" and amount in (1, 0, -1):
            return {"rating": "up" if amount == 1 else "down"}
        if not 0 <= amount <= 1:
            raise BadRowError(f"the {field} {short_repr(value)} is not from 0 to 1; for another scale, {advice}")
        return {"score": amount}

    def _good_records(self) -> Iterator[Json]:
        return (each for _, each in self.source.records() if isinstance(each, dict))

    @cached_property
    def _has_negative_votes(self) -> bool:
        """Where a thumbs-down is -1, a 0 is no vote."""
        return any(parse_number(record.get("rating")) == -1 for record in self._good_records())

    @cached_property
    def _on_another_scale(self) -> set[str]:
        """The fields whose numbers go above 1, where 1 may mean one star. One stray number is only a bad row."""
        above, within = Counter[str](), Counter[str]()
        for record in self._good_records():
            for field in ("rating", "score"):
                if (amount := parse_number(record.get(field))) is not None:
                    (above if amount > 1 else within)[field] += 1
        return {field for field, count in above.items() if count > 1 or count >= within[field]}


def _signed_approval(approval: Json) -> float:
    return float(approval.get("score", {"up": 1, "down": 0}.get(approval.get("rating", ""), 0.5))) - 0.5


def _name(fields: Json, field: str) -> str | None:
    if (value := fields.get(field)) is None:
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if not isinstance(value, str | int) or len(str(value)) > _MAX_NAME_LENGTH:
        raise BadRowError(f"the {field} should be text of up to {_MAX_NAME_LENGTH} characters, not {short_repr(value)}")
    return str(value).strip() or None
