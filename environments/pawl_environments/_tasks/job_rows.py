"""A job's rows, and whether a reply to one is right."""

import json
import re
import sqlite3
import string
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, model_validator

from _pawl_core import Json, PawlError
from _pawl_core.chat import Message, Tool
from pawl_environments._tasks.json_lines import read_json_lines
from pawl_mcp_servers._sqlite import QueryError, open_database, run_statement

UNANSWERABLE = "unanswerable"
_EXTRA_WORDS = 8


@dataclass(frozen=True)
class Row:
    folder: Path
    messages: list[Json]
    tools: list[Json]
    expect: Json
    # Its file and line.
    place: str = ""

    @property
    def database(self) -> Path | None:
        return self.folder / self.expect["db"] if "sql" in self.expect else None

    def fault(self, reply: Json) -> str | None:
        """What is wrong with the reply, as a user's comment that does not give the right one away. None if nothing."""
        if "answers" in self.expect:
            return _fault_in_answer(reply.get("content") or "", self.expect["answers"])
        if (call := only_call(reply)) is None:
            return "You should have made exactly one tool call."
        return self.fault_in_query(str(call[1].get("query"))) if self.database else _fault_in_call(*call, self.expect)

    def fault_in_query(self, query: str) -> str | None:
        assert self.database
        with closing(open_database(self.database)) as database:
            database.text_factory = bytes
            with run_statement(database, self.expect["sql"]) as rows:
                wanted = Counter(rows)
            try:
                with run_statement(database, query) as rows:
                    given = Counter(islice(rows, wanted.total() + 1))
            except QueryError as error:
                return f"The query fails: {error}"
        return None if given == wanted else "The query gives the wrong rows."


class _Expect(BaseModel):
    name: str | None = None
    arguments: Json | None = None
    defaults: Json = {}
    db: str | None = None
    sql: str | None = None
    answers: list[str] | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = {key for key in self.model_fields_set - {"defaults"} if getattr(self, key) is not None}
        if given not in ({"name", "arguments"}, {"db", "sql"}, {"answers"}):
            raise ValueError("needs name and arguments, or db and sql, or answers")
        return self


class _Line(BaseModel):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] | None = None
    expect: _Expect

    @model_validator(mode="after")
    def _can_be_passed(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise ValueError("its messages end with the assistant's reply, which belongs in expect")
        if self.expect.name is not None and self.expect.name not in [tool.function.name for tool in self.tools or []]:
            raise ValueError(f"it expects a call to {self.expect.name}, which is not among its tools")
        return self


def read_rows(folder: Path, split: str) -> list[Row]:
    rows = []
    for place, line in read_json_lines(folder / f"{split}.jsonl", _Line, "row"):
        fields = line.model_dump(exclude_unset=True, include={"tools", "expect"})
        expect = {key: value for key, value in fields["expect"].items() if value is not None}
        rows.append(Row(folder, [each.plain() for each in line.messages], fields.get("tools") or [], expect, place))
        _check_query(rows[-1])
    return rows


def _check_query(row: Row) -> None:
    if row.database is None:
        return
    try:
        with closing(open_database(row.database)) as database, run_statement(database, f"explain {row.expect['sql']}"):
            pass
    except (sqlite3.Error, ValueError) as error:
        raise PawlError(f"{row.place}: expect.db: {row.database}: {error}") from None
    except QueryError as error:
        raise PawlError(f"{row.place}: expect.sql: {error}") from None


def only_call(reply: Json) -> tuple[str, Json] | None:
    """Returns the name and arguments of the reply's call, if it has exactly one and that can be read."""
    if len(calls := reply.get("tool_calls") or []) != 1:
        return None
    try:
        arguments = json.loads(calls[0]["function"]["arguments"] or "{}")
    except ValueError:
        return None
    return (calls[0]["function"]["name"], arguments) if isinstance(arguments, dict) else None


def _fault_in_call(name: str, arguments: Json, expect: Json) -> str | None:
    if name != expect["name"]:
        return f"{name} is the wrong tool for this."
    defaults = _as_text(expect.get("defaults", {}))
    given, wanted = (
        {key: value for key, value in _as_text(each).items() if value != defaults.get(key)}
        for each in (arguments, expect["arguments"])
    )
    faults = [f"{key} should have been left out." for key in given if key not in wanted]
    faults += [f"{key} is missing." for key in wanted if key not in given]
    faults += [f"The value of {key} is wrong." for key in given if given[key] != wanted.get(key, given[key])]
    return " ".join(faults) or None


def _as_text(arguments: Json) -> dict[str, str]:
    return {key: str(value).strip().lower() for key, value in arguments.items()}


def _fault_in_answer(text: str, answers: list[str]) -> str | None:
    said, wanted = _words(text), list(map(_words, answers or [UNANSWERABLE]))
    found = [each for each in wanted if f" {' '.join(each)} " in f" {' '.join(said)} "]
    if any(len(said) - len(each) <= _EXTRA_WORDS for each in found):
        return None
    if found:
        return "That is too long."
    if not answers:
        return "The passage does not say that."
    return "The passage does answer this." if UNANSWERABLE in said else "That is the wrong answer."


def _words(text: str) -> list[str]:
    bare = re.sub(f"[{re.escape(string.punctuation)}]", " ", text.lower())
    return [word for word in bare.split() if word not in ("a", "an", "the")]
