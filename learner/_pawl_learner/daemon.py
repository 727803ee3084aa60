"""Takes runs from the job table, and adds its own on the schedule."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from _pawl_control import ErasureManager, add_discovered_agents, is_trained
from _pawl_control.release import prune_adapters
from _pawl_control.status import engines_are_loading, outcome_of
from _pawl_core import ApiError, PawlError, Run, first_line
from _pawl_core.config import Config, next_run
from _pawl_learner.format_publisher import publish_format
from _pawl_learner.heartbeat import Heartbeat, heartbeat
from _pawl_learner.own_work.resting import has_own_work
from _pawl_learner.publish import unevaluated_head
from _pawl_learner.rl.early_stopping import EarlyStopping
from _pawl_learner.run import Learner
from _pawl_learner.samples.reconsider import circumstances_of
from _pawl_learner.signals.collect import may_find_signals
from _pawl_learner.signals.lesson_names import LessonScreen
from _pawl_learner.training.distributed import DataParallel
from _pawl_store import Lease, LeaseLostError, Store
from pawl_environments._tasks import named_task_sets, practice_copies

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STORE_RETRY_SECONDS = 5
_MAINTENANCE_SECONDS = 1
_REBUILD_RETRY_SECONDS = 60


class Daemon:
    def __init__(self, config: Config, store: Store, workers: DataParallel) -> None:
        self._config = config
        self._store = store
        self._workers = workers
        self._erasure_manager = ErasureManager(config, store)
        self._heartbeat = Heartbeat(store.learners)
        self.is_ready = self._heartbeat.is_present
        self._agents: list[str] = []
        self._learner = Learner(config, store, workers, self._erasure_manager, self._heartbeat.report)
        self._screen = LessonScreen(config.privacy, store)
        self._next_maintenance = 0.0
        # So that a fault in one is reported now, and not at the first run.
        for agent in config.agents:
            named_task_sets(config, agent, store.registry.tools(agent))
            practice_copies(config, agent)
        self._has_published_format = publish_format(config.engine, store)

    def run_forever(self) -> None:
        schedule = self._config.learner.schedule
        self._take_on_agents()
        log.info("the learner is ready; schedule: %s", schedule)
        self._heartbeat.set_next_run(due := next_run(schedule, time.time()))
        with self._heartbeat.running():
            while True:
                try:
                    if time.time() >= due:
                        self._request_where_new("schedule")
                        self._heartbeat.set_next_run(due := next_run(schedule, time.time()))
                    if time.time() >= self._next_maintenance:
                        self._maintain()
                    self._work_or_wait()
                except ApiError as error:
                    log.warning("%s", error)
                    time.sleep(_STORE_RETRY_SECONDS)

    def run_once(self) -> list[Run]:
        """Trains on what is new, and returns the runs once they and any that follow have ended, on any learner."""
        self._maintain()
        self._request_where_new("request")
        runs, ended = self._store.runs, []
        wanted = runs.unfinished(self._agents)
        with self._heartbeat.running():
            while wanted:
                while set(wanted) & set(runs.unfinished(self._agents)):
                    self._work_or_wait()
                ended += [run for run in map(runs.get, wanted) if run]
                wanted = self._maintain()
        return ended

    def _maintain(self) -> list[str]:
        """Enforces erasures, and requests the runs that wait for no schedule: retraining, and a backlog."""
        self._next_maintenance = time.time() + _MAINTENANCE_SECONDS
        self._take_on_agents()
        self._erasure_manager.enforce_deadlines()
        self._screen.read_new()
        self._workers.expire_cache(self._store.erasure.latest)
        runs = self._store.runs
        wanting = (each for each in self._agents if self._must_retrain(each) or self._was_left_a_backlog(each))
        return [runs.request(agent, "schedule").id for agent in wanting if not runs.unfinished([agent])]

    def _must_retrain(self, agent: str) -> bool:
        failures = (run.finished or 0 for run in self._store.runs.newest(agent, 1) if run.status == "failed")
        return self._erasure_manager.is_due(agent) and next(failures, 0) < time.time() - _REBUILD_RETRY_SECONDS

    def _was_left_a_backlog(self, agent: str) -> bool:
        # Two runs, since one whose version the engine refuses is marked as failed only afterwards.
        latest = self._store.runs.newest(agent, 2)
        if not latest or latest[0].metrics.get("backlog", 0) <= 0 or any(run.status == "failed" for run in latest):
            return False
        return not self._store.registry.state(agent).paused and self._has_backlog(agent)

    def _has_backlog(self, agent: str, *, at_once: bool = False) -> bool:
        store = self._store
        return bool(store.training_queue.backlog(agent) or store.teacher_replies.new(agent, 1, at_once=at_once))

    def _take_on_agents(self) -> None:
        """Starts on the configured agents, and later on any that a gateway discovers from a model's name."""
        config, store = self._config, self._store
        if config.upstream.students:
            add_discovered_agents(config, store.hosted_agents.all())
        for agent in [each for each in config.agents if each not in self._agents and is_trained(config, each)]:
            with store.transaction():
                if store.registry.adopt_base_model(agent):
                    count = store.training_queue.requeue_all(agent)
                    log.info("%s: engine.model has changed, so %d ratings will be learned again", agent, count)
            self._agents = [*self._agents, agent]
            self._heartbeat.set_agents(self._agents)

    def _request_where_new(self, trigger: Literal["request", "schedule"]) -> None:
        for agent in self._agents:
            if not self._why_idle(agent, trigger):
                self._store.runs.request(agent, trigger)

    def _why_idle(self, agent: str, trigger: str) -> str | None:
        if self._erasure_manager.is_due(agent) or (trigger == "request" and self._erasure_manager.is_waiting(agent)):
            return None
        if (state := self._store.registry.state(agent)).paused:
            return "learning is paused"
        practice, idle = self._config.agents[agent].practice, "there are no new ratings"
        practises = practice and practice.environments
        if practises and trigger == "schedule":
            stopped = EarlyStopping.load(self._config, self._store, state).trend.why_stop
            if stopped:
                practises, idle = None, f"{idle}, and practice has stopped, since {stopped}"
        has_work = practises or self._has_backlog(agent, at_once=trigger == "request")
        has_work = has_work or has_own_work(self._config, self._store, state, trigger)
        has_work = has_work or may_find_signals(self._config, self._store, state)
        has_work = has_work or self._store.training_queue.skipped_under_other_setup(
            agent, circumstances_of(self._config, self._store, state), 1
        )
        return None if has_work or unevaluated_head(self._config, self._store, agent) else idle

    def _work_or_wait(self) -> None:
        # Without an engine, a run would have no rehearsal, and the gate could not test its version.
        seconds, must_wait = self._config.learner.lease_seconds, engines_are_loading(self._store)
        if must_wait or (lease := self._store.runs.take(self._agents, seconds)) is None:
            time.sleep(_POLL_SECONDS)
            return
        try:
            with self._renewing(lease):
                self._run(lease)
            log.info("%s: %s", lease.run.agent, outcome_of(self._store.runs.get(lease.run.id) or lease.run))
        except LeaseLostError as error:
            log.warning("%s: %s", lease.run.agent, error)
        self._workers.release_memory()

    @contextmanager
    def _renewing(self, lease: Lease) -> Iterator[None]:
        self._heartbeat.set_run(lease.run.id)
        try:
            # The transaction that ends the run checks that the lease has held.
            with heartbeat(partial(self._store.runs.renew, lease), lease.seconds / 5):
                yield
        finally:
            self._heartbeat.set_run(None)
            self._store.runs.release(lease)

    def _run(self, lease: Lease) -> None:
        run = lease.run
        prune_adapters(self._config, self._store, run)
        if reason := self._why_idle(run.agent, run.trigger):
            self._store.runs.finish(lease, "skipped", reason=reason)
            return
        self._has_published_format = self._has_published_format or publish_format(self._config.engine, self._store)
        log.info("%s: training; on a CPU this takes minutes, and longer with practice", run.agent)
        try:
            self._learner.run(lease)
        except Exception as error:  # It costs this run, not the daemon. Its ratings stay new.
            if not isinstance(error, PawlError):
                log.exception("run %s failed", run.id)
            self._store.runs.finish(lease, "failed", reason=first_line(error))
