"""What a request needs from the interactions before it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from _pawl_core import Json, tool_message, transcript
from _pawl_store.db.base import Database, flagged
from _pawl_store.log.interactions import read_results
from _pawl_store.privacy.subjects import Subjects

_MATCH = "id, conversation, version, canary, opted_out, stored, approved"
# Joining nothing to the agent keeps SQLite off that index, by which it would read all of the agent's interactions.
_OWN = """agent || '' = :agent and key = :key and coalesce("user", '') = coalesce(:user, '')"""


@dataclass(frozen=True)
class Match:
    """The interaction that gave a reply found in a client's history."""

    id: str
    conversation: str
    version: str
    canary: str | None
    opted_out: bool
    # Every message behind that reply, the server's tool steps included. Empty if they were not stored.
    transcript: list[Json]
    # Where the conversation is likely to be cached.
    replica: str | None
    # Of its last step, prompt and reply.
    tokens: int


class HistoryKey(NamedTuple):
    """A reply in a client's history."""

    fingerprint: str
    anchor: str | None
    # The interaction that the client says gave it.
    named: str | None


class ConversationOwner(NamedTuple):
    agent: str
    key: str
    user: str | None
    conversation: str | None
    caller: str | None


class Conversations:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects

    def match(self, sought: HistoryKey, asker: ConversationOwner) -> Match | None:
        """None where several fit. With an id it holds even when a forwarded token has been renewed."""
        if sought.named:
            conditions = [f"id = :named and {_OWN} and (fingerprint = :fingerprint or anchor = :anchor)"]
        else:
            columns = ["fingerprint", "anchor"] if sought.anchor else ["fingerprint"]
            caller = "caller = :caller" if asker.caller else "caller is null"
            conditions = [f"{each} = :{each} and {caller}" for each in columns]
        for condition in conditions:
            sql = f"select {_MATCH} from interactions where {condition} limit 2"
            if rows := self._db.rows(sql, sought._asdict() | asker._asdict()):
                return self._match(flagged(rows[0], "opted_out")) if len(rows) == 1 else None
        return None

    def opted_out(self, asker: ConversationOwner, unmatched: Collection[HistoryKey]) -> bool:
        """Whether a turn of the named conversation did, or one that may be behind a reply that has no one match."""
        sql = "select 1 from interactions where opted_out and not background and {} limit 1"
        if asker.conversation:
            in_it = f"conversation != id and conversation = :conversation and {_OWN}"
            gone = self._subjects.conversation(asker.agent, asker.key, asker.user, asker.conversation)
            return bool(
                self._db.rows(sql.format(in_it), asker._asdict())
                or self._db.rows("select 1 from opt_outs where conversation = ?", [gone])
            )
        # Strangers greet alike, and one of them must not opt all the others out.
        if not (asker.user or asker.caller):
            return False
        return bool(
            self._db.rows_in(sql.format("fingerprint in ({})"), [each.fingerprint for each in unmatched])
            or self._db.rows_in(sql.format("anchor in ({})"), [each.anchor for each in unmatched if each.anchor])
        )

    def summaries(self, digests: Collection[str]) -> dict[str, str]:
        rows = self._db.rows_in("select covers, content from steps where covers in ({}) order by interaction", digests)
        return {row["covers"]: row["content"] for row in rows}

    def claim(self, approval: str, interaction_id: str) -> str:
        """Returns the one interaction that may run an approved call: this one, unless another came first."""
        self._db.write("insert into approvals values (?, ?) on conflict do nothing", [approval, interaction_id])
        return str(self._db.rows("select interaction from approvals where id = ?", [approval])[0]["interaction"])

    def _match(self, row: Json) -> Match:
        sql = """
            select content, tool_calls, tool_results, replica, usage from steps
            where interaction = ? and purpose = 'act' order by number
        """
        steps, stored = self._db.rows(sql, [row["id"]]), row.pop("stored")
        messages = [tool_message(result.call_id, result.content) for result in read_results(row.pop("approved"))]
        for step in steps if stored else ():
            calls, results = orjson.loads(step["tool_calls"]), read_results(step["tool_results"])
            messages += transcript(step["content"], calls, results)
        usage = orjson.loads(steps[-1]["usage"]) if steps and stored else {}
        tokens = usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
        return Match(**row, transcript=messages, replica=steps[-1]["replica"] if steps else None, tokens=tokens)
