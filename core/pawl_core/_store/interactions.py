"""The log of interactions and their steps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import orjson

from pawl_core._records import Interaction, Json, Step, ToolResult, transcript
from pawl_core._store.chains import Chains, NewLinks, pack, unpack
from pawl_core._store.database import LOG, Database, decoded, flagged
from pawl_core._store.subjects import Subjects


@dataclass(frozen=True)
class Match:
    """The interaction that gave a reply found in a client's history."""

    id: str
    conversation: str
    version: str
    canary: str | None
    opted_out: bool
    # Every message behind that reply, the server's tool steps included.
    transcript: list[Json]
    # Where the conversation is likely to be cached.
    replica: str | None


@dataclass(frozen=True)
class Gist:
    """An interaction in brief: the last message that it was sent, and what the agent did."""

    request: str
    # Names and arguments.
    calls: list[tuple[str, str]]
    answer: str


class InteractionLog:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects
        self._chains = Chains(db)

    def add(self, interaction: Interaction) -> None:
        """It takes its idempotency key over from any interaction that has it. One erased while under way is dropped."""
        links, key = NewLinks(), interaction.idempotency_key
        row = vars(interaction) | {"messages": links.objects(interaction.messages)}
        del row["steps"]
        tokens = sum(step.usage.get("completion_tokens", 0) for step in interaction.steps)
        row |= {"outage": interaction.outage, "faulty": interaction.faulty, "tokens": tokens}
        steps = [_step_row(step, links) for step in interaction.steps]
        with self._db.transaction(key, sharing=LOG):
            if self._erased_meanwhile(interaction):
                return
            links.save(self._db)
            if key:
                self._db.write("update interactions set idempotency_key = null where idempotency_key = ?", [key])
            self._db.insert("interactions", row)
            for number, step in enumerate(steps):
                self._db.insert("steps", {"interaction": interaction.id, "number": number} | step)

    def delete(self, ids: Collection[str]) -> int:
        """With their steps, and all that only they held. The caller has the lock LOG."""
        db = self._db
        tips = db.rows_in("select messages from interactions where id in ({})", ids)
        tips += db.rows_in("select messages, tools, prompt_token_ids from steps where interaction in ({})", ids)
        for table in ("steps", "feedback", "outcomes", "set_aside"):
            db.write_in(f"delete from {table} where interaction in ({{}})", ids)
        count = db.write_in("delete from interactions where id in ({})", ids)
        self._chains.release(tip for row in tips for tip in row.values())
        return count

    def get(self, interaction_id: str) -> Interaction | None:
        return self._one("id", interaction_id)

    def by_idempotency_key(self, key: str) -> Interaction | None:
        return self._one("idempotency_key", key)

    def newest(self, agent: str | None, before: str | None, limit: int) -> list[Json]:
        sql = f"""
            select id, created, agent, version, key, "user", conversation, parent, status, finish_reason, reply
            from interactions where {"agent = :agent" if agent else "true"} and {"id < :before" if before else "true"}
            order by id desc limit :limit
        """
        return [decoded(row, "reply") for row in self._db.rows(sql, {"agent": agent, "before": before, "limit": limit})]

    def gists(self, ids: Collection[str]) -> dict[str, Gist]:
        sql = """
            select id, data, content, tool_calls from interactions
            join links on hash = interactions.messages join steps on interaction = id where id in ({}) order by number
        """
        gists: dict[str, Gist] = {}
        for row in self._db.rows_in(sql, ids):
            calls = [
                (call["function"]["name"], call["function"]["arguments"]) for call in orjson.loads(row["tool_calls"])
            ]
            earlier = gists[row["id"]].calls if row["id"] in gists else []
            gists[row["id"]] = Gist(str(orjson.loads(row["data"])["content"]), earlier + calls, row["content"])
        return gists

    def matches(self, fingerprints: Sequence[str]) -> dict[str, Match]:
        """Leaves out a fingerprint that several interactions share."""
        found = {}
        for fingerprint in fingerprints:
            sql = "select id, conversation, version, canary, opted_out from interactions where fingerprint = ? limit 2"
            if len(rows := self._db.rows(sql, [fingerprint])) == 1:
                found[fingerprint] = self._match(flagged(rows[0], "opted_out"))
        return found

    def _erased_meanwhile(self, interaction: Interaction) -> bool:
        if not (interaction.user or interaction.parent):
            return False
        sql = """
            select 1 from forgotten where subject = ? and at >= ?
            union all select 1 from erased where interaction = ? and whole
        """
        subject = interaction.user and self._subjects.user(interaction.user)
        return bool(self._db.rows(sql, [subject, interaction.created, interaction.parent]))

    def _match(self, row: Json) -> Match:
        sql = "select content, tool_calls, tool_results, replica from steps where interaction = ? order by number"
        steps = self._db.rows(sql, [row["id"]])
        messages = [
            message
            for step in steps
            for message in transcript(step["content"], orjson.loads(step["tool_calls"]), _results(step))
        ]
        return Match(**row, transcript=messages, replica=steps[-1]["replica"] if steps else None)

    def _one(self, column: str, value: str) -> Interaction | None:
        for row in self._db.rows(f"select * from interactions where {column} = ?", [value]):
            steps = self._db.rows("select * from steps where interaction = ? order by number", [row["id"]])
            row |= {"messages": self._chains.get_objects(row["messages"]), "steps": list(map(self._step, steps))}
            del row["outage"], row["faulty"], row["tokens"]
            return Interaction(**flagged(decoded(row, "metadata", "reply"), "pinned", "opted_out"))
        return None

    def _step(self, row: Json) -> Step:
        del row["interaction"], row["number"]
        unpacked: Json = {
            "constrained": bool(row["constrained"]),
            "messages": self._chains.get_objects(row["messages"]),
            "tools": self._chains.get_objects(row["tools"]),
            "prompt_token_ids": self._chains.get_tokens(row["prompt_token_ids"]),
            "token_ids": unpack("I", row["token_ids"]),
            "logprobs": unpack("f", row["logprobs"]),
            "tool_results": _results(row),
        }
        return Step(**decoded(row, "sampling", "usage", "tool_calls") | unpacked)


def _step_row(step: Step, links: NewLinks) -> Json:
    return vars(step) | {
        "messages": links.objects(step.messages),
        "tools": links.objects(step.tools),
        "prompt_token_ids": links.tokens(step.prompt_token_ids),
        "token_ids": pack("I", step.token_ids),
        "logprobs": pack("f", step.logprobs),
    }


def _results(step_row: Json) -> list[ToolResult]:
    return [ToolResult(**result) for result in orjson.loads(step_row["tool_results"])]
