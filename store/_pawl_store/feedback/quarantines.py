"""Rules that keep ratings out of learning and out of decisions. Nothing is deleted, so each can be lifted."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from _pawl_store.db.base import CONTROL, Queries, flagged
from _pawl_store.versions.lineage import ancestry


def called_tool(tool: str) -> str:
    """Returns SQL for whether a row of `interactions` called `tool`, an SQL expression for a tool's name."""
    # Quotes inside a call's arguments are escaped, so only a real name matches.
    return f"""exists (
        select 1 from steps where steps.interaction = interactions.id
        and replace(tool_calls, '"name":"' || {tool} || '"', '') != tool_calls
    )"""


def _within(moment: str) -> str:
    return f"{moment} between coalesce(rule.since, {moment}) and coalesce(rule.until, {moment})"


# SQL: whether the quarantine `rule` covers a row of `feedback` and `interactions`. Its time span matches either the
# reply (as for an outage) or the rating (as for a burst of bad ratings).
COVERS = f"""
    rule.agent = interactions.agent and rule.version is null
    and ({_within("interactions.created")} or {_within("feedback.created")})
    and (rule.rated_before is null or feedback.created <= rule.rated_before)
    and (rule.key is null or rule.key in (feedback.key, interactions.key))
    and (rule.revision is null or rule.revision = interactions.revision)
    and (rule.tool is null or {called_tool("rule.tool")})
"""


@dataclass(frozen=True)
class Quarantine:
    """A rule that excludes the ratings which meet all of its conditions."""

    agent: str
    since: float | None = None
    until: float | None = None
    tool: str | None = None
    key: str | None = None
    revision: str | None = None
    # Covers only ratings given by this time, such as when a policy changed. A later rating of an earlier reply counts.
    rated_before: float | None = None
    # Set in place of conditions: covers what this rolled-back version was trained on. Those ratings still count as
    # evidence on the versions that they rated.
    version: str | None = None
    # The gate made it, on suspicion only, so it ends with the next promotion.
    by_gate: bool = False
    reason: str | None = None
    id: str = field(default_factory=lambda: f"q_{secrets.token_hex(4)}")
    created: float = field(default_factory=time.time)


class Quarantines(Queries):
    def add(self, quarantine: Quarantine, set_aside: Iterable[str] = ()) -> None:
        with self._db.transaction(CONTROL):
            self._db.insert("quarantines", vars(quarantine))
            self._db.write_many("insert into set_aside values (?, ?)", [(each, quarantine.id) for each in set_aside])

    def of(self, agent: str) -> list[Quarantine]:
        rows = self._db.rows("select * from quarantines where agent = ? order by created", [agent])
        return [Quarantine(**flagged(row, "by_gate")) for row in rows]

    def covered(self, quarantine_id: str) -> set[str]:
        """Returns the ids of the interactions that a quarantine covers."""
        sql = f"""
            select interaction from set_aside where quarantine = :id
            union select interaction from quarantines as rule cross join feedback cross join interactions
            where rule.id = :id and interactions.id = feedback.interaction and {COVERS}
        """
        return {row["interaction"] for row in self._db.rows(sql, {"id": quarantine_id})}

    def end_with_promotion(self, agent: str, version: str) -> None:
        """Lifts the quarantines from the gate's rollbacks, and frees from the others what `version` was trained on."""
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
