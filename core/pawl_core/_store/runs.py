"""The job table: the gateway asks for runs, and the learner takes them."""

import secrets
import time
from typing import Literal

import orjson

from pawl_core._records import Json, Run
from pawl_core._store.database import Database, decoded

# A run whose version is still waiting for its proof has not had its effect on traffic, so it is not done.
_SELECT = """
    select id, runs.agent, iif(state = 'staged' and status = 'done', 'running', status) as status, trigger,
        runs.created, finished, version, metrics,
        iif(state = 'staged', 'it goes live once a gateway has proved it on the engine', runs.reason) as reason
    from runs left join versions on (versions.agent, name) = (runs.agent, version)
"""


class Runs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def request(self, agent: str, trigger: Literal["request", "schedule"]) -> Run:
        """A run that is still queued will see the same ratings, so it serves for this request too."""
        with self._db.transaction():
            if queued := self._find("status = 'queued' and runs.agent = ?", agent):
                return queued[0]
            run = Run(f"run_{secrets.token_hex(12)}", agent, "queued", trigger, time.time())
            self._db.insert("runs", vars(run))
        return run

    def take(self) -> Run | None:
        for run in self._find("status = 'queued' order by runs.created limit 1"):
            self._db.write("update runs set status = 'running' where id = ?", [run.id])
            return self.get(run.id)
        return None

    def requeue_interrupted(self) -> None:
        """A run changes nothing until the one transaction that finishes it, so it can simply start again."""
        self._db.write("update runs set status = 'queued' where status = 'running'")

    def finish(
        self,
        run_id: str,
        status: Literal["done", "skipped", "failed"],
        *,
        version: str | None = None,
        reason: str | None = None,
        metrics: Json | None = None,
    ) -> None:
        self._db.write(
            "update runs set status = ?, finished = ?, version = ?, reason = ?, metrics = ? where id = ?",
            [status, time.time(), version, reason, orjson.dumps(metrics or {}).decode(), run_id],
        )

    def get(self, run_id: str) -> Run | None:
        return next(iter(self._find("id = ?", run_id)), None)

    def newest(self, agent: str, limit: int) -> list[Run]:
        return self._find("runs.agent = ? order by runs.created desc limit ?", agent, limit)

    def _find(self, condition: str, *parameters: str | int) -> list[Run]:
        return [Run(**decoded(row, "metrics")) for row in self._db.rows(f"{_SELECT} where {condition}", parameters)]
