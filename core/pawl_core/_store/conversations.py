"""What a request needs from the interactions before it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import orjson

from pawl_core._records import Json, tool_message, transcript
from pawl_core._store.database import Database, flagged
from pawl_core._store.interactions import read_results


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


class Conversations:
    def __init__(self, db: Database) -> None:
        self._db = db

    def matches(self, fingerprints: Mapping[str, str | None]) -> dict[str, Match]:
        """Leaves out a fingerprint that several interactions share, unless it comes with the id of one."""
        found = {}
        for fingerprint, named in fingerprints.items():
            sql = f"""
                select id, conversation, version, canary, opted_out, stored, approved from interactions
                where fingerprint = :fingerprint and {"id = :named" if named else "true"} limit 2
            """
            if len(rows := self._db.rows(sql, {"fingerprint": fingerprint, "named": named})) == 1:
                found[fingerprint] = self._match(flagged(rows[0], "opted_out"))
        return found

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
