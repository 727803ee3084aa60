"""Whether the gate lets a given adapter go live, in a run that `benchmarks.jobs --gated --folder RUN` has kept.

The adapter is offered against the version that the run left live, and then against the base model. That changes RUN.
"""

import asyncio
import json
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from _pawl_core import BASE, Json
from _pawl_core.config import Config
from _pawl_store import Store
from benchmarks._contestants import AGENT
from benchmarks._jobs import Row, find_job
from benchmarks._journal import Journal
from benchmarks._report import json_option, report
from benchmarks._saboteur import Saboteur
from benchmarks.jobs import RATINGS_PER_RUN, Trial, data_option, job_option, rows_option, running_pawl, split_rows
from pawl_cli._supervision.scratch import run_watched
from pawl_clients._apps import GatewayClient

# If the adapter passes the offline gate, users rate so many further replies, of which its canary gives a share.
_CANARY_RATINGS = 256


async def measure(config: Config, trial: Trial, training: list[Row], testing: list[Row], adapter: Path) -> Json:
    with closing(Store(config)) as store:
        saboteur, figures = Saboteur(config, store, AGENT), {}

        async def offer(against: str) -> Json:
            version = await asyncio.to_thread(saboteur.offer_adapter, adapter, against)
            exam = version.evidence["gate"]
            if exam["verdict"] == "passed":
                for start in range(len(training) - _CANARY_RATINGS, len(training), RATINGS_PER_RUN):
                    await trial.play(training[start : start + RATINGS_PER_RUN], start)
            async with GatewayClient(config.url) as gateway:
                record = await gateway.admin(f"/agents/{AGENT}/versions/{version.name}")
            went_live = any(each["action"] == "promoted" for each in record["decisions"])
            return {"version": version.name, "state": record["state"], "went_live": went_live, "gate": exam["reason"]}

        for against in dict.fromkeys([store.registry.state(AGENT).live, BASE]):
            figures[f"against_{against}"] = offered = await trial.journal.stage(against, partial(offer, against))
    scores = await trial.score(testing, offered["version"])
    went_live = sum(each["went_live"] for each in figures.values())
    return figures | {"went_live": went_live, "accuracy": scores["greedy"]["accuracy"]}


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("adapter", type=click.Path(exists=True, file_okay=False, path_type=Path))
@job_option
@data_option
@rows_option
@json_option
def main(run: Path, adapter: Path, job: str, data: Path, rows: int, as_json: bool) -> None:
    kept = json.loads((run / "journal.json").read_text())["settings"] if (run / "journal.json").exists() else {}
    if not kept.get("gated"):
        raise click.UsageError(f"{run} holds no gated run; make it with benchmarks.jobs --gated --folder.")
    training, testing, scored_on = split_rows(find_job(job, data), kept["ratings"] + _CANARY_RATINGS, rows, False)
    journal = Journal(run / "offer.json", {"adapter": adapter.name})
    with running_pawl(run, kept["set"], gated=True) as (pawl, contestant):
        trial = Trial(contestant, journal, kept["signal"], kept["seed"], kept["temperature"], scored_on)
        figures = run_watched(pawl, measure(pawl.config, trial, training, testing, adapter))
    report("offer", figures, as_json)


if __name__ == "__main__":
    main()
