"""What an agent practises with `practice.own_work`: its logged requests, and the tasks that a model wrote for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from _pawl_core import Json
from _pawl_store.db.base import LOG, Queries, by_age, decoded, flagged
from _pawl_store.feedback.signal_scan import RECENT
from _pawl_store.versions.lineage import ancestry

# An agent keeps this many written tasks for training, and as many for testing. The oldest go first.
_KEPT = 2000


@dataclass(frozen=True)
class WrittenTask:
    """A request that a model wrote, with the call that it asks for."""

    id: str
    agent: str
    created: float
    # The model that wrote it, and so labelled it.
    writer: str
    split: str
    request: str
    tool: str
    arguments: Json
    # Other tools that may be called on the way.
    free_tools: list[str] = field(default_factory=list)
    # The logged request that it was modelled on, and is erased with.
    interaction: str | None = None
    # The arguments that the request does not state. They have the values that a rater approved for `interaction`.
    implied: list[str] = field(default_factory=list)
    # How it went in the last run that practised it.
    attempts: int = 0
    passes: int = 0
    # The request and `arguments` lack a value that the tool needs, so the agent should ask for it.
    incomplete: bool = False


class OwnWork(Queries):
    def mark(self, agent: str, interactions: Collection[str]) -> int:
        """Has the next run practise these first, and write more like them. Returns how many it marked.

        One that opted out is left out. So, in the run, is one that is frozen, held out or from a blocked user.
        """
        sql = """
            insert into marked_requests select id, agent, ? from interactions
            where id = ? and agent = ? and status = 'completed' and not opted_out
            on conflict (interaction) do update set created = excluded.created
        """
        with self._db.transaction(sharing=LOG):
            now = self._db.now()
            return sum(self._db.write(sql, [now, each, agent]) for each in sorted(set(interactions)))

    def marked(self, agent: str) -> list[str]:
        """Returns the marked interactions that no run has taken yet, the latest mark first."""
        sql = "select interaction from marked_requests where agent = ? order by created desc, interaction"
        return [row["interaction"] for row in self._db.rows(sql, [agent])]

    def unmark(self, interactions: Collection[str]) -> None:
        self._db.write_in("delete from marked_requests where interaction in ({})", interactions)

    def unlearned(self, agent: str, head: str, before: float, limit: int) -> list[str]:
        """Returns the latest requests from before that time, less those that `head` or an ancestor was trained on."""
        sql = f"""
            with recursive {ancestry("head")} select id from {RECENT} join interactions using (id)
            where choice_of is null and created <= :before and not exists (
                select 1 from trained_on
                where interaction = id and trained_on.agent = :agent
                and trained_on.version in (select name from head_line)
            ) order by {by_age("id")} desc limit :limit
        """
        rows = self._db.rows(sql, {"agent": agent, "head": head, "before": before, "limit": limit})
        return [row["id"] for row in rows]

    def latest(self, agent: str, limit: int) -> list[str]:
        sql = f"select id from {RECENT} order by {by_age('id')} desc limit :limit"
        return [row["id"] for row in self._db.rows(sql, {"agent": agent, "limit": limit})]

    def count_since(self, agent: str, moment: float) -> int:
        sql = f"select count(*) as count from {RECENT} join interactions using (id) where created > :moment"
        return int(self._db.rows(sql, {"agent": agent, "moment": moment})[0]["count"])

    def undecided_conversations(self, agent: str, read: Collection[str]) -> set[str]:
        """Returns those with a rating that no run has read, bar the interactions in `read`. The gate may want them."""
        sql = """
            select id, conversation from feedback cross join interactions
            where id = feedback.interaction and feedback.run is null and agent = ?
        """
        return {row["conversation"] for row in self._db.rows(sql, [agent]) if row["id"] not in read}

    def add(self, tasks: Sequence[WrittenTask], since: float) -> None:
        """Stores the tasks, except any whose interaction is gone, or has lost something to an erasure since then."""
        intact = """
            select 1 from interactions where id = :id
            and not exists (select 1 from erased where interaction = :id and at >= :since)
        """
        prune = f"""
            delete from written_tasks where agent = :agent and split = :split and id not in (
                select id from written_tasks where agent = :agent and split = :split order by created desc limit {_KEPT}
            )
        """
        with self._db.transaction(sharing=LOG):
            for task in tasks:
                if task.interaction is None or self._db.rows(intact, {"id": task.interaction, "since": since}):
                    self._db.insert("written_tasks", vars(task), replacing="id")
            for agent, split in {(task.agent, task.split) for task in tasks}:
                self._db.write(prune, {"agent": agent, "split": split})

    def tasks(self, agent: str) -> list[WrittenTask]:
        """Returns the agent's written tasks, latest first."""
        rows = self._db.rows("select * from written_tasks where agent = ? order by created desc, id", [agent])
        return [
            WrittenTask(**flagged(decoded(row, "arguments", "free_tools", "implied"), "incomplete")) for row in rows
        ]

    def note_results(self, passes: Mapping[str, Sequence[bool]]) -> None:
        rows = [(len(each), sum(each), task) for task, each in passes.items()]
        self._db.write_many("update written_tasks set attempts = ?, passes = ? where id = ?", rows)

    def forget(self, agent: str, task: str | None) -> int:
        """Deletes one written task, or with None all of the agent's. Returns how many."""
        return self._db.write("delete from written_tasks where agent = ? and id = coalesce(?, id)", [agent, task])
