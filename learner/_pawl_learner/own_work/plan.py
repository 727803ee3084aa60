"""Decides what of its own work an agent practises in one run, and has new tasks written for it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from random import Random

import orjson

from _pawl_control.release import run_weights
from _pawl_core import ApiError, Json, Run
from _pawl_core.config import Config, PracticeConfig, interval_seconds
from _pawl_core.formats import ModelFormat
from _pawl_learner.model.names import NameFinder
from _pawl_learner.own_work.resting import has_own_work
from _pawl_learner.own_work.seeds import draw_seeds
from _pawl_learner.own_work.self_play import Draft, SelfPlay
from _pawl_learner.own_work.writer import Writer
from _pawl_learner.samples.select import Selection
from _pawl_store import HELD_OUT, AgentState, Store, WrittenTask
from pawl_environments import Environment
from pawl_environments._rollouts import open_rollout_runner
from pawl_environments._tasks import (
    LOGGED,
    MARKED,
    WRITTEN,
    LoggedRequests,
    LoggedTurn,
    PersonalDetails,
    Recordings,
    Setting,
    TaskSet,
    TurnLog,
    WrittenTasks,
    make_task_set,
    practice_copies,
)

# A run takes marked requests for a quarter of its groups, or this many if that is more.
_MIN_MARKS = 8
# Seeds and recordings come from this many of the latest requests.
_TRAFFIC = 256
# Up to this many requests are read for each one that is practised, since some cannot be.
_READS_PER_REQUEST = 4
# Until the gate has enough test tasks, it gets one new task in this many.
_ONE_TEST_TASK_IN = 3
# A task that every attempt passed is this many times less likely to be practised again.
_MASTERED_WAIT = 4


class OwnWork:
    """One run's own work. It has no task sets until `prepare` has been called."""

    def __init__(self, config: Config, store: Store, state: AgentState) -> None:
        self._config, self._store, self._state = config, store, state
        self._settings = config.agents[state.name].practice or PracticeConfig(requests=True)
        self._groups = self._settings.episodes // self._settings.group_size
        self._details = PersonalDetails(config.privacy, NameFinder(config.privacy.name_model).names_in)
        self._rng = Random(f"own work {self._settings.seed} {state.name} {store.runs.count(state.name)}")
        self._marks: list[str] = []
        self.task_sets: list[TaskSet] = []
        # The interactions that an episode has seen something of. It grows as they are played.
        self.used: set[str] = set()
        self.metrics: Json = {}

    def prepare(
        self,
        run: Run,
        selection: Selection,
        model_format: ModelFormat,
        why_unranked: Callable[[], str | None],
        report: Callable[[str], None],
    ) -> None:
        if not has_own_work(self._config, self._store, self._state, run.trigger):
            return
        store, agent, started = self._store, self._state.name, self._store.now()
        log = TurnLog(store, agent, self._wanted_by_the_gate(selection))
        self._marks = store.own_work.marked(agent)[: max(self._groups // 4, _MIN_MARKS)]
        marked = list(log.read(self._marks))
        traffic = self._within_caps(log, log.read(store.own_work.latest(agent, _TRAFFIC)))
        own = Setting.of_agent(self._config, store, agent)
        figures: Json = {"problems": [], "revision": self._state.revision}
        if self._settings.new_tasks:
            report("writing tasks")
            figures |= self._write(own, marked, traffic, self._usable(own, log), model_format, started)

        recordings = Recordings(traffic, self._details)
        is_rewarded = bool(store.own_work.latest(agent, 1)) and not why_unranked()
        training = [each for each in self._usable(own, log) if each[0].split == "train"]
        training.sort(key=lambda each: self._rng.expovariate(1) * (_MASTERED_WAIT if _is_mastered(each[0]) else 1))
        self._add(WRITTEN, WrittenTasks(training[: self._groups], self._details, recordings, self.used))
        turns = {
            MARKED: [turn for turn in marked if is_rewarded or turn.approved],
            LOGGED: self._unlearned(log, run) if is_rewarded else [],
        }
        for name, own_turns in turns.items():
            self._add(name, LoggedRequests(own_turns, recordings, self._details, self.used))
        sizes = {task_set.name: len(task_set.train) for task_set in self.task_sets}
        self.metrics = {"own_work": figures | {"tasks": sizes, "requests_left_out": dict(log.left_out)}}

    def note_results(self, task_passes: Mapping[str, Sequence[bool]]) -> None:
        """Notes which written tasks failed, for the next run to write more of."""
        written = (task for each in self.task_sets if each.name == WRITTEN for task in each.train.items())
        passes = {task.data[0].id: task_passes.get(f"{WRITTEN}/{name}", ()) for name, task in written}
        self._store.own_work.note_results({name: each for name, each in passes.items() if each})

    def finish(self) -> None:
        if self._marks:
            self._store.own_work.unmark(self._marks)

    def _wanted_by_the_gate(self, selection: Selection) -> set[str]:
        """The conversations that this run holds out, which the store does not know yet, or that a later one may."""
        held_out = (each for each, why in selection.unrated.items() if why == HELD_OUT)
        unrated = (self._store.interactions.get(each, images=False) for each in held_out)
        decided = selection.seen.keys() - selection.held_out
        rated = self._store.own_work.undecided_conversations(self._state.name, decided)
        return rated | {each.conversation for each in unrated if each}

    def _add(self, name: str, environment: Environment) -> None:
        environment.max_steps = self._config.agents[self._state.name].max_steps
        task_set = make_task_set(name, environment, practice_copies(self._config, self._state.name))
        self.task_sets += [task_set] if task_set.train else []

    def _unlearned(self, log: TurnLog, run: Run) -> list[LoggedTurn]:
        """A request first waits for a rating, which teaches more, and which the gate may want to hold out."""
        wait = 0 if run.trigger == "request" else interval_seconds(self._config.learner.rating_wait)
        before, limit = self._store.now() - wait, _READS_PER_REQUEST * self._groups
        ids = self._store.own_work.unlearned(self._state.name, self._state.head, before, limit)
        # Where the client runs the tools, a turn spans several interactions, and the latest has the most results.
        turns: dict[bytes, LoggedTurn] = {}
        for turn in log.read(each for each in ids if each not in self._marks):
            if not turn.approved:
                turns.setdefault(orjson.dumps([turn.history, turn.prompt]), turn)
            if len(turns) == self._groups:
                break
        return self._within_caps(log, turns.values())

    def _within_caps(self, log: TurnLog, turns: Iterable[LoggedTurn]) -> list[LoggedTurn]:
        listed = list(turns)
        weights = run_weights([turn.asker for turn in listed], log.trust, self._config.raters)
        return [turn for turn in listed if self._rng.random() < weights[turn.id]]

    def _usable(self, own: Setting, log: TurnLog) -> list[Draft]:
        """A task waits while the request that it was modelled on may not be practised, or its tool has changed."""
        usable = []
        for task in self._store.own_work.tasks(self._state.name):
            settings = map(Setting.of_turn, log.read([task.interaction])) if task.interaction else [own]
            usable += [(task, setting) for setting in settings if setting.fits(task)]
        return usable

    def _write(
        self,
        own: Setting,
        marked: Sequence[LoggedTurn],
        traffic: Sequence[LoggedTurn],
        usable: Sequence[Draft],
        model_format: ModelFormat,
        started: float,
    ) -> Json:
        config, store, agent, settings = self._config, self._store, self._state.name, self._settings
        if not (seeds := draw_seeds(own, marked, traffic, usable, self._details, settings.new_tasks, self._rng)):
            return {"problems": ["no task can be written, since no tool of the agent is known"]}
        with open_rollout_runner(config, store, agent, settings.concurrency, model_format) as runner:
            writer = Writer(config, store, agent, settings, runner)
            head = store.registry.version(agent, self._state.head)
            play = SelfPlay(config, agent, head, runner, writer, self._details, self._rng)
            try:
                tasks = play.write(seeds, {task.id for task in store.own_work.tasks(agent)})
            except ApiError as error:  # The run's ratings are learned all the same.
                problem = f"no task could be written, since the engine failed with status {error.status}"
                return {"problems": [problem], "revision": ""}  # So that the next run tries again.
        store.own_work.add(self._split(tasks, usable, len(own.tools)), started)
        writers = Counter(task.writer for task in tasks)
        covered = {task.tool for task in (*tasks, *(task for task, _ in usable))}
        missed = sorted({seed.function["name"] for seed in seeds} - covered)
        problems = writer.problems + [f"no task could be kept for {', '.join(missed)}"] * bool(tasks and missed)
        return {"written": dict(writers), "left_out": dict(play.left_out), "problems": problems}

    def _split(self, tasks: Sequence[WrittenTask], usable: Sequence[Draft], tools: int) -> list[WrittenTask]:
        """Test tasks cover the tools evenly. None is modelled on a request, so no user has a say in the gate."""
        counts, split = Counter(task.tool for task, _ in usable if task.split == "test"), list(tasks)
        plain = [at for at, task in enumerate(tasks) if not task.interaction]
        plain.sort(key=lambda at: (tasks[at].tool, tasks[at].incomplete))
        for at in islice(plain, 1, None, _ONE_TEST_TASK_IN):
            if counts[tasks[at].tool] < math.ceil(self._config.gate.tasks / max(tools, 1)):
                counts[tasks[at].tool] += 1
                split[at] = replace(tasks[at], split="test")
        return split


def _is_mastered(task: WrittenTask) -> bool:
    return 0 < task.attempts == task.passes
