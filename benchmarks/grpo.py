"""How much an agent gains by practising in an environment, through the running processes and `pawl eval`."""

import asyncio
import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import click

from _pawl_core import BASE, Json
from _pawl_core.config import BUNDLED_ENVIRONMENTS, MethodName, PracticeConfig, RecipeName
from benchmarks._jobs import find_job, for_tuning
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import PeakMemory, json_option, report
from benchmarks.jobs import data_option, set_option
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient

AGENT = "trainee"
DEFAULTS = PracticeConfig(environments=["helpdesk"])
# A job gets its episodes in several runs, since a benchmark resumes from the last one that finished.
JOB_RUNS, JOB_EPISODES = 2, 256


@dataclass(frozen=True)
class Trial:
    url: str
    config_file: Path
    journal: Journal
    environment: str
    split: str
    tasks: int

    async def run(self, runs: int, with_base: bool) -> Json:
        played = [await self.journal.stage(f"run {number + 1}", self._train) for number in range(runs)]
        figures = {"episodes": sum(run["episodes"] for run in played)}
        for key, version in {"success": "live", **({"base_success": BASE} if with_base else {})}.items():
            stage = f"{version}{f' after run {runs}' * (version != BASE)} on {self.tasks} {self.split} tasks"
            figures[key] = (await self.journal.stage(stage, partial(self._score, version)))["success"]
        if with_base:
            figures["gain"] = 100 * (figures["success"] - figures["base_success"])
        figures["training_seconds"] = round(sum(run["seconds"] for run in played))
        return figures | {name: round(self.journal.total(name)) for name in ("missing", "seconds")}

    async def _train(self) -> Json:
        async with GatewayClient(self.url) as gateway:
            run = await gateway.train(AGENT)
        if run["status"] == "failed":
            raise click.ClickException(f"the run failed: {run['reason']}")
        metrics, practice = run["metrics"], run["metrics"]["practice"]
        return {
            "outcome": run["version"] or run["reason"],
            **{
                name: practice[name]
                for name in ("episodes", "passed", "replayed", "retried", "hinted_passes", "left_out")
            },
            **{name: metrics.get(name) for name in ("learning_rate", "kept", "after")},
            "missing": sum(practice["missing"].values()),
        }

    async def _score(self, version: str) -> Json:
        options = ["--config", str(self.config_file), "--split", self.split, "--tasks", str(self.tasks), "--json"]
        command = [sys.executable, "-m", "pawl_cli", "eval", self.environment, version, *options]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        if process.returncode:
            raise click.ClickException("pawl eval failed")
        (scores,) = json.loads(output)["versions"].values()
        return {"success": scores["pass_at_1"]["value"], "missing": sum(scores["missing"].values())}


@click.command(help=__doc__)
@click.option(
    "--environment",
    default="helpdesk",
    show_default=True,
    help=f"One of {', '.join(BUNDLED_ENVIRONMENTS)}; or a job, such as spider, by its folder or its name in --data.",
)
@data_option
@click.option("--recipe", type=click.Choice(get_args(RecipeName)), default=DEFAULTS.recipe, show_default=True)
@click.option("--method", "methods", type=click.Choice(get_args(MethodName)), multiple=True, help="May be repeated.")
@click.option("--runs", type=click.IntRange(1), help=f"[default: 1, or {JOB_RUNS} for a job]")
@click.option(
    "--episodes",
    type=click.IntRange(1),
    help=f"In each run. [default: {DEFAULTS.episodes}, or {JOB_EPISODES} for a job]",
)
@click.option("--group-size", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--groups-per-batch", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--seed", default=0, show_default=True, help="Picks the training tasks.")
@click.option("--tasks", type=click.IntRange(1), default=256, show_default=True, help="To score on.")
@click.option("--validate", is_flag=True, help="For tuning: score on training tasks. A job's are then not practised.")
@click.option("--base/--no-base", "with_base", default=True, help="Score the base model too. [default: yes]")
@set_option
@folder_option
@json_option
def main(
    environment: str,
    data: Path,
    recipe: str,
    methods: tuple[str, ...],
    runs: int | None,
    episodes: int | None,
    group_size: int | None,
    groups_per_batch: int | None,
    seed: int,
    tasks: int,
    validate: bool,
    with_base: bool,
    overrides: Json,
    folder: Path | None,
    as_json: bool,
) -> None:
    environments, job = overrides.get("environments", {}), None
    if environment not in BUNDLED_ENVIRONMENTS and "file" not in environments.get(environment, {}):
        job = find_job(environment, data, "--environment")
        environment, runs, episodes = job.name, runs or JOB_RUNS, episodes or JOB_EPISODES
    practice = {"recipe": recipe, "methods": list(methods or DEFAULTS.methods), "seed": seed}
    sizes = {"episodes": episodes, "group_size": group_size, "groups_per_batch": groups_per_batch}
    practice |= {name: size for name, size in sizes.items() if size}
    agent = overrides.get("agents", {}).get(AGENT, {})
    agent = agent | {"practice": agent.get("practice", {}) | practice | {"environments": [environment]}}
    settings, split = {"environment": environment, **practice, "set": overrides}, "train" if validate else "test"
    scored_on = f"{tasks} {split} tasks"
    with workplace(folder, settings | ({"scored_on": scored_on} if job and validate else {})) as (home, journal):
        if job and validate:
            job, split = for_tuning(job, tasks, home / "job"), "test"
        if job:
            environments = environments | {environment: environments.get(environment, {}) | {"file": str(job)}}
        with (
            scratch_pawl(home, overrides | {"environments": environments, "agents": {AGENT: agent}}) as pawl,
            PeakMemory(child.pid for child in pawl.children.values()) as memory,
        ):
            trial = Trial(pawl.config.url, home / "pawl.toml", journal, environment, split, tasks)
            figures = run_watched(pawl, trial.run(runs or 1, with_base))
    report("grpo", settings | {"scored_on": scored_on, **figures, "peak_gib": memory.gib}, as_json)


if __name__ == "__main__":
    main()
