"""Rules that keep ratings out of learning and out of decisions. Nothing is deleted, so each can be lifted."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from _pawl_store.db.base import CONTROL, Database, flagged
from _pawl_store.versions.lineage import ancestry


def calls(tool: str) -> str:
    """SQL: whether the row of `interactions` called the tool that this SQL names. In arguments, quotes are escaped."""
    return f"""exists (
        select 1 from steps where steps.interaction = interactions.id
        and replace(tool_calls, '"name":"' || {tool} || '"', '') != tool_calls
    )"""


def _within(moment: str) -> str:
    return f"{moment} between coalesce(rule.since, {moment}) and coalesce(rule.until, {moment})"


# SQL: whether `rule` covers a row of `feedback` and `interactions`. An outage is timed by replies, a raid by ratings.
COVERS = f"""
    rule.agent = interactions.agent and rule.version is null
    and ({_within("interactions.created")} or {_within("feedback.created")})
    and (rule.rated_before is null or feedback.created <= rule.rated_before)
    and (rule.key is null or rule.key in (feedback.key, interactions.key))
    and (rule.revision is null or rule.revision = interactions.revision)
    and (rule.tool is null or {calls("rule.tool")})
"""


@dataclass(frozen=True)
class Quarantine:
    """It covers the ratings that meet all of its conditions."""

    agent: str
    since: float | None = None
    until: float | None = None
    tool: str | None = None
    key: str | None = None
    revision: str | None = None
    # When a rule changed. A later rating counts, even of an earlier reply.
    rated_before: float | None = None
    # In place of conditions: what this version was taught before it was rolled back. Those ratings still count as
    # evidence on the versions that they rated.
    version: str | None = None
    # The gate only suspects them, so this ends with the next promotion.
    by_gate: bool = False
    reason: str | None = None
    id: str = field(default_factory=lambda: f"q_{secrets.token_hex(4)}")
    created: float = field(default_factory=time.time)


class Quarantines:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, quarantine: Quarantine, set_aside: Iterable[str] = ()) -> None:
        with self._db.transaction(CONTROL):
            self._db.insert("quarantines", vars(quarantine))
            self._db.write_many("insert into set_aside values (?, ?)", [(each, quarantine.id) for each in set_aside])

    def of(self, agent: str) -> list[Quarantine]:
        rows = self._db.rows("select * from quarantines where agent = ? order by created", [agent])
        return [Quarantine(**flagged(row, "by_gate")) for row in rows]

    def covered(self, quarantine_id: str) -> set[str]:
        """The interactions."""
        sql = f"""
            select interaction from set_aside where quarantine = :id
            union select interaction from quarantines as rule cross join feedback cross join interactions
            where rule.id = :id and interactions.id = feedback.interaction and {COVERS}
        """
        return {row["interaction"] for row in self._db.rows(sql, {"id": quarantine_id})}

    def end_with_promotion(self, agent: str, version: str) -> None:
        """Of what rollbacks set aside, frees all that the gate did, and whatever that version has learned."""
        named = {"agent": agent, "tip": version}
        rollbacks = "select id from quarantines where agent = :agent and version is not null"
        taught = f"""
            with recursive {ancestry("tip")}
            select interaction from trained_on where agent = :agent and version in (select name from tip_line)
        """
        freed = f"quarantine in ({rollbacks} and by_gate) or quarantine in ({rollbacks}) and interaction in ({taught})"
        with self._db.transaction(CONTROL):
            if self._db.write(f"delete from set_aside where {freed}", named):
                emptied = f"id in ({rollbacks}) and id not in (select quarantine from set_aside)"
                self._db.write(f"delete from quarantines where {emptied}", {"agent": agent})

    def remove(self, agent: str, quarantine_id: str) -> bool:
        with self._db.transaction(CONTROL):
            if removed := self._db.write("delete from quarantines where agent = ? and id = ?", [agent, quarantine_id]):
                self._db.write("delete from set_aside where quarantine = ?", [quarantine_id])
        return bool(removed)
