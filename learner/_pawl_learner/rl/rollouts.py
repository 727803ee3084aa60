"""Chooses tasks, and keeps groups of episodes playing ahead of the trainer."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from threading import Lock
from typing import TypeAlias

from _pawl_core import Version
from _pawl_core.config import PracticeConfig
from _pawl_learner.rl.methods import with_methods
from _pawl_learner.rl.recipes import RECIPES
from _pawl_learner.rl.state import RlState
from _pawl_learner.rl.trajectories import wholly_failed
from pawl_environments._rollouts import Rollout, RolloutRequest, RolloutRunner
from pawl_environments._tasks import FROM_USERS, WRITTEN, TaskSet, is_bare_prompt

# Scores the episodes of a group whose task has no verifier, and leaves any other group as it is.
Ranker: TypeAlias = Callable[[list[Rollout], RolloutRunner], Awaitable[list[Rollout]]]


@dataclass(frozen=True)
class PlayedGroup:
    """A task's episodes: its first round, any more that the recipe asked for, and a last one with a hint."""

    first: list[Rollout]
    more: list[Rollout]
    hinted: list[Rollout]


@dataclass(frozen=True)
class PendingGroup:
    task_set: str
    # The task's id, which begins with its set's name.
    task: str
    version: Version | None
    # How many batches had been trained on when it began.
    batches: int
    played: Future[PlayedGroup]


class RolloutQueue:
    def __init__(
        self,
        settings: PracticeConfig,
        task_sets: Sequence[TaskSet],
        runner: RolloutRunner,
        state: RlState,
        rank: Ranker | None,
    ) -> None:
        self.settings = settings
        self.state = state
        self.recipe = with_methods(RECIPES[settings.recipe], settings.methods, state)
        self._runner = runner
        self._rank = rank
        self._task_sets = {task_set.name: task_set for task_set in task_sets}
        self._given_up: set[tuple[str, bool]] = set()
        self._undrawn = {task_set: self._task_ids(task_set) for task_set in task_sets}
        # The rounds of `group_size` episodes that may yet begin. Groups in play spend them from the runner's thread.
        self._rounds_left, self._lock = settings.episodes // settings.group_size, Lock()
        # How many groups `next_batch` has returned.
        self.taken = 0
        self.pending: deque[PendingGroup] = deque()

    @property
    def total(self) -> int:
        """How many groups the run will have, if no more of them gets a further round."""
        left = self._rounds_left
        if all(task_set.name in FROM_USERS for task_set, tasks in self._undrawn.items() if tasks):
            left = min(left, sum(map(len, self._undrawn.values())))
        return self.taken + len(self.pending) + left

    def fill(self, version: Version | None) -> None:
        """Starts groups on `version`, but none that would be trained on more than `max_staleness` batches later."""
        ahead = (1 + self.settings.max_staleness) * self.settings.groups_per_batch
        while len(self.pending) < min(ahead, self.total - self.taken) and self._spend_round():
            task_set, task = self._draw()
            limit, share = self.recipe.step_limit(task_set.environment.max_steps), self.settings.judges_share
            chosen = task_set.train[task.rpartition("/")[2]]
            seed = f"{self.settings.seed} {self.state.batches} {self.taken + len(self.pending)} {task}"
            request = RolloutRequest(task_set, chosen, version, max_steps=limit, judges_share=share, seed=seed)
            played = self._runner.start(partial(self._play_group, request))
            self.pending.append(PendingGroup(task_set.name, task, version, self.state.batches, played))

    def next_batch(self) -> list[PendingGroup]:
        """Returns the groups that began first. Taking those that ended first would favour quick episodes."""
        batch = [self.pending.popleft() for _ in range(min(self.settings.groups_per_batch, len(self.pending)))]
        self.taken += len(batch)
        return batch

    def give_up(self, lost: Sequence[PendingGroup]) -> None:
        """Draws no more tasks of these groups' kinds."""
        self._given_up |= {self._kind(each.task) for each in lost}
        self._undrawn = {each: list(filter(self._is_wanted, tasks)) for each, tasks in self._undrawn.items()}

    @property
    def has_other_tasks(self) -> bool:
        """Whether any task that is left, or in play, has not been given up."""
        return any(self._undrawn.values()) or any(self._is_wanted(each.task) for each in self.pending)

    def _kind(self, task: str) -> tuple[str, bool]:
        """A file of cases may mix bare prompts, which need a judge, with cases that do not."""
        name, _, own_id = task.rpartition("/")
        return name, is_bare_prompt(self._task_sets[name].train[own_id])

    def _is_wanted(self, task: str) -> bool:
        return self._kind(task) not in self._given_up

    def _task_ids(self, task_set: TaskSet) -> list[str]:
        return list(filter(self._is_wanted, (f"{task_set.name}/{task}" for task in task_set.train)))

    def _draw(self) -> tuple[TaskSet, str]:
        task_set = self.state.rng.choice([task_set for task_set, tasks in self._undrawn.items() if tasks])
        tasks = self._undrawn[task_set]
        tasks.remove(task := self.recipe.choose_task(tasks, self.state.rng))
        if task_set.name not in FROM_USERS and (self.recipe.repeats_tasks or not tasks):
            tasks += [task] if self.recipe.repeats_tasks else self._task_ids(task_set)
        return task_set, task

    def _spend_round(self) -> bool:
        with self._lock:
            has_one = self._rounds_left > 0
            self._rounds_left -= has_one
        return has_one

    async def _play_group(self, request: RolloutRequest) -> PlayedGroup:
        first, recipe = await self._play_round(request, 0), self.recipe
        if any(each.ranked for each in first):  # Ranks cannot be compared across rounds.
            return PlayedGroup(first, [], [])
        more: list[Rollout] = []
        for rounds in count(1):
            scored = [each for each in first + more if not each.missing]
            rewards = [each.reward for each in scored]
            if not (recipe.plays_again(rewards, rounds) and self._spend_round()):
                break
            more += await self._play_round(request, rounds)
        if wholly_failed(rewards) and (hint := self._hint(request, scored)) and self._spend_round():
            return PlayedGroup(first, more, await self._play_round(replace(request, hint=hint), rounds))
        return PlayedGroup(first, more, [])

    def _hint(self, request: RolloutRequest, failures: Sequence[Rollout]) -> str:
        """A written task may have been solved only with its hint, so every recipe uses that."""
        if self.recipe.hint:
            return self.recipe.hint(request.task, failures)
        return request.task.hint if request.task_set.name == WRITTEN else ""

    async def _play_round(self, request: RolloutRequest, number: int) -> list[Rollout]:
        size, fork_point = self.settings.group_size, self.recipe.fork_point

        def episode(place: int) -> RolloutRequest:
            return replace(request, seed=f"{request.seed} {number} {place}")

        async def play_with_fork(room: int) -> list[Rollout]:
            root = await self._runner.play(episode(room))
            if not fork_point or room == 1:
                return [root]
            fork = replace(episode(room - 1), start=root.steps[: fork_point(root.steps)])
            return [root, await self._runner.play(fork)]

        # A task group waits for every episode's clean-up when it is cancelled.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(play_with_fork(room)) for room in range(size, 0, -2 if fork_point else -1)]
        rollouts = [rollout for task in tasks for rollout in task.result()]
        return await self._rank(rollouts, self._runner) if self._rank else rollouts
