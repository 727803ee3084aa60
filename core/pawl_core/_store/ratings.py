"""Which rated interactions the learner has seen, and what became of each."""

from collections.abc import Mapping
from dataclasses import dataclass

from pawl_core._records import Json
from pawl_core._store.database import CONTROL, Database

# The cross join makes SQLite start from the few new ratings, not from the agent's many interactions.
_NEW = """
    from feedback cross join interactions
    where interactions.id = feedback.interaction and feedback.run is null and interactions.agent = ?
"""
_APPROVAL = "coalesce(score, case rating when 'up' then 1 when 'down' then 0 end)"


@dataclass(frozen=True)
class Replayable:
    interaction: str
    approval: float
    times_trained: int


class Ratings:
    def __init__(self, db: Database) -> None:
        self._db = db

    def backlog(self, agent: str) -> int:
        return int(self._db.rows(f"select count(distinct interaction) as count {_NEW}", [agent])[0]["count"])

    def new(self, agent: str, limit: int) -> dict[str, int]:
        """The latest interactions with unseen feedback, each with the serial number of its latest."""
        sql = f"select interaction, max(serial) as latest {_NEW} group by interaction order by latest desc limit ?"
        return {row["interaction"]: row["latest"] for row in self._db.rows(sql, [agent, limit])}

    def replayable(self, agent: str, revision: str, limit: int) -> list[Replayable]:
        sql = f"""
            select seen.interaction, avg({_APPROVAL}) as approval,
                (select count(*) from trained_on where interaction = seen.interaction) as times_trained
            from (
                select interaction from outcomes where agent = ? and revision = ? and replayable
                order by interaction desc limit ?
            ) as seen join feedback using (interaction)
            group by seen.interaction having count({_APPROVAL}) > 0 and count(run) = count(*)
            order by seen.interaction
        """
        return [Replayable(**row) for row in self._db.rows(sql, [agent, revision, limit])]

    def settle(self, run: str, seen: Mapping[str, int], reasons: Mapping[str, str], replayable: set[str]) -> None:
        """Records that a run has seen this feedback. What was posted after it looked stays new."""
        with self._db.transaction(CONTROL):
            for interaction, serial in seen.items():
                self._db.write(
                    "update feedback set run = ? where interaction = ? and serial <= ? and run is null",
                    [run, interaction, serial],
                )
                self._db.write("delete from outcomes where interaction = ?", [interaction])
                self._db.write(
                    "insert into outcomes select id, agent, revision, ?, ?, ? from interactions where id = ?",
                    [run, reasons.get(interaction), interaction in replayable, interaction],
                )

    def reopen(self, agent: str) -> int:
        """Makes every rating that could be learned from new again. Returns how many."""
        sql = """
            update feedback set run = null
            where run is not null and interaction in (select interaction from outcomes where agent = ? and replayable)
        """
        return self._db.write(sql, [agent])

    def outcome(self, interaction: str) -> Json:
        """Whether it was learned from, and why not."""
        versions = self._db.rows(
            """select version from trained_on join versions on (versions.agent, name) = (trained_on.agent, version)
            where interaction = ? and state != 'refused' order by created""",
            [interaction],
        )
        runs = [row["run"] for row in self._db.rows("select run from feedback where interaction = ?", [interaction])]
        outcomes = self._db.rows("select run, reason from outcomes where interaction = ?", [interaction])
        if None in runs:
            status, outcomes = "waiting", []
        elif versions:
            status = "learned"
        else:
            status = "skipped" if runs else "unrated"
        outcome = outcomes[0] if outcomes else {"run": None, "reason": None}
        return {"status": status, **outcome, "versions": [row["version"] for row in versions]}
