"""How well an agent learns a job with free-form replies from noisy feedback, through the running processes."""

import asyncio
import tomllib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import click

from _pawl_core import BASE, Json, restart_with_tuned_malloc
from benchmarks._contestants import AGENT, Contestant, PawlContestant, message_of
from benchmarks._jobs import DATA, Row, find_job, read_rows
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import json_option, report
from pawl_cli._supervision.children import ChildGroup
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_cli._supervision.supervisor import Supervisor
from pawl_clients._apps import GatewayClient

RATINGS_PER_RUN = 32
FLIPPED = 0.1
USERS = [f"user-{number}" for number in range(20)]
_CONCURRENCY = 64
_TEMPERATURES = {"greedy": 0, "sampled": 1}


@dataclass(frozen=True)
class Trial:
    contestant: Contestant
    journal: Journal
    signal: str
    seed: int
    temperature: float
    # Names the rows that versions are scored on.
    scored_on: str
    flipped: float = FLIPPED

    async def learn(self, rows: list[Row]) -> list[str]:
        """Returns the version that was live after each run."""
        live = []
        for start in range(0, len(rows), RATINGS_PER_RUN):
            some = rows[start : start + RATINGS_PER_RUN]
            await self.journal.stage(f"to {start + len(some)}", partial(self.play, some, start))
            live.append((await self.journal.stage(f"run at {start + len(some)}", self.contestant.train))["live"])
        return live

    async def score(self, rows: list[Row], version: str) -> Json:
        return await self.journal.stage(f"{version} on {self.scored_on}", partial(self._score, rows, version))

    async def play(self, rows: list[Row], start: int) -> Json:
        rng = Random(f"{self.seed} {start}")
        draws = [(rng.choice(USERS), rng.getrandbits(31), rng.random() < self.flipped) for _ in rows]
        replies = await asyncio.gather(
            *(
                self.contestant.answer(row, None, temperature=self.temperature, seed=seed, user=user)
                for row, (user, seed, _) in zip(rows, draws, strict=True)
            )
        )
        # One at a time, so that a seed gives the same order of ratings in every run.
        for row, reply, (user, _, flipped) in zip(rows, replies, draws, strict=True):
            await self.contestant.hear(row, reply, row.feedback(message_of(reply), self.signal, flipped=flipped), user)
        return _figures(rows, list(map(message_of, replies)))

    async def _score(self, rows: list[Row], version: str) -> Json:
        room = asyncio.Semaphore(_CONCURRENCY // len(_TEMPERATURES))

        async def ask(number: int, row: Row) -> list[Json]:
            # Together, so that the engine computes the prompt once.
            async with room:
                asked = (
                    self.contestant.answer(row, version, temperature=each, seed=number)
                    for each in _TEMPERATURES.values()
                )
                return list(map(message_of, await asyncio.gather(*asked)))

        # Rows that begin alike go together, for the same reason.
        rows = sorted(rows, key=lambda row: (str(row.tools), str(row.messages)))
        replies = await asyncio.gather(*(ask(number, row) for number, row in enumerate(rows)))
        return {name: _figures(rows, [each[at] for each in replies]) for at, name in enumerate(_TEMPERATURES)}


def _figures(rows: list[Row], replies: list[Json]) -> Json:
    pairs = list(zip(rows, replies, strict=True))
    right = [row.fault(reply) is None for row, reply in pairs]
    answerable = [each for each, row in zip(right, rows, strict=True) if row.expect.get("answers")]
    valid = [row.is_valid_call(reply) for row, reply in pairs if row.tools]
    figures = {"accuracy": fmean(right), "valid_calls": fmean(valid) if valid else None}
    return figures | ({"answerable": fmean(answerable)} if answerable else {})


async def measure(trial: Trial, training: list[Row], testing: list[Row], with_base: bool, every: int | None) -> Json:
    live, figures = await trial.learn(training), {}
    for prefix, version in {"": live[-1], **({"base_": BASE} if with_base else {})}.items():
        scores = await trial.score(testing, version)
        figures |= {prefix + name: value for name, value in scores["greedy"].items()}
        figures[f"{prefix}sampled"] = scores["sampled"]["accuracy"]
    for version in dict.fromkeys(live[every - 1 :: every] if every else []):
        if version not in (live[-1], BASE):
            scores = await trial.score(testing, version)
            figures[version] = {"accuracy": scores["greedy"]["accuracy"], "sampled": scores["sampled"]["accuracy"]}
    return {"live": live[-1], **figures}


@contextmanager
def running_pawl(home: Path, settings: Json, gated: bool) -> Iterator[tuple[Supervisor, Contestant]]:
    with scratch_pawl(home, {"agents": {AGENT: {}}} | settings, gated=gated) as pawl:
        yield pawl, PawlContestant(GatewayClient(pawl.config.url))


def split_rows(source: Path, trained: int, scored: int, validate: bool) -> tuple[list[Row], list[Row], str]:
    """Returns the rows to train on, those to score, and a name for the latter."""
    everything = read_rows(source, "train")
    training = everything[:trained]
    testing = everything[trained:][-scored:] if validate else read_rows(source, "test")[:scored]
    if not (training and testing):
        raise click.UsageError(f"{source} has no rows left to {'score' if training else 'train on'}.")
    return training, testing, f"{len(testing)} {'training' if validate else 'test'} rows"


def parse_settings(_context: object, _option: object, lines: tuple[str, ...]) -> Json:
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise click.BadParameter(f"not a line of TOML, such as learner.rank=8: {error}") from error


job_option = click.option(
    "--job", required=True, help="A folder with train.jsonl and test.jsonl, or its name in --data."
)
data_option = click.option("--data", type=click.Path(file_okay=False, path_type=Path), default=DATA)
rows_option = click.option(
    "--rows", type=click.IntRange(1), default=256, show_default=True, help="Score the first test rows."
)
validate_option = click.option(
    "--validate", is_flag=True, help="For tuning: score the last training rows, not the test."
)
set_option = click.option(
    "--set", "overrides", multiple=True, callback=parse_settings, help="A line for pawl.toml, such as learner.rank=8."
)


@click.command(help=__doc__)
@job_option
@data_option
@click.option("--signal", type=click.Choice(["thumbs", "corrections", "comments"]), default="thumbs", show_default=True)
@click.option("--ratings", type=click.IntRange(1), default=256, show_default=True, help="The first training rows.")
@rows_option
@validate_option
@click.option("--seed", default=0, show_default=True, help="Picks the users, the flips and the sampling.")
@click.option("--temperature", default=1.0, show_default=True, help="Of the replies that are rated.")
@click.option("--gated", is_flag=True, help="Every version goes through the gate.")
@click.option("--score-every", type=click.IntRange(1), help="Also score the version that is live after every Nth run.")
@click.option("--baseline", type=click.Choice(["sft", "kto", "retrieval"]), help="Teach this in place of Pawl.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), help="The baseline's learning rate.")
@click.option("--base/--no-base", "with_base", default=True, help="Score the base model too. [default: yes]")
@set_option
@folder_option
@json_option
def main(
    job: str,
    data: Path,
    signal: str,
    ratings: int,
    rows: int,
    validate: bool,
    seed: int,
    temperature: float,
    gated: bool,
    score_every: int | None,
    baseline: str | None,
    rate: float | None,
    with_base: bool,
    overrides: Json,
    folder: Path | None,
    as_json: bool,
) -> None:
    if baseline and gated:
        raise click.UsageError("A baseline has no gate.")
    source = find_job(job, data)
    training, testing, scored_on = split_rows(source, ratings, rows, validate)
    settings = {"job": source.name, "signal": signal, "ratings": len(training), "seed": seed}
    settings |= {"temperature": temperature, "gated": gated, "baseline": baseline, "rate": rate, "set": overrides}

    with workplace(folder, settings) as (home, journal):
        running: AbstractContextManager[tuple[ChildGroup, Contestant]] = running_pawl(home, overrides, gated)
        if baseline:
            # Here, since importing TRL takes seconds.
            from benchmarks._baselines import running_baseline

            running = running_baseline(baseline, home, overrides, rate, seed)
        with running as (processes, contestant):
            trial = Trial(contestant, journal, signal, seed, temperature, scored_on)
            figures = run_watched(processes, measure(trial, training, testing, with_base, score_every))
    report("jobs", settings | {"scored_on": scored_on, **figures, "seconds": round(journal.total("seconds"))}, as_json)


if __name__ == "__main__":
    restart_with_tuned_malloc()  # For the baselines, which train in this process.
    main()
