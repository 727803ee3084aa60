"""What practice on unrated requests adds to thumbs, under the reward model that is learned from those thumbs.

One agent learns from the thumbs, and answers more requests that nobody rates. Then one copy of it practises those
requests, and another takes as many gradient steps on the thumbs again. Gold answers only make the thumbs and score.
"""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import click

from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_store import Store
from benchmarks._contestants import AGENT, PawlContestant
from benchmarks._jobs import Row, find_job, read_rows
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import json_option, report
from benchmarks.jobs import (
    RATINGS_PER_RUN,
    USERS,
    Trial,
    data_option,
    job_option,
    rows_option,
    set_option,
    validate_option,
)
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient

# The gradient steps of one run on the thumbs, which is about what a run takes by default.
_STEPS_PER_RUN = 16


@dataclass(frozen=True)
class _Arm:
    """One running Pawl. Its stages are kept in a journal of its own."""

    config: Config
    gateway: GatewayClient
    trial: Trial

    async def begin(self, rated: list[Row], unrated: list[Row]) -> Json:
        live = (await self.trial.learn(rated))[-1]
        for start in range(0, len(unrated), RATINGS_PER_RUN):
            some = unrated[start : start + RATINGS_PER_RUN]
            await self.trial.journal.stage(f"unrated to {start + len(some)}", partial(self._ask, some, start))
        return {"live": live}

    async def practise(self, testing: list[Row]) -> Json:
        run = await self.trial.journal.stage("practice", self._train)
        if not (run["steps"] and run["rewards"].get("ranked")):
            raise click.ClickException(f"there was no practice to measure: {run['outcome']}")
        return run | await self._score(testing, run["live"])

    async def repeat_thumbs(self, ratings: int, steps: int, testing: list[Row]) -> Json:
        taken = 0
        while taken < steps:
            # A short run would take several passes, so the last takes all that is left.
            wanted = _STEPS_PER_RUN if steps - taken >= 2 * _STEPS_PER_RUN else steps - taken
            again = partial(self._train_again, ratings, wanted, Random(f"{self.trial.seed} {taken}"))
            run = await self.trial.journal.stage(f"thumbs from step {taken}", again)
            if not run["steps"]:
                raise click.ClickException(f"the thumbs were not trained on again: {run['outcome']}")
            taken += run["steps"]
        return {"steps": taken} | await self._score(testing, run["live"])

    async def _ask(self, rows: list[Row], start: int) -> Json:
        rng, answer = Random(f"unrated {self.trial.seed} {start}"), self.trial.contestant.answer
        await asyncio.gather(*(answer(row, None, seed=rng.getrandbits(31), user=rng.choice(USERS)) for row in rows))
        return {}

    async def _train_again(self, ratings: int, steps: int, rng: Random) -> Json:
        with closing(Store(self.config)) as store:
            queue = store.training_queue
            if not queue.backlog(AGENT):  # An interrupted run has left its own.
                thumbs = [each.interaction for each in queue.replayable(AGENT, ratings)]
                queue.requeue(rng.sample(thumbs, min(steps * self.config.learner.batch_size, len(thumbs))))
        return await self._train()

    async def _train(self) -> Json:
        run = await self.gateway.train(AGENT)
        if run["status"] == "failed":  # It is not put in the journal, so that it is tried again.
            raise click.ClickException(f"a run failed: {run['reason']}")
        metrics, live = run["metrics"], (await self.gateway.admin(f"/agents/{AGENT}"))["live"]
        figures = {"steps": metrics.get("steps", 0) if run["version"] else 0, "rewards": metrics.get("rewards", {})}
        return {"outcome": run["version"] or run["reason"], "live": live, **figures}

    async def _score(self, rows: list[Row], version: str) -> Json:
        scores = await self.trial.score(rows, version)
        return {"accuracy": scores["greedy"]["accuracy"], "sampled": scores["sampled"]["accuracy"]}


def _in_pawl(
    journal: Journal, seed: int, scored_on: str, home: Path, settings: Json, work: Callable[[_Arm], Awaitable[Json]]
) -> Json:
    """Does one stage of the journal, with a Pawl in that folder."""
    if home.name in journal.stages:
        return journal.stages[home.name]
    home.mkdir(exist_ok=True)

    async def in_arm(config: Config) -> Json:
        async with GatewayClient(config.url) as gateway:
            trial = Trial(PawlContestant(gateway), Journal(home / "journal.json", {}), "thumbs", seed, 1.0, scored_on)
            return await work(_Arm(config, gateway, trial))

    with scratch_pawl(home, settings) as pawl:
        return run_watched(pawl, journal.stage(home.name, partial(in_arm, pawl.config)))


def _copy_of(start: Path, name: str) -> Path:
    """A folder with a copy of the agent's data. A copy that was interrupted is made again."""
    if not (home := start.with_name(name)).exists():
        shutil.rmtree(partly := start.with_name("copying"), ignore_errors=True)
        shutil.copytree(start / "data", partly / "data")
        partly.rename(home)
    return home


@click.command(help=__doc__)
@job_option
@data_option
@click.option("--ratings", type=click.IntRange(1), default=256, show_default=True, help="The first training rows.")
@click.option("--unrated", type=click.IntRange(1), default=192, show_default=True, help="The rows after those.")
@click.option("--group-size", type=click.IntRange(2), default=4, show_default=True, help="Attempts at each of them.")
@rows_option
@validate_option
@click.option("--seed", default=0, show_default=True, help="Picks the users, the flips and the tasks.")
@set_option
@folder_option
@json_option
def main(
    job: str,
    data: Path,
    ratings: int,
    unrated: int,
    group_size: int,
    rows: int,
    validate: bool,
    seed: int,
    overrides: Json,
    folder: Path | None,
    as_json: bool,
) -> None:
    source = find_job(job, data)
    everything, used = read_rows(source, "train"), ratings + unrated
    testing = everything[used:][-rows:] if validate else read_rows(source, "test")[:rows]
    if len(everything) < used or not testing:
        raise click.UsageError(f"{source} has too few rows for {ratings} ratings, {unrated} more and some to score.")
    settings = {"job": source.name, "ratings": ratings, "unrated": unrated, "group_size": group_size, "seed": seed}
    settings |= {"scored_on": f"{len(testing)} {'training' if validate else 'test'} rows", "set": overrides}

    agent = dict(overrides.get("agents", {}).get(AGENT, {}))
    practice = {"own_work": True, "new_tasks": 0, "rewards": ["ratings"], "seed": seed}
    practice |= {"episodes": unrated * group_size, "group_size": group_size, **agent.pop("practice", {})}
    plain = overrides | {"agents": {AGENT: agent}}
    practising = overrides | {"agents": {AGENT: agent | {"practice": practice}}}
    # With no replay, a run's steps follow from the number of thumbs that it is given.
    repeating = plain | {"learner": overrides.get("learner", {}) | {"replay": 0}}

    with workplace(folder, settings) as (home, journal):
        stage, start = partial(_in_pawl, journal, seed, str(settings["scored_on"])), home / "start"
        stage(start, plain, lambda arm: arm.begin(everything[:ratings], everything[ratings:used]))
        ours = stage(_copy_of(start, "practice"), practising, lambda arm: arm.practise(testing))
        other = stage(
            _copy_of(start, "thumbs"), repeating, lambda arm: arm.repeat_thumbs(ratings, ours["steps"], testing)
        )
    figures = {
        "practice_gain": 100 * (ours["accuracy"] - other["accuracy"]),
        "sampled_gain": 100 * (ours["sampled"] - other["sampled"]),
    }
    for name, arm in {"practice": ours, "thumbs": other}.items():
        figures |= {f"{name}_{figure}": arm[figure] for figure in ("accuracy", "sampled", "steps")}
    figures |= {"reward_auc": ours["rewards"]["reward_model"]["auc"], "groups_ranked": ours["rewards"]["ranked"]}
    report("selfplay", settings | figures | {"seconds": round(journal.total("seconds"))}, as_json)


if __name__ == "__main__":
    main()
