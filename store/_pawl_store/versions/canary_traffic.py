"""What a canary's two arms did, rated or not, and the record that the live version is held to."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from _pawl_core import Json
from _pawl_store.db.base import Database, by_age
from _pawl_store.feedback.quarantines import calls

# The first this many replies settle every rate to a fraction of a point.
_MAX_REPLIES = 50_000


@dataclass(frozen=True)
class TrafficRow:
    version: str
    # The user, or else the conversation.
    asker: tuple[str, str]
    faulty: bool
    seconds: float
    tokens: int
    called: frozenset[str]


@dataclass(frozen=True)
class Watch:
    agent: str
    revision: str
    # Earlier ratings are not compared with.
    since: float = 0.0
    best: Json | None = None


class CanaryTraffic:
    def __init__(self, db: Database) -> None:
        self._db = db

    def in_canary(self, canary_id: str, tools: Sequence[str]) -> list[TrafficRow]:
        """`called` holds only those of `tools`."""
        called = "".join(f", {calls('?')} as tool_{number}" for number in range(len(tools)))
        sql = f"""
            select version, key, coalesce("user", conversation) as asker, faulty, seconds, tokens {called}
            from interactions where canary = ? order by {by_age("id")} limit ?
        """
        return [
            TrafficRow(
                row["version"],
                (row["key"], row["asker"]),
                bool(row["faulty"]),
                row["seconds"],
                row["tokens"],
                frozenset(tool for number, tool in enumerate(tools) if row[f"tool_{number}"]),
            )
            for row in self._db.rows(sql, [*tools, canary_id, _MAX_REPLIES])
        ]

    def watch(self, agent: str, revision: str) -> Watch:
        for row in self._db.rows("select * from watches where agent = ? and revision = ?", [agent, revision]):
            return Watch(agent, revision, row["since"], row["best"] and orjson.loads(row["best"]))
        return Watch(agent, revision)

    def set_watch(self, watch: Watch) -> None:
        self._db.insert("watches", vars(watch), replacing="agent")
