"""Finds the logged interactions that a request continues, from the history that its client sends."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from _pawl_core import Json, as_provider_sent, latest_screenshots, result_message, transcript, with_image_urls
from _pawl_store.db.base import Database, flagged
from _pawl_store.log.images import ImageReader
from _pawl_store.log.interactions import read_results
from _pawl_store.log.quotes import Quotes
from _pawl_store.privacy.subjects import Subjects

_MATCH = "id, conversation, version, canary, playbook, playbook_canary, opted_out, stored, approved"
# `|| ''` stops SQLite from choosing the index on `agent`, by which it would read all of the agent's interactions.
_OWN = """agent || '' = :agent and key = :key and coalesce("user", '') = coalesce(:user, '')"""


@dataclass(frozen=True)
class Match:
    """The interaction that gave a reply found in a client's history."""

    id: str
    conversation: str
    version: str
    canary: str | None
    playbook: str | None
    playbook_canary: str | None
    opted_out: bool
    # Every message behind that reply, the server's tool steps included. Empty if they were not stored.
    transcript: list[Json]
    # The replica whose prefix cache is likely to hold the conversation.
    replica: str | None
    # The prompt and completion tokens of its last step.
    tokens: int
    # Each message in `transcript` that a hosted model wrote, and the same as its provider sent it.
    originals: list[tuple[Json, Json]]


class HistoryKey(NamedTuple):
    """What identifies a reply in a client's history. `Interaction` explains the two hashes."""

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
        self._quotes = Quotes(db, subjects)

    def match(self, history_key: HistoryKey, owner: ConversationOwner, screenshots: int) -> Match | None:
        """Returns None if several fit, with two exceptions, in which the latest is meant.

        They may be tries in one named conversation. Or a named user may have had the very same exchange before, such as
        a greeting, and the latest has no hidden steps that could be restored wrongly.

        A match by id survives the renewal of a forwarded token. Only the latest `screenshots` of its images are read.
        """
        if history_key.named:
            conditions = [f"id = :named and {_OWN} and (fingerprint = :fingerprint or anchor = :anchor)"]
        else:
            columns = ["fingerprint", "anchor"] if history_key.anchor else ["fingerprint"]
            caller = "caller = :caller" if owner.caller else "caller is null"
            conditions = [f"{each} = :{each} and {caller}" for each in columns]
        for at, condition in enumerate(conditions):
            may_repeat = bool(owner.user) and at == 0
            order = "order by opted_out desc, created desc" * may_repeat
            limit = "order by created desc limit 1" if owner.conversation else f"{order} limit 2"
            sql = f"select {_MATCH} from interactions where {condition} {limit}"
            if rows := self._db.rows(sql, history_key._asdict() | owner._asdict()):
                if len(rows) > 1 and (not may_repeat or rows[0]["opted_out"]):
                    return None
                found = self._match(flagged(rows[0], "opted_out"), screenshots)
                return found if len(rows) == 1 or len(found.transcript) == 1 else None
        return None

    def opted_out(self, owner: ConversationOwner, unmatched: Collection[HistoryKey], messages: list[Json]) -> bool:
        """Returns whether a turn opted out, in the named conversation or behind any `unmatched` reply in `messages`."""
        return self._hashes_opted_out(owner, unmatched) or self._quotes_opted_out(owner, unmatched, messages)

    def _quotes_opted_out(
        self, owner: ConversationOwner, unmatched: Collection[HistoryKey], messages: list[Json]
    ) -> bool:
        senders = self._quotes.opted_out_senders(owner.key, messages) if unmatched else set()
        if None not in senders or (owner.user and owner.user in senders):
            return owner.user in senders
        # Anonymous users can have identical histories, and one of them must not opt all the others out.
        sql = "select 1 from interactions where fingerprint in ({}) and not opted_out limit 1"
        return not self._db.rows_in(sql, [each.fingerprint for each in unmatched])

    def _hashes_opted_out(self, owner: ConversationOwner, unmatched: Collection[HistoryKey]) -> bool:
        sql = "select 1 from interactions where opted_out and not background and {} limit 1"
        if owner.conversation:
            in_it = f"conversation != id and conversation = :conversation and {_OWN}"
            gone = self._subjects.conversation(owner.agent, owner.key, owner.user, owner.conversation)
            return bool(
                self._db.rows(sql.format(in_it), owner._asdict())
                or self._db.rows("select 1 from opt_outs where conversation = ?", [gone])
            )
        if not (owner.user or owner.caller):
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

    def _match(self, row: Json, screenshots: int) -> Match:
        sql = """
            select content, tool_calls, tool_results, replica, usage, hosted,
                case when tool_calls = '[]' and hosted is null then '' else reasoning end as thought
            from steps where interaction = ? and purpose = 'act' order by number
        """
        steps, stored = self._db.rows(sql, [row["id"]]), row.pop("stored")
        messages = list(map(result_message, read_results(row.pop("approved"))))
        originals = []
        for step in steps if stored else ():
            calls, results = orjson.loads(step["tool_calls"]), read_results(step["tool_results"])
            messages += (said := transcript(step["content"], calls, results, step["thought"]))
            if step["hosted"]:
                originals.append((said[0], as_provider_sent(said[0], step["thought"], orjson.loads(step["hosted"]))))
        messages = with_image_urls(latest_screenshots(messages, screenshots), ImageReader(self._db).url)
        usage = orjson.loads(steps[-1]["usage"]) if steps and stored else {}
        tokens = usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
        replica = steps[-1]["replica"] if steps else None
        return Match(**row, transcript=messages, replica=replica, tokens=tokens, originals=originals)
