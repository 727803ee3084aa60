"""The log of interactions and their steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from pawl_core._records import Interaction, Json, Step, ToolResult, transcript
from pawl_core._store.chains import Chains, pack, unpack
from pawl_core._store.database import Database, decoded


@dataclass(frozen=True)
class Match:
    """The interaction that gave a reply found in a client's history."""

    id: str
    conversation: str
    # Every message behind that reply, the server's tool steps included.
    transcript: list[Json]


class InteractionLog:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._chains = Chains(db)

    def add(self, interaction: Interaction) -> None:
        with self._db.transaction():
            row = vars(interaction) | {"messages": self._chains.put_objects(interaction.messages)}
            del row["steps"]
            self._db.insert("interactions", row)
            for number, step in enumerate(interaction.steps):
                packed = {
                    "messages": self._chains.put_objects(step.messages),
                    "tools": self._chains.put_objects(step.tools),
                    "prompt_token_ids": self._chains.put_tokens(step.prompt_token_ids),
                    "token_ids": pack("I", step.token_ids),
                    "logprobs": pack("f", step.logprobs),
                }
                self._db.insert("steps", {"interaction": interaction.id, "number": number} | vars(step) | packed)

    def get(self, interaction_id: str) -> Interaction | None:
        return self._one("id", interaction_id)

    def by_idempotency_key(self, key: str) -> Interaction | None:
        return self._one("idempotency_key", key)

    def newest(self, agent: str | None, before: str | None, limit: int) -> list[Json]:
        sql = f"""
            select id, created, agent, version, key, user, conversation, parent, status, finish_reason, reply
            from interactions where {"agent = :agent" if agent else "true"} and {"id < :before" if before else "true"}
            order by id desc limit :limit
        """
        return [decoded(row, "reply") for row in self._db.rows(sql, {"agent": agent, "before": before, "limit": limit})]

    def matches(self, fingerprints: Sequence[str]) -> dict[str, Match]:
        """Leaves out a fingerprint that several interactions share."""
        found = {}
        for fingerprint in fingerprints:
            rows = self._db.rows(
                "select id, conversation from interactions where fingerprint = ? limit 2", [fingerprint]
            )
            if len(rows) == 1:
                found[fingerprint] = Match(**rows[0], transcript=self._transcript(rows[0]["id"]))
        return found

    def _transcript(self, interaction_id: str) -> list[Json]:
        sql = "select content, tool_calls, tool_results from steps where interaction = ? order by number"
        return [
            message
            for row in self._db.rows(sql, [interaction_id])
            for message in transcript(row["content"], orjson.loads(row["tool_calls"]), _results(row))
        ]

    def _one(self, column: str, value: str) -> Interaction | None:
        for row in self._db.rows(f"select * from interactions where {column} = ?", [value]):
            steps = self._db.rows("select * from steps where interaction = ? order by number", [row["id"]])
            row |= {"messages": self._chains.get_objects(row["messages"]), "steps": list(map(self._step, steps))}
            return Interaction(**decoded(row, "metadata", "reply"))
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


def _results(step_row: Json) -> list[ToolResult]:
    return [ToolResult(**result) for result in orjson.loads(step_row["tool_results"])]
