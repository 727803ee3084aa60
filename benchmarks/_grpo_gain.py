"""What plain GRPO gains on a job, in Pawl and in TRL, from as many episodes of the same tasks in the same order."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any
from unittest.mock import patch

import click
import tomli_w

from _pawl_core import Json, Version
from _pawl_core.chat import tool_call
from _pawl_core.config import Config, PracticeConfig, load_config
from _pawl_core.models import release_memory
from _pawl_learner import DataParallel
from _pawl_learner.model.policy import Policy
from _pawl_learner.rl.recipes import RECIPES
from _pawl_learner.rl.setup import open_rl_loop
from _pawl_learner.rl.snapshots import Snapshots
from _pawl_learner.training.trainer import Trainer
from _pawl_store import Store
from benchmarks._journal import Journal
from benchmarks._sft import clock
from pawl_cli._supervision.supervisor import ensure_engine
from pawl_environments import Task
from pawl_environments._rollouts import RolloutRequest, attempt_all, open_rollout_runner
from pawl_environments._tasks import TaskSet, load_task_set
from pawl_environments._tasks.job_rows import Row

AGENT, JOB = "trainee", "job"
REPLY_TOKENS = 128
_CONCURRENCY = 32
_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Trial:
    config: Config
    store: Store
    practice: PracticeConfig
    # Its training tasks are just those that a run has episodes for.
    task_set: TaskSet
    scored: list[Task]
    # Other training tasks, on which TRL's rate is chosen.
    spare: list[Task]

    def base(self) -> Json:
        return {"accuracy": self._accuracy(None, self.scored)}

    def pawl(self) -> Json:
        policy, settings = DataParallel(self.config).policy, self.config.learner
        policy.reset()
        started, trainer = clock(), Trainer(policy, max_kl=settings.max_kl, batch_size=settings.batch_size)
        # So short a run gains or loses by the order of its tasks, so Pawl takes them as TRL does.
        in_order = replace(RECIPES["grpo"], choose_task=lambda tasks, _: tasks[0])
        with (
            patch.dict(RECIPES, grpo=in_order),
            open_rl_loop(self.config, self.store, AGENT, [self.task_set], policy, {}, _MAX_TOKENS) as loop,
        ):
            batches = loop.batches()
            if not (first := list(islice(batches, 1))):
                raise click.ClickException(f"no episode could be learned from: {loop.stats.metrics()}")
            update = trainer.train([], loop.monitored, chain(first, batches))
        figures = {"training_seconds": clock() - started, "kl": update.after.kl, "kept": update.kept}
        with self._served(policy) as version:
            return figures | loop.stats.metrics() | {"accuracy": self._accuracy(version, self.scored)}

    def trl(self, rate: float) -> Json:
        # Here, since importing TRL takes seconds.
        from benchmarks._trl_grpo import TrlGrpo

        peer, practice = TrlGrpo(self.config), self.practice
        rows: list[Row] = [task.data for task in self.task_set.train.values()]

        def rewards(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
            return [reward(peer.policy, rows[at], ids) for at, ids in zip(number, completion_ids, strict=True)]

        prompts = [{"prompt": peer.prompt(row.messages, row.tools), "number": at} for at, row in enumerate(rows)]
        settings = {"learning_rate": rate, "max_completion_length": REPLY_TOKENS, "seed": practice.seed}
        started = clock()
        peer.train(prompts, rewards, practice.group_size, practice.groups_per_batch, **settings)
        figures = {"training_seconds": clock() - started}
        with self._served(peer.policy) as version:
            figures["spare_accuracy"] = self._accuracy(version, self.spare)
            return figures | {"accuracy": self._accuracy(version, self.scored)}

    @contextmanager
    def _served(self, policy: Policy) -> Iterator[Version | None]:
        with (
            open_rollout_runner(self.config, self.store, AGENT, 1) as runner,
            closing(Snapshots(self.config, AGENT, runner, policy)) as snapshots,
        ):
            yield snapshots.take()

    def _accuracy(self, version: Version | None, tasks: Sequence[Task]) -> float:
        with open_rollout_runner(self.config, self.store, AGENT, _CONCURRENCY) as runner:
            results = attempt_all(runner, [RolloutRequest(self.task_set, task, version, 0) for task in tasks], 1)
        if results.missing:
            raise click.ClickException(f"some rows could not be scored: {'; '.join(results.missing)}")
        return fmean(results.rates(1).values())


def reward(policy: Policy, row: Row, tokens: list[int]) -> float:
    """Scores one of TRL's completions as practice would. One that was cut off has no stop token, and fails."""
    if tokens[-1] not in policy.vocabulary.stops:
        return 0
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in row.tools}
    reply = policy.vocabulary.format.read(policy.tokenizer.decode(tokens[:-1]), schemas or None)
    calls = [tool_call("", call.name, json.dumps(call.arguments)) for call in reply.calls]
    return float(not row.fault({"content": reply.content, "tool_calls": calls}))


@contextmanager
def open_trial(home: Path, job: Path, overrides: Json, practice: Json, rows: int, validate: bool) -> Iterator[Trial]:
    environment = {"file": str(job), "max_steps": 1, "max_tokens": REPLY_TOKENS}
    agent = {"practice": practice | {"environments": [JOB], "recipe": "grpo"}}
    config_file = home / "pawl.toml"
    config_file.write_text(tomli_w.dumps(overrides | {"environments": {JOB: environment}, "agents": {AGENT: agent}}))
    config = load_config(config_file)
    settings, task_set = config.agents[AGENT].practice, load_task_set(config, JOB, [])
    assert settings
    # The last training rows are kept for tuning.
    pool, spare = list(task_set.train)[:-rows], list(task_set.train.values())[-rows:]
    if (groups := settings.episodes // settings.group_size) > len(pool):
        raise click.UsageError(f"{job} has under {groups + rows} training rows; lower --episodes or --rows.")
    drawn = {name: task_set.train[name] for name in Random(settings.seed).sample(pool, groups)}
    scored = spare if validate else list(task_set.test.values())[:rows]
    with closing(Store(config)) as store, ensure_engine(config, config_file, store):
        yield Trial(config, store, settings, replace(task_set, train=drawn), scored, spare)


def compare_gains(trial: Trial, journal: Journal, trl_rates: Sequence[float]) -> Json:
    """Gains are in points. TRL's is at whichever of its rates did best on the spare rows."""

    def stage(name: str, work: Callable[[], Json]) -> Json:
        figures = asyncio.run(journal.stage(name, partial(asyncio.to_thread, work)))
        release_memory()
        return figures

    base, ours = stage("base", trial.base)["accuracy"], stage("pawl", trial.pawl)
    figures = {"base_accuracy": base, "grpo_gain": 100 * (ours["accuracy"] - base)}
    figures["grpo_seconds"] = ours["training_seconds"]
    if peers := {rate: stage(f"trl at {rate:g}", partial(trial.trl, rate)) for rate in trl_rates}:
        rate, best = max(peers.items(), key=lambda each: each[1]["spare_accuracy"])
        figures |= {"trl_gain": 100 * (best["accuracy"] - base), "trl_seconds": best["training_seconds"]}
        figures["trl_rate"] = rate
    return figures
