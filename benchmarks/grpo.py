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
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import PeakMemory, json_option, report
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient

AGENT = "trainee"
DEFAULTS = PracticeConfig(environments=["helpdesk"])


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
            stage = f"{version} on {self.tasks} {self.split} tasks"
            figures[key] = (await self.journal.stage(stage, partial(self._score, version)))["success"]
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
            **{name: practice[name] for name in ("episodes", "passed", "replayed", "left_out")},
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
@click.option("--environment", type=click.Choice(BUNDLED_ENVIRONMENTS), default="helpdesk", show_default=True)
@click.option("--recipe", type=click.Choice(get_args(RecipeName)), default=DEFAULTS.recipe, show_default=True)
@click.option("--method", "methods", type=click.Choice(get_args(MethodName)), multiple=True, help="May be repeated.")
@click.option("--runs", type=click.IntRange(1), default=1, show_default=True)
@click.option("--episodes", type=click.IntRange(1), default=DEFAULTS.episodes, show_default=True, help="In each run.")
@click.option("--group-size", type=click.IntRange(1), default=DEFAULTS.group_size, show_default=True)
@click.option("--groups-per-batch", type=click.IntRange(1), default=DEFAULTS.groups_per_batch, show_default=True)
@click.option("--seed", default=0, show_default=True, help="Picks the training tasks.")
@click.option("--tasks", type=click.IntRange(1), default=200, show_default=True, help="To score on.")
@click.option("--validate", is_flag=True, help="For tuning: score on training tasks, not the test.")
@click.option("--base/--no-base", "with_base", default=True, help="Score the base model too. [default: yes]")
@folder_option
@json_option
def main(
    environment: str,
    recipe: str,
    methods: tuple[str, ...],
    runs: int,
    episodes: int,
    group_size: int,
    groups_per_batch: int,
    seed: int,
    tasks: int,
    validate: bool,
    with_base: bool,
    folder: Path | None,
    as_json: bool,
) -> None:
    settings = {"recipe": recipe, "methods": list(methods or DEFAULTS.methods), "episodes": episodes, "seed": seed}
    settings |= {"group_size": group_size, "groups_per_batch": groups_per_batch}
    agents = {AGENT: {"practice": settings | {"environments": [environment]}}}
    settings, split = {"environment": environment, **settings}, "train" if validate else "test"
    with (
        workplace(folder, settings) as (home, journal),
        scratch_pawl(home, {"agents": agents}) as pawl,
        PeakMemory(child.pid for child in pawl.children.values()) as memory,
    ):
        trial = Trial(pawl.config.url, home / "pawl.toml", journal, environment, split, tasks)
        figures = run_watched(pawl, trial.run(runs, with_base))
    report("grpo", settings | {"scored_on": f"{tasks} {split} tasks", **figures, "peak_gib": memory.gib}, as_json)


if __name__ == "__main__":
    main()
