"""Takes runs from the job table, and adds its own on the schedule."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pawl_core._config import Config
from pawl_core._errors import PawlError, first_line
from pawl_core._models import release_memory
from pawl_core._records import Run
from pawl_core._schedule import next_run
from pawl_core._store import Store
from pawl_learner._round import Learner

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Daemon:
    def __init__(self, config: Config, store: Store) -> None:
        self._config = config
        self._store = store
        self._learner = Learner(config, store)

    def run_forever(self) -> None:
        schedule = self._config.learner.schedule
        with self._sole_learner():
            log.info("the learner is ready; schedule: %s", schedule)
            due = next_run(schedule, time.time())
            while True:
                if time.time() >= due:
                    due = next_run(schedule, time.time())
                    self._request_where_new()
                if not self._work_off_queue():
                    time.sleep(_POLL_SECONDS)

    def run_once(self) -> list[Run]:
        with self._sole_learner():
            self._request_where_new()
            return self._work_off_queue()

    @contextmanager
    def _sole_learner(self) -> Iterator[None]:
        try:
            lock = FileLock(Path(self._config.data_dir, "learner.lock")).acquire(blocking=False)
        except Timeout:
            raise PawlError(
                "a learner already runs on this data_dir; ask it with POST /admin/agents/NAME/train"
            ) from None
        with lock:
            self._store.runs.requeue_interrupted()
            yield

    def _request_where_new(self) -> None:
        for agent in self._config.agents:
            if self._store.ratings.backlog(agent):
                self._store.runs.request(agent, "schedule")

    def _work_off_queue(self) -> list[Run]:
        finished = []
        while run := self._store.runs.take():
            self._attempt(run)
            run = self._store.runs.get(run.id) or run
            log.info("%s: %s", run.agent, summary(run))
            finished.append(run)
        return finished

    def _attempt(self, run: Run) -> None:
        if not self._store.ratings.backlog(run.agent):
            self._store.runs.finish(run.id, "skipped", reason="there are no new ratings")
            return
        log.info("%s: training; on a CPU this takes a minute or more", run.agent)
        try:
            self._learner.run(run)
        except Exception as error:  # It costs this run, not the daemon. Its ratings stay new.
            if not isinstance(error, PawlError):
                log.exception("run %s failed", run.id)
            self._store.runs.finish(run.id, "failed", reason=first_line(error))
        release_memory()


def summary(run: Run) -> str:
    if run.version is None:
        return f"{run.status}: {run.reason}"
    counts = "{new} new and {replayed} replayed ratings; backlog {backlog}".format_map(run.metrics)
    return f"made {run.version} from {counts}" + (f"; {run.reason}" if run.reason else "")
