"""How well an agent learns a house rule from one noisy thumb per ticket, through the running processes."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import click

from benchmarks._agreement import logprob_gap
from benchmarks._banking import AGENT, data_option, load_rule
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import PeakMemory, json_option, report
from pawl_cli._scratch import run_watched, scratch_pawl
from pawl_clients._api import Gateway
from pawl_clients._simulator import Simulator, Tally
from pawl_clients._tickets import Ticket
from pawl_core._records import Json

THUMBS_PER_RUN = 32
FLIPPED = 0.1
# Room for the call, and for a second one or a short answer after it.
MAX_TOKENS = 64


@dataclass(frozen=True)
class Course:
    url: str
    journal: Journal
    seed: int
    temperature: float

    async def run(self, training: list[Ticket], testing: list[Ticket], split: str, with_base: bool) -> Json:
        async with Gateway(self.url) as gateway:
            for start in range(0, len(training), THUMBS_PER_RUN):
                tickets = training[start : start + THUMBS_PER_RUN]
                thumbs = start + len(tickets)
                await self.journal.stage(f"thumbs to {thumbs}", partial(self._play, gateway, tickets, thumbs))
                await self.journal.stage(f"run at {thumbs}", partial(self._train, gateway))
            after = await self.journal.stage(f"live on {split}", partial(self._score, gateway, testing, None))
            figures = {"accuracy": after["accuracy"], "valid_calls": after["valid_calls"]}
            if with_base:
                before = await self.journal.stage(f"base on {split}", partial(self._score, gateway, testing, "base"))
                figures |= {"base_accuracy": before["accuracy"], "base_valid_calls": before["valid_calls"]}
        return figures | {name: round(self.journal.total(name)) for name in ("failed_requests", "seconds")}

    def _users(self, gateway: Gateway, stage: int) -> Simulator:
        return Simulator(gateway, AGENT, Random(f"{self.seed} {stage}"), concurrency=64, max_tokens=MAX_TOKENS)

    async def _play(self, gateway: Gateway, tickets: list[Ticket], stage: int) -> Json:
        return _figures(await self._users(gateway, stage).play(tickets, self.temperature, FLIPPED))

    async def _score(self, gateway: Gateway, tickets: list[Ticket], version: str | None) -> Json:
        return _figures(await self._users(gateway, 0).score(tickets, version))

    async def _train(self, gateway: Gateway) -> Json:
        run = await gateway.train(AGENT)
        metrics = run["metrics"]
        shown = {name: metrics.get(name) for name in ("new", "learning_rate", "kept", "after")}
        return {"outcome": run["version"] or run["reason"], **shown}


def _figures(tally: Tally) -> Json:
    return {"accuracy": tally.accuracy, "valid_calls": tally.valid_calls, "failed_requests": len(tally.errors)}


def _on_vllm(command: str | None) -> Json:
    if not command:
        raise click.UsageError('Give --vllm-command, such as "vllm serve", or run tests/vllm/setup.')
    # Both in float32, so that their logprobs can be compared.
    engine = {"vllm_command": [*shlex.split(command), "--dtype", "float32"], "context_tokens": 2048}
    return {"engine": engine, "learner": {"dtype": "float32"}}


@click.command(help=__doc__)
@data_option
@click.option("--rule", "rule_seed", type=int, help="Draw another rule from this seed, in place of desks.json.")
@click.option("--seed", default=0, show_default=True, help="Picks the tickets, the flips and the sampling.")
@click.option("--temperature", default=1.0, show_default=True)
@click.option("--thumbs", type=click.IntRange(1), default=384, show_default=True)
@click.option(
    "--validate", type=click.IntRange(1), help="For tuning: score this many spare training rows, not the test."
)
@folder_option
@click.option("--base/--no-base", "with_base", default=True, help="Score the base model too. [default: yes]")
@click.option("--engine", type=click.Choice(["embedded", "vllm"]), default="embedded", show_default=True)
@click.option("--vllm-command", envvar="PAWL_TEST_VLLM", help="[default: $PAWL_TEST_VLLM, from tests/vllm/setup]")
@json_option
def main(
    data: Path,
    rule_seed: int | None,
    seed: int,
    temperature: float,
    thumbs: int,
    validate: int | None,
    folder: Path | None,
    with_base: bool,
    engine: str,
    vllm_command: str | None,
    as_json: bool,
) -> None:
    engine_settings = _on_vllm(vllm_command) if engine == "vllm" else {}
    rule = load_rule(data, rule_seed)
    tickets = rule.tickets("train")
    Random(seed).shuffle(tickets)
    testing = tickets[thumbs:][-validate:] if validate else rule.tickets("test")
    settings = {"rule": rule_seed, "seed": seed, "temperature": temperature, "thumbs": thumbs, "engine": engine}
    split = f"{len(testing)} {'spare training' if validate else 'test'} tickets"
    click.echo(f"{rule.tool}: {rule.desks}", err=True)

    with workplace(folder, settings) as (home, journal):
        with (
            scratch_pawl(home, rule.install(home) | engine_settings) as pawl,
            PeakMemory(c.pid for c in pawl.children.values()) as memory,
        ):
            course = Course(pawl.config.url, journal, seed, temperature)
            figures = run_watched(pawl, course.run(tickets[:thumbs], testing, split, with_base))
        figures["logprob_gap"] = logprob_gap(pawl.config, AGENT)
    report("learning", settings | {"scored_on": split, **figures, "peak_gib": memory.gib}, as_json)


if __name__ == "__main__":
    main()
