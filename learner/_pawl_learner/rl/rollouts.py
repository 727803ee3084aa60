"""Chooses tasks, and keeps groups of episodes under way ahead of the trainer."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from _pawl_core import Version
from _pawl_core.config import PracticeConfig
from _pawl_learner.rl.curriculum import fork_point, growing_cap
from _pawl_learner.rl.state import RlState
from pawl_environments._rollouts import Rollout, RolloutRequest, RolloutRunner
from pawl_environments._tasks import TaskSet

# The course made of rated requests. It holds users' words, so nothing of it is remembered, and each is tried once.
REQUESTS = "(requests)"


@dataclass(frozen=True)
class Underway:
    task_set: TaskSet
    # Unique among all courses.
    task: str
    version: Version | None
    # How many batches had been trained on when it began.
    batches: int
    rollouts: Future[list[Rollout]]


class Rollouts:
    def __init__(
        self,
        settings: PracticeConfig,
        task_sets: Sequence[TaskSet],
        runner: RolloutRunner,
        memory: RlState,
        rng: Random,
    ) -> None:
        self._settings = settings
        self._runner = runner
        self._memory = memory
        self._rng = rng
        self._undrawn: dict[TaskSet, list[str]] = {task_set: _tasks(task_set) for task_set in task_sets}
        self.total = settings.episodes // settings.group_size
        if all(task_set.name == REQUESTS for task_set in task_sets):
            self.total = min(self.total, sum(map(len, self._undrawn.values())))
        self.taken = 0
        self.underway: deque[Underway] = deque()

    def start_more(self, version: Version | None) -> None:
        """So few run ahead that none is trained on more than `max_staleness` batches after its weights were taken."""
        ahead = (1 + self._settings.max_staleness) * self._settings.groups_per_batch
        while len(self.underway) < min(ahead, self.total - self.taken):
            task_set, task = self._draw()
            grows = "growing-turn-cap" in self._settings.methods
            cap = growing_cap(task_set.environment.max_steps, self._memory.batches) if grows else None
            assignment = RolloutRequest(task_set, task_set.train[task.rpartition("/")[2]], version, max_steps=cap)
            assignment = replace(assignment, judges_share=self._settings.judges_share)
            rollouts = self._runner.start(partial(self._play_group, assignment))
            self.underway.append(Underway(task_set, task, version, self._memory.batches, rollouts))

    def next_batch(self) -> list[Underway]:
        """In the order begun. In the order finished, quick episodes would be trained on fresher than slow ones."""
        batch = [self.underway.popleft() for _ in range(min(self._settings.groups_per_batch, len(self.underway)))]
        self.taken += len(batch)
        return batch

    def _draw(self) -> tuple[TaskSet, str]:
        task_set = self._rng.choice([task_set for task_set, tasks in self._undrawn.items() if tasks])
        tasks = self._undrawn[task_set]
        chooses = "task-choice" in self._settings.methods
        tasks.remove(task := self._memory.difficulty.choose(tasks, self._rng) if chooses else self._rng.choice(tasks))
        if task_set.name != REQUESTS and (chooses or not tasks):
            # Choosing by difficulty means going back to a task that is worth it.
            tasks += [task] if chooses else _tasks(task_set)
        return task_set, task

    async def _play_group(self, assignment: RolloutRequest) -> list[Rollout]:
        async def family(size: int) -> list[Rollout]:
            root = await self._runner.play(assignment)
            fork = replace(assignment, start=root.steps[: fork_point(root.steps)])
            return [root, await self._runner.play(fork)] if size == 2 else [root]

        size, each = self._settings.group_size, 2 if "branching" in self._settings.methods else 1
        # A task group waits for every episode's clean-up when it is cancelled.
        async with asyncio.TaskGroup() as tasks:
            families = [tasks.create_task(family(min(each, size - begun))) for begun in range(0, size, each)]
        return [rollout for task in families for rollout in task.result()]


def _tasks(task_set: TaskSet) -> list[str]:
    return [f"{task_set.name}/{task}" for task in task_set.train]
