"""Writes tasks from seeds, and keeps those that can be checked and that some attempt solves."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from random import Random

from _pawl_core import Json, Step, Version
from _pawl_core.config import Config
from _pawl_core.privacy import PrivacyFilter
from _pawl_learner.own_work import drafts
from _pawl_learner.own_work.drafts import Seed
from _pawl_learner.own_work.writer import Writer
from _pawl_store import WrittenTask
from pawl_environments._rollouts import RolloutRequest, RolloutRunner, calls_of
from pawl_environments._tasks import (
    WRITTEN,
    PersonalDetails,
    Recordings,
    Setting,
    TaskSet,
    WrittenTasks,
    may_call_freely,
    solves,
)

# Whether each attempt at an incomplete draft is shown its hint. Any other's hint would give its label away.
_ATTEMPTS_HINTED = (False, False, True, True)
# How often the writer may try to put a call's values into a request.
_WORDINGS = 3

Draft = tuple[WrittenTask, Setting]


def task_id(agent: str, request: str) -> str:
    return f"task_{blake2b(f'{agent} {request.casefold()}'.encode(), digest_size=6).hexdigest()}"


@dataclass
class SelfPlay:
    config: Config
    agent: str
    # The version that attempts the tasks.
    solver: Version | None
    runner: RolloutRunner
    writer: Writer
    details: PersonalDetails
    rng: Random
    # The drafts that were not kept, by reason.
    left_out: Counter[str] = field(default_factory=Counter)

    def write(self, seeds: Sequence[Seed], known: set[str]) -> list[WrittenTask]:
        """`known` has the ids of the tasks that there are already."""
        new: dict[str, Draft] = {}
        for task, setting in self._with_requests(self._with_calls(seeds)):
            if task.id in known or task.id in new:
                self.left_out["its request was written before"] += 1
            else:
                new[task.id] = task, setting
        with self.runner.guest_pool.holding(self.solver):
            attempts = {name: self.runner.start(partial(self._why_unsolved, each)) for name, each in new.items()}
            unsolved = {name: reason for name, attempt in attempts.items() if (reason := attempt.result())}
        for name in self._solved_by_writer([new[name] for name in unsolved]):
            del unsolved[name]
        self.left_out.update(unsolved.values())
        return [task for task, _ in new.values() if task.id not in unsolved]

    def _with_calls(self, seeds: Sequence[Seed]) -> list[tuple[Seed, Json]]:
        prompts = [drafts.call_prompt(seed, self.rng) for seed in seeds]
        answers, calls = iter(self.writer.answer(list(filter(None, prompts)))), []
        for seed, prompt in zip(seeds, prompts, strict=True):
            invented = next(answers)[0] if prompt else {}
            if invented is None or (arguments := drafts.varied_call(seed, invented, self.rng)) is None:
                self.left_out["its call does not fit the tool's schema"] += 1
            else:
                calls.append((seed, drafts.with_a_gap(seed, arguments, self.rng) if seed.incomplete else arguments))
        return calls

    def _with_requests(self, calls: Sequence[tuple[Seed, Json]], tries: int = _WORDINGS) -> list[Draft]:
        answers = self.writer.answer([drafts.request_prompt(*each, self.rng) for each in calls])
        written, again = [], []
        for (seed, arguments), (answer, model) in zip(calls, answers, strict=True):
            request = " ".join(message.split()) if isinstance(message := (answer or {}).get("message"), str) else ""
            if reason := drafts.why_unfit(seed, arguments, request):
                if tries > 1:
                    again.append((seed, arguments))
                else:
                    self.left_out[reason] += 1
                continue
            task = WrittenTask(
                *(task_id(self.agent, request), self.agent, time.time(), model, "train", request),
                tool=seed.function["name"],
                arguments=arguments,
                free_tools=seed.free_tools,
                interaction=seed.setting.turn.id if seed.setting.turn else None,
                implied=[name for name in seed.implied if name in arguments],
                incomplete=drafts.has_a_gap(seed, arguments),
            )
            written.append((task, seed.setting))
        return written + self._with_requests(again, tries - 1) if again else written

    async def _why_unsolved(self, draft: Draft) -> str | None:
        """An attempt stops after one step, which is mostly enough to tell, unless that only looked something up."""
        for is_hinted in _ATTEMPTS_HINTED:
            rollout = await self.runner.play(replace(self._request(draft, None, is_hinted), max_steps=1))
            if (calls := calls_of(rollout.steps)) and all(may_call_freely(draft[0], call.name) for call in calls):
                request = self._request(draft, Recordings([], self.details), is_hinted)
                rollout = await self.runner.play(replace(request, start=rollout.steps))
            if _solves(draft, rollout.steps):
                return None
        return rollout.missing or "no attempt solved it"

    def _request(self, draft: Draft, recordings: Recordings | None, is_hinted: bool) -> RolloutRequest:
        environment = WrittenTasks([draft], self.details, recordings)
        (task,) = environment.tasks()
        hint = task.hint if is_hinted and draft[0].incomplete else ""
        return RolloutRequest(TaskSet(WRITTEN, environment, {}, {}), task, self.solver, hint=hint)

    def _solved_by_writer(self, unsolved: Sequence[Draft]) -> set[str]:
        """What only a hosted writer can solve is what the agent has most to learn from."""
        privacy = PrivacyFilter.of(self.config.privacy)
        prompts = [
            ([*privacy.redacted_within(setting.system), {"role": "user", "content": task.request}], setting.tools)
            for task, setting in unsolved
        ]
        attempts = zip(unsolved, self.writer.ask_hosted(prompts), strict=True)
        return {draft[0].id for draft, step in attempts if step and _solves(draft, [step])}


def _solves(draft: Draft, steps: Sequence[Step]) -> bool:
    return bool(steps) and solves(*draft, calls_of(steps), steps[-1].content)
