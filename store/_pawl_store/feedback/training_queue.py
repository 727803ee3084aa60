"""Which rated interactions the learner has seen, and what became of each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from _pawl_core import Json
from _pawl_store.db.base import CONTROL, Database, Queries, by_age, flagged
from _pawl_store.feedback.ratings import APPROVAL, IS_CORRECTED, MAX_SCANNED_RATINGS
from _pawl_store.versions.lineage import ancestry

# The cross join makes SQLite start from the few new ratings, not from the agent's many interactions.
_NEW = """
    from feedback cross join interactions
    where interactions.id = feedback.interaction and feedback.run is null and interactions.agent = ?
"""

HELD_OUT = "it is held out, to test new versions on"


def why_opted_out(*, stored: bool, background: bool) -> str:
    if not stored:
        return "its request had store: false, so only its usage was kept (the agent's always_store disregards that)"
    return "it was a front end's background job" if background else "its request opted out of training"


@dataclass(frozen=True)
class Replayable:
    interaction: str
    approval: float
    times_trained: int
    corrected: bool = False


class TrainingQueue(Queries):
    def __init__(self, db: Database, base_model: str) -> None:
        super().__init__(db)
        self._base_model = base_model

    def backlog(self, agent: str) -> int:
        return int(self._db.rows(f"select count(distinct interaction) as count {_NEW}", [agent])[0]["count"])

    def new(self, agent: str, limit: int) -> dict[str, int]:
        """Returns the latest interactions with unconsumed feedback, each with its highest serial number."""
        sql = f"select interaction, max(serial) as latest {_NEW} group by interaction order by latest desc limit ?"
        return {row["interaction"]: row["latest"] for row in self._db.rows(sql, [agent, limit])}

    def overdue(self, agent: str, up_to: int, limit: int) -> dict[str, int]:
        """Like `new`, but returns the earliest, and only for feedback up to the serial number `up_to`."""
        sql = f"select interaction, max(serial) as latest {_NEW} and serial <= ? group by interaction order by latest"
        return {row["interaction"]: row["latest"] for row in self._db.rows(f"{sql} limit ?", [agent, up_to, limit])}

    def last_serial(self) -> int:
        return int(self._db.rows("select coalesce(max(serial), 0) as last from feedback")[0]["last"])

    def held_out(self, agent: str) -> list[str]:
        """Returns the ids of the held-out interactions, latest first."""
        sql = "select interaction from outcomes where agent = ? and held_out"
        rows = self._db.rows(f"{sql} order by {by_age('interaction')} desc", [agent])
        return [row["interaction"] for row in rows]

    def release(self, held_out: Collection[str]) -> None:
        """Opens held-out interactions to replay, once newer ones have replaced them in the held-out set."""
        sql = """
            update outcomes set held_out = false, replayable = true, reason = 'it was held out, and is open to replay'
            where interaction in ({})
        """
        self._db.write_in(sql, held_out)

    def is_held_out(self, conversation: str) -> bool | None:
        """Returns True if the conversation is held out, False if any of it is open to training, and otherwise None."""
        sql = """
            select coalesce(outcomes.held_out, false) or coalesce(unrated.held_out, false) as held_out,
                coalesce(replayable, false) or (unrated.run is not null and unrated.reason is null)
                or exists (select 1 from trained_on where trained_on.interaction = part.id) as trainable
            from (
                select id from interactions where id = :conversation
                union all select id from interactions where conversation != id and conversation = :conversation
            ) as part left join outcomes on outcomes.interaction = part.id
            left join teacher_replies as unrated on unrated.interaction = part.id
        """
        parts = self._db.rows(sql, {"conversation": conversation})
        return False if any(part["trainable"] for part in parts) else any(part["held_out"] for part in parts) or None

    def replayable(self, agent: str, limit: int) -> list[Replayable]:
        sql = f"""
            select seen.interaction, avg({APPROVAL}) as approval,
                (select count(*) from trained_on where interaction = seen.interaction) as times_trained,
                count(case when {IS_CORRECTED} then 1 end) as corrected
            from (
                select interaction from outcomes where agent = ? and replayable
                order by {by_age("interaction")} desc limit ?
            ) as seen join feedback using (interaction)
            group by seen.interaction having count({APPROVAL}) > 0 and count(run) = count(*)
            order by {by_age("seen.interaction")}
        """
        return [Replayable(**flagged(row, "corrected")) for row in self._db.rows(sql, [agent, limit])]

    def replayable_pairs(self, agent: str, limit: int) -> list[str]:
        """Returns the latest replies that were chosen over others, and are open to replay."""
        sql = """
            select feedback.interaction from feedback cross join outcomes
            where outcomes.interaction = feedback.interaction and target = 'pair' and feedback.run is not null
            and agent = ? and replayable group by feedback.interaction order by max(serial) desc limit ?
        """
        return [row["interaction"] for row in self._db.rows(sql, [agent, limit])]

    def mark_consumed(
        self,
        run: str,
        seen: Mapping[str, int],
        reasons: Mapping[str, str],
        replayable: set[str],
        circumstances: Mapping[str, str],
    ) -> None:
        """Records that a run consumed each interaction's feedback, up to its serial number in `seen`.

        `circumstances` identifies the setup under which an interaction was skipped. It is read again if that changes.
        """
        sql = """
            insert into outcomes (interaction, agent, run, reason, replayable, held_out, circumstances)
            select id, agent, ?, ?, ?, ?, ? from interactions where id = ?
        """
        with self._db.transaction(CONTROL):
            for each, serial in seen.items():
                self._db.write(
                    "update feedback set run = ? where interaction = ? and serial <= ? and run is null",
                    [run, each, serial],
                )
                self._db.write("delete from outcomes where interaction = ?", [each])
                reason = reasons.get(each)
                outcome = [run, reason, each in replayable, reason == HELD_OUT, circumstances.get(each)]
                self._db.write(sql, [*outcome, each])

    def skipped_under_other_setup(self, agent: str, circumstances: str, limit: int) -> list[str]:
        """Returns the interactions that were skipped under a different setup than `circumstances`."""
        # Two range scans use the index, where `!=` would read every skipped row.
        each = "select interaction from outcomes where agent = :agent and circumstances {} :now"
        sql = f"{each.format('<')} union all {each.format('>')} limit :limit"
        rows = self._db.rows(sql, {"agent": agent, "now": circumstances, "limit": limit})
        return [row["interaction"] for row in rows]

    def skipped_because(self, agent: str, reason: str, limit: int) -> list[str]:
        """Returns the skipped interactions whose reason begins with `reason`."""
        sql = """
            select interaction from outcomes
            where agent = ? and circumstances is not null and substr(reason, 1, ?) = ? limit ?
        """
        return [row["interaction"] for row in self._db.rows(sql, [agent, len(reason), reason, limit])]

    def requeue_skipped(self, learnable: Collection[str], reasons: Mapping[str, str], circumstances: str) -> None:
        """Requeues the skipped interactions that are now `learnable`, and gives the others their new `reasons`."""
        with self._db.transaction(CONTROL):
            self.requeue(learnable)
            self._db.write_in("delete from outcomes where interaction in ({})", learnable)
            self._db.write_many(
                "update outcomes set reason = ?, circumstances = ? where interaction = ?",
                [(reason, circumstances, interaction) for interaction, reason in reasons.items()],
            )

    def latest_skips(self, agent: str, limit: int) -> list[str | None]:
        """Returns why each recently rated interaction is skipped, or None. An opt-out shows before any run."""
        sql = """
            select opted_out, stored, background, case when circumstances is not null then reason end as reason
            from (
                select interaction from feedback cross join interactions
                where interactions.id = feedback.interaction and agent = ? and source in ('user', 'import')
                and serial > (select max(serial) from feedback) - ? order by serial desc limit ?
            ) as latest join interactions on interactions.id = latest.interaction
            left join outcomes on outcomes.interaction = latest.interaction
            group by latest.interaction, opted_out, stored, background, circumstances, reason
        """
        return [
            why_opted_out(stored=row["stored"], background=row["background"]) if row["opted_out"] else row["reason"]
            for row in self._db.rows(sql, [agent, MAX_SCANNED_RATINGS, limit])
        ]

    def requeue(self, interactions: Collection[str]) -> None:
        """Makes their ratings new again, or themselves if they are a teacher's unrated replies."""
        for table in ("feedback", "teacher_replies"):
            self._db.write_in(f"update {table} set run = null where interaction in ({{}})", interactions)

    def requeue_all(self, agent: str) -> int:
        """Makes every rating and unrated reply that could be learned from new again. Returns how many ratings."""
        self._db.write("update teacher_replies set run = null where agent = ? and reason is null", [agent])
        sql = """
            update feedback set run = null
            where run is not null and interaction in (select interaction from outcomes where agent = ? and replayable)
        """
        return self._db.write(sql, [agent])

    def outcome(self, interaction: str) -> Json:
        """Returns whether this base model has learned from the interaction and in which versions, or else why not."""
        trained = self._db.rows(
            """select versions.agent, version, state from trained_on
            join versions on (versions.agent, name) = (trained_on.agent, version)
            where interaction = ? and base_model = ? and state != 'refused' order by created""",
            [interaction, self._base_model],
        )
        versions = [row["version"] for row in trained if row["state"] != "rejected"]
        runs = [row["run"] for row in self._db.rows("select run from feedback where interaction = ?", [interaction])]
        last = next(iter(self._db.rows("select * from outcomes where interaction = ?", [interaction])), {})
        run, reason, replayable = last.get("run"), last.get("reason"), last.get("replayable")
        # Replay may since have taught a rating that a run withheld, but none that a rollback has quarantined.
        is_quarantined = last.get("circumstances") and trained and trained[-1]["state"] == "rolled_back"
        opted_out = "select stored, background from interactions where id = ? and opted_out"
        if runs and (flags := self._db.rows(opted_out, [interaction])):
            status, reason = "skipped", reason or why_opted_out(**flags[0])
        elif None in runs:
            status, run, reason = "waiting", None, None
        elif runs and reason and (is_quarantined or not replayable):
            status = "skipped"
        elif versions and (undone := self._undone(interaction, trained)):
            status, reason = undone
        elif versions:
            status, reason = "learned", None
        elif runs and trained:
            status, reason = "rejected", f"the gate rejected {trained[-1]['version']}"
        elif replayable and not reason:  # Another base model learned it, and no learner has started on this one.
            status, run = "waiting", None
        else:
            status = "skipped" if runs else "unrated"
        return {"status": status, "run": run, "reason": reason, "versions": versions}

    def _undone(self, interaction: str, trained: list[Json]) -> tuple[str, str] | None:
        """Returns a status and a reason, if a rollback has taken every version that learned it out of the line."""
        aside = self._db.rows("select quarantine from set_aside where interaction = ?", [interaction])
        if not aside and all(row["state"] != "rolled_back" for row in trained):
            return None
        (tips,) = self._db.rows("select name as agent, live, head from agents where name = ?", [trained[0]["agent"]])
        lines = f"with recursive {ancestry('live')}, {ancestry('head')}"
        kept = self._db.rows(f"{lines} select name from live_line union select name from head_line", tips)
        if {row["name"] for row in kept} & {row["version"] for row in trained}:
            return None
        undone = f"{trained[-1]['version']} learned it, and a rollback has undone that"
        if aside:
            return "skipped", f"{undone}; it is in the quarantine {aside[0]['quarantine']}"
        return "waiting", f"{undone}; a later run may replay it"

    def outcomes(self, interactions: Collection[str]) -> dict[str, Json]:
        """Returns the `outcome` of each. Most are unrated, and cost no query of their own."""
        rated = self._db.rows_in("select interaction from feedback where interaction in ({})", interactions)
        rated += self._db.rows_in("select interaction from trained_on where interaction in ({})", interactions)
        unrated: Json = {"status": "unrated", "run": None, "reason": None, "versions": []}
        known = {row["interaction"] for row in rated}
        return {each: self.outcome(each) if each in known else unrated for each in interactions}
