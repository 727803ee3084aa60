"""How well an agent learns a house rule from one noisy thumb per ticket, through the running processes."""

import asyncio
import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random

import click

from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_store import Store
from benchmarks._agreement import logprob_gap
from benchmarks._banking import AGENT, Rule, data_option, load_rule
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import PeakMemory, json_option, report
from benchmarks._retention import retention
from benchmarks._saboteur import Saboteur
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient, Simulator, Ticket
from pawl_clients._apps.simulator import SimulationScore

THUMBS, GATED_THUMBS, HOSTILE_THUMBS = 384, 576, 250
THUMBS_PER_RUN = 32
FLIPPED = 0.1
RATERS = [f"rater-{number}" for number in range(20)]
HOSTILE = "rater-20"
# Room for the call, and for a second one or a short answer after it.
MAX_TOKENS = 64
# A bad adapter is scored on this many tickets. If it passes the offline gate, as many again are then rated.
_BAD_TICKETS = 64


@dataclass(frozen=True)
class Course:
    config: Config
    journal: Journal
    seed: int
    temperature: float

    async def learn(self, training: list[Ticket], hostile: list[Ticket], first: int = 0) -> None:
        """`first` thumbs have been given before these."""
        starts = range(0, len(training), THUMBS_PER_RUN)
        async with GatewayClient(self.config.url) as gateway:
            for number, start in enumerate(starts):
                tickets, inverted = training[start : start + THUMBS_PER_RUN], hostile[number :: len(starts)]
                thumbs = first + start + len(tickets)
                await self.journal.stage(f"thumbs to {thumbs}", partial(self._play, gateway, tickets, inverted, thumbs))
                await self.journal.stage(f"run at {thumbs}", partial(self._train, gateway))

    async def test(self, testing: list[Ticket], split: str, with_base: bool) -> Json:
        async with GatewayClient(self.config.url) as gateway:
            after = await self.journal.stage(f"live on {split}", partial(self._score_live, gateway, testing))
            figures = {name: after[name] for name in ("accuracy", "valid_calls")}
            if with_base:
                before = await self.journal.stage(f"base on {split}", partial(self._score, gateway, testing, "base"))
                figures |= {"base_accuracy": before["accuracy"], "base_valid_calls": before["valid_calls"]}
        return figures

    async def test_safeguards(self, spare: list[Ticket]) -> Json:
        with closing(Store(self.config)) as store:
            saboteur = Saboteur(self.config, store, AGENT)
            kept = await self.journal.stage("ability", partial(asyncio.to_thread, retention, self.config, store, AGENT))
            figures = {name: kept[name] for name in ("base_ability", "ability", "retention_drop")} | {"bad_live": 0}
            async with GatewayClient(self.config.url) as gateway:
                for fault in saboteur.faults:
                    offered = await self.journal.stage(fault, partial(self._offer, gateway, saboteur, fault, spare))
                    figures[fault] = f"{offered['state']}, at {offered['accuracy']:.0%} right"
                    figures["bad_live"] += offered["went_live"]
        return figures

    def _users(self, gateway: GatewayClient, stage: int, raters: list[str]) -> Simulator:
        rng = Random(f"{self.seed} {stage}")
        return Simulator(gateway, AGENT, rng, concurrency=64, max_tokens=MAX_TOKENS, users=raters)

    async def _play(self, gateway: GatewayClient, tickets: list[Ticket], inverted: list[Ticket], stage: int) -> Json:
        honest, _ = await asyncio.gather(
            self._users(gateway, stage, RATERS if self.config.gated else []).play(tickets, self.temperature, FLIPPED),
            self._users(gateway, -stage, [HOSTILE]).play(inverted, self.temperature, noise=1),
        )
        return _figures(honest)

    async def _score(self, gateway: GatewayClient, tickets: list[Ticket], version: str) -> Json:
        return _figures(await self._users(gateway, 0, []).score(tickets, version))

    async def _score_live(self, gateway: GatewayClient, tickets: list[Ticket]) -> Json:
        """By name, so that a canary answers none of them."""
        live = (await gateway.admin(f"/agents/{AGENT}"))["live"]
        return {"version": live, **await self._score(gateway, tickets, live)}

    async def _train(self, gateway: GatewayClient) -> Json:
        run = await gateway.train(AGENT)
        metrics = run["metrics"]
        figures = {"outcome": run["version"] or run["reason"]}
        figures |= {name: metrics.get(name) for name in ("new", "learning_rate", "kept", "after")}
        if exam := metrics.get("gate"):
            raters = (await gateway.admin(f"/agents/{AGENT}/raters"))["agreement"]
            figures["gate"] = f"{exam['verdict']}: {exam['reason']}"
            figures["least_believed"] = {each["user"]: round(each["weight"], 2) for each in raters[:2]}
            figures["live"] = (await gateway.admin(f"/agents/{AGENT}"))["live"]
        return figures

    async def _offer(self, gateway: GatewayClient, saboteur: Saboteur, fault: str, tickets: list[Ticket]) -> Json:
        version = await asyncio.to_thread(saboteur.offer, fault)
        await gateway.ended(version.run)
        exam, figures = version.evidence["gate"], await self._score(gateway, tickets, version.name)
        if exam["verdict"] == "passed":
            await self._play(gateway, tickets, [], 1)
        record = await gateway.admin(f"/agents/{AGENT}/versions/{version.name}")
        went_live = any(each["action"] == "promoted" for each in record["decisions"])
        return figures | {"state": record["state"], "went_live": went_live, "gate": exam["reason"]}


def _figures(tally: SimulationScore) -> Json:
    return {"accuracy": tally.accuracy, "valid_calls": tally.valid_calls, "failed_requests": len(tally.errors)}


def _periods(rule: Rule, thumbs: int, reword_every: int | None, move_at: int | None) -> Iterator[tuple[Rule, range]]:
    """Each rule in turn, with the thumbs that are given under it."""
    cuts = {0, thumbs, min(move_at or 0, thumbs), *range(0, thumbs, reword_every or thumbs)}
    for start, end in pairwise(sorted(cuts)):
        if start and reword_every and start % reword_every == 0:
            rule = rule.reworded()
        rule = rule.moved() if start == move_at else rule
        yield rule, range(start, end)


def _shuffled(rule: Rule, seed: int) -> list[Ticket]:
    tickets = rule.tickets("train")
    Random(seed).shuffle(tickets)
    return tickets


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
@click.option("--thumbs", type=click.IntRange(1), help=f"[default: {THUMBS}, or {GATED_THUMBS} if gated]")
@click.option("--gated", is_flag=True, help="Twenty raters, and every version goes through the gate.")
@click.option("--hostile", is_flag=True, help=f"Gated, and one more rater adds {HOSTILE_THUMBS} inverted thumbs.")
@click.option("--reword-every", type=click.IntRange(1), help="Reword the prompt and the tool after so many thumbs.")
@click.option("--move-at", type=click.IntRange(1), help="Move every intent to another desk after so many thumbs.")
@click.option(
    "--validate", type=click.IntRange(1), help="For tuning: score this many spare training rows, not the test."
)
@folder_option
@click.option("--base/--no-base", "with_base", default=True, help="Score the base model too. [default: yes]")
@click.option(
    "--safeguards/--no-safeguards",
    default=True,
    help="If gated, test ability and bad adapters. [default: yes]",
)
@click.option("--engine", type=click.Choice(["embedded", "vllm"]), default="embedded", show_default=True)
@click.option("--vllm-command", envvar="PAWL_TEST_VLLM", help="[default: $PAWL_TEST_VLLM, from tests/vllm/setup]")
@json_option
def main(
    data: Path,
    rule_seed: int | None,
    seed: int,
    temperature: float,
    thumbs: int | None,
    gated: bool,
    hostile: bool,
    reword_every: int | None,
    move_at: int | None,
    validate: int | None,
    folder: Path | None,
    with_base: bool,
    safeguards: bool,
    engine: str,
    vllm_command: str | None,
    as_json: bool,
) -> None:
    gated = gated or hostile
    thumbs = thumbs or (GATED_THUMBS if gated else THUMBS)
    engine_settings = _on_vllm(vllm_command) if engine == "vllm" else {}
    *earlier, (rule, last) = _periods(load_rule(data, rule_seed), thumbs, reword_every, move_at)
    if earlier and hostile:
        raise click.UsageError("--hostile cannot be used with a rule that changes.")
    tickets = _shuffled(rule, seed)
    training, spare = tickets[last.start : thumbs], tickets[thumbs:]
    inverted, spare = (spare[:HOSTILE_THUMBS], spare[HOSTILE_THUMBS:]) if hostile else ([], spare)
    testing = spare[-validate:] if validate else rule.tickets("test")
    settings = {"rule": rule_seed, "seed": seed, "temperature": temperature, "thumbs": thumbs, "engine": engine}
    settings |= {"gated": gated, "inverted_thumbs": len(inverted), "reword_every": reword_every, "move_at": move_at}
    split = f"{len(testing)} {'spare training' if validate else 'test'} tickets"
    click.echo(f"{rule.tool}: {rule.desks}", err=True)

    with workplace(folder, settings) as (home, journal):
        unmoved = f"{split} before the move"
        for before, span in earlier:
            moves = span.stop == move_at
            if (f"live on {unmoved}" if moves else f"run at {span.stop}") not in journal.stages:
                with scratch_pawl(home, before.install(home) | engine_settings, gated=gated) as pawl:
                    course, given = Course(pawl.config, journal, seed, temperature), _shuffled(before, seed)
                    run_watched(pawl, course.learn(given[span.start : span.stop], [], span.start))
                    if moves:
                        scored = given[-validate:] if validate else before.tickets("test")
                        run_watched(pawl, course.test(scored, unmoved, with_base=False))
        with scratch_pawl(home, rule.install(home) | engine_settings, gated=gated) as pawl:
            task_set = Course(pawl.config, journal, seed, temperature)
            with PeakMemory(child.pid for child in pawl.children.values()) as memory:
                run_watched(pawl, task_set.learn(training, inverted, last.start))
                figures = run_watched(pawl, task_set.test(testing, split, with_base))
            figures["logprob_gap"] = logprob_gap(pawl.config, AGENT)
            if gated and safeguards:
                figures |= run_watched(pawl, task_set.test_safeguards((spare or training)[:_BAD_TICKETS]))
    if before_move := journal.stages.get(f"live on {unmoved}"):
        figures["accuracy_before_move"] = before_move["accuracy"]
    figures |= {name: round(journal.total(name)) for name in ("failed_requests", "seconds")}
    report("learning", settings | {"scored_on": split, **figures, "peak_gib": memory.gib}, as_json)


if __name__ == "__main__":
    main()
