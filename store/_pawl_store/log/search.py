"""Looks through the log, the newest first. Text has no index, which would cost every request, so a search pages."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import orjson

from _pawl_core import Json, folded
from _pawl_store.db.base import Database, by_age, decoded
from _pawl_store.feedback.ratings import APPROVAL
from _pawl_store.log.interactions import InteractionLog, InteractionSummary
from _pawl_store.log.prefix_chains import undated, unpack

# One page of a search looks at no more than this many.
MAX_SEARCHED = 10_000

_BATCH = 500
_SHOWN_CHARACTERS = 500
_APPROVAL = f"(select avg({APPROVAL}) from feedback where interaction = id and source != 'judge') as approval"


@dataclass(frozen=True)
class LogQuery:
    agent: str | None = None
    # Words that must all occur in the last message, the tool calls or the answer.
    q: str | None = None
    user: str | None = None
    conversation: str | None = None
    version: str | None = None
    status: Literal["completed", "aborted", "failed"] | None = None
    rating: Literal["up", "down", "none"] | None = None

    def matches_row(self, row: Json) -> bool:
        rating = "none" if row["approval"] is None else "up" if row["approval"] > 0.5 else "down"
        pairs = ((self.version, row["version"]), (self.status, row["status"]), (self.rating, rating))
        return all(not wanted or wanted == found for wanted, found in pairs)

    def matches_text(self, gist: InteractionSummary | None) -> bool:
        if not (words := folded(self.q or "").split()) or gist is None:
            return not words
        text = " ".join([gist.request, gist.answer, *(f"{name} {unescaped(given)}" for name, given in gist.calls)])
        return all(map(folded(text).__contains__, words))


@dataclass(frozen=True)
class Unrated:
    id: str
    # The interaction that it continues, and a hash of the messages since.
    request: tuple[str | None, bytes | None]
    faulty: bool
    logprobs: list[float]


class LogSearch:
    def __init__(self, db: Database, log: InteractionLog) -> None:
        self._db = db
        self._log = log

    def page(self, search: LogQuery, before: str | None, limit: int) -> tuple[list[Json], str | None]:
        """Returns the matches and the next page's `before`. A short page is the last only if that is None."""
        found: list[str] = []
        for searched, (each, matches) in enumerate(self._scan(search, before, limit + 1)):
            if len(found) == limit or searched == MAX_SEARCHED:
                return self.summaries(found), before
            if matches:
                found.append(each)
            before = each
        return self.summaries(found), None

    def summaries(self, ids: list[str]) -> list[Json]:
        sql = f"""
            select id, created, agent, version, key, "user", conversation, parent, status, finish_reason, reply,
                seconds, {_APPROVAL} from interactions where id in ({{}})
        """
        rows, gists = {row["id"]: decoded(row, "reply") for row in self._db.rows_in(sql, ids)}, self._log.gists(ids)
        return [rows[each] | _truncated(gists.get(each)) for each in ids if each in rows]

    def unrated(self, agent: str, among: int) -> list[Unrated]:
        """Returns those of the agent's latest `among` interactions that could be trained on, and are unrated.

        One whose request is the same as a rated one's is left out too.
        """
        sql = f"""
            select id, parent, latest.messages as request, faulty, logprobs, exists (
                select 1 from feedback where interaction = id and (source in ('user', 'import') or signal = 'outcome')
            ) as rated from (
                select * from interactions where agent = ? order by {by_age("id")} desc limit ?
            ) as latest join steps on interaction = id
            where status = 'completed' and not opted_out and not outage and purpose = 'act'
            order by {by_age("id")} desc
        """
        found: dict[str, Unrated] = {}
        rated = set()
        for row in self._db.rows(sql, [agent, among]):
            first = Unrated(row["id"], (row["parent"], undated(row["request"])), bool(row["faulty"]), [])
            found.setdefault(row["id"], first).logprobs.extend(unpack("f", row["logprobs"]))
            if row["rated"]:
                rated.add(first.request)
        return [each for each in found.values() if each.request not in rated]

    def _scan(self, search: LogQuery, before: str | None, size: int) -> Iterator[tuple[str, bool]]:
        conditions = {
            "agent = :agent": search.agent,
            '"user" = :user': search.user,
            "id in (select id from interactions where conversation != id and conversation = :conversation"
            " union select cast(:conversation as text))": search.conversation,
        }
        while True:
            conditions[f"{by_age('id')} < {by_age(':before')}"] = before
            where = " and ".join(condition for condition, given in conditions.items() if given) or "true"
            sql = f"select id, version, status, {_APPROVAL} from interactions where {where} order by {by_age('id')}"
            rows = self._db.rows(f"{sql} desc limit :size", vars(search) | {"before": before, "size": size})
            admitted = {row["id"] for row in rows if search.matches_row(row)}
            gists = self._log.gists(admitted) if search.q else {}
            yield from (
                (row["id"], row["id"] in admitted and search.matches_text(gists.get(row["id"]))) for row in rows
            )
            if len(rows) < size:
                return
            before, size = rows[-1]["id"], _BATCH


def unescaped(arguments: str) -> str:
    """Decodes Unicode escapes in a call's JSON arguments, so that a search for é finds them."""
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(orjson.loads(arguments)).decode() if "\\u" in arguments else arguments
    return arguments


def _truncated(gist: InteractionSummary | None) -> Json:
    calls = [{"name": name, "arguments": given[:_SHOWN_CHARACTERS]} for name, given in gist.calls] if gist else []
    return {"request": gist.request[:_SHOWN_CHARACTERS] if gist else "", "calls": calls}
