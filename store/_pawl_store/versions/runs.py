"""The job table: gateways ask for runs, and learners take them under a lease."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from _pawl_core import Json, PawlError, Run
from _pawl_store.db.base import CONTROL, Queries, as_json, decoded

# A run has not had its effect on traffic while its version waits for its probe or for the release controller.
_SELECT = """
    select id, runs.agent, trigger, runs.created, finished, version, metrics,
        case when status = 'done' and (state = 'staged' or state = 'passed' and versions.reason is null)
            then 'running' else status end as status,
        case when state = 'staged' then 'it gets traffic once a gateway has proved it on the engine'
            when state in ('passed', 'shadow', 'canary') then versions.reason
            else runs.reason end as reason
    from runs left join versions on (versions.agent, name) = (runs.agent, version)
"""
_UNFINISHED = "select id, agent, status, held_until from runs where status in ('queued', 'running') order by created"
_RUNS_SEARCHED = 20
_HELD = "id = :run and holder = :holder and status = 'running' and held_until > :now"


class LeaseLostError(PawlError):
    def __init__(self) -> None:
        super().__init__("this learner's lease on the run lapsed, so its work is dropped and the run starts again")


@dataclass(frozen=True)
class Lease:
    """The sole right to train an agent, until the run ends or its learner falls silent for `seconds`."""

    run: Run
    holder: str
    seconds: float


class Runs(Queries):
    def request(self, agent: str, trigger: Literal["request", "schedule"]) -> Run:
        """Queues a run. If the agent has one queued already, it will see the same ratings, and is returned instead."""
        with self._db.transaction(CONTROL):
            if queued := self._find("status = 'queued' and runs.agent = ?", agent):
                return queued[0]
            run = Run(f"run_{secrets.token_hex(12)}", agent, "queued", trigger, time.time())
            self._db.insert("runs", vars(run))
        return run

    def take(self, agents: Collection[str], seconds: float) -> Lease | None:
        """Leases the next run. One whose lease lapsed starts again, since only its last transaction has an effect."""
        if not self._next_free(agents):
            return None  # Idle learners look often, and need no lock to find nothing.
        with self._db.transaction(CONTROL):
            if not (run_id := self._next_free(agents)):
                return None
            holder = secrets.token_hex(8)
            self._db.write(
                "update runs set status = 'running', holder = ?, held_until = ? where id = ?",
                [holder, self._db.now() + seconds, run_id],
            )
            return Lease(self._find("id = ?", run_id)[0], holder, seconds)

    def renew(self, lease: Lease) -> None:
        self._update_held(lease, "held_until = :now + :seconds", {"seconds": lease.seconds})

    def release(self, lease: Lease) -> None:
        """Lets the next learner start an unfinished run at once."""
        sql = "update runs set status = 'queued' where id = ? and holder = ? and status = 'running'"
        self._db.write(sql, [lease.run.id, lease.holder])

    def finish(
        self,
        lease: Lease,
        status: Literal["done", "skipped", "failed"],
        *,
        version: str | None = None,
        reason: str | None = None,
        metrics: Json | None = None,
    ) -> None:
        """Raises LeaseLostError, and so undoes the transaction around it, unless the lease still holds."""
        self._update_held(
            lease,
            "status = :status, finished = :now, version = :version, reason = :reason, metrics = :metrics",
            {"status": status, "version": version, "reason": reason, "metrics": as_json(metrics or {})},
        )

    def get(self, run_id: str) -> Run | None:
        return next(iter(self._find("id = ?", run_id)), None)

    def newest(self, agent: str, limit: int) -> list[Run]:
        return self._find("runs.agent = ? order by runs.created desc limit ?", agent, limit)

    def latest_with(self, agent: str, metric: str) -> Run | None:
        """The latest run that has this metric. Only the last few are searched, since each run hands its own on."""
        return next((each for each in self.newest(agent, _RUNS_SEARCHED) if metric in each.metrics), None)

    def count(self, agent: str) -> int:
        return int(self._db.rows("select count(*) as count from runs where agent = ?", [agent])[0]["count"])

    def count_by_status(self, agent: str) -> dict[str, tuple[int, float]]:
        """Returns, for each status, the number of runs and when the last one finished."""
        sql = "select status, count(*) as count, max(finished) as latest from runs where agent = ? group by status"
        return {row["status"]: (row["count"], row["latest"] or 0) for row in self._db.rows(sql, [agent])}

    def unfinished(self, agents: Collection[str]) -> list[str]:
        return [run["id"] for run in self._db.rows(_UNFINISHED) if run["agent"] in agents]

    def _next_free(self, agents: Collection[str]) -> str | None:
        runs = self._db.rows(_UNFINISHED)
        now = self._db.now()
        taken = {run["agent"] for run in runs if run["status"] == "running" and run["held_until"] > now}
        return next((run["id"] for run in runs if run["agent"] in agents and run["agent"] not in taken), None)

    def _update_held(self, lease: Lease, changes: str, values: Json) -> None:
        with self._db.transaction(CONTROL):
            held = {"run": lease.run.id, "holder": lease.holder, "now": self._db.now()}
            if not self._db.write(f"update runs set {changes} where {_HELD}", held | values):
                raise LeaseLostError

    def _find(self, condition: str, *parameters: str | int) -> list[Run]:
        return [Run(**decoded(row, "metrics")) for row in self._db.rows(f"{_SELECT} where {condition}", parameters)]
