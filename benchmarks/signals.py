"""How much sooner an agent learns from corrections, comments, next messages and lessons than from thumbs."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import click

from _pawl_core import Json
from benchmarks import _reactions as reactions
from benchmarks._banking import AGENT, Rule, data_option, every_intent, load_rule
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import json_option, report
from benchmarks._tfidf import tfidf_accuracy
from benchmarks.learning import FLIPPED, MAX_TOKENS, THUMBS_PER_RUN
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient, Simulator, Ticket
from pawl_clients._apps.simulator import SimulationScore

_TESTED_PER_INTENT = 10


@dataclass(frozen=True)
class Case:
    interactions: int
    react: Callable[[GatewayClient, Rule, reactions.Visit, Random], Awaitable[None]]
    agent: Json = field(default_factory=dict)
    trains: bool = True
    flipped: float = FLIPPED


CASES = {
    "corrections": Case(128, reactions.correct),
    "comments": Case(256, reactions.comment),
    "implicit": Case(384, reactions.write_again, {"signals": {"next_message": 1}}),
    "lessons": Case(128, reactions.correct, {"lessons": {"raters": "all"}}, trains=False),
    "lessons_and_weights": Case(128, reactions.correct, {"lessons": {"raters": "all"}}),
    "accuracy_77": Case(1000, reactions.correct, flipped=0),
}


@dataclass(frozen=True)
class Course:
    name: str
    case: Case
    rule: Rule
    url: str
    journal: Journal
    seed: int

    async def take(self, training: list[Ticket], testing: list[Ticket]) -> Json:
        name, stage = self.name, self.journal.stage
        async with GatewayClient(self.url) as gateway:
            figures: Json = {}
            if name in ("implicit", "accuracy_77"):
                figures[f"{name}_base"] = (await stage("base", partial(self._score, gateway, testing)))["accuracy"]
            for start in range(0, len(training), THUMBS_PER_RUN):
                tickets = training[start : start + THUMBS_PER_RUN]
                await stage(f"to {start + len(tickets)}", partial(self._play, gateway, tickets, start))
                if self.case.trains:
                    await stage(f"run at {start + len(tickets)}", partial(self._train, gateway))
            after = await stage("live", partial(self._score, gateway, testing))
        figures |= {name: after["accuracy"], f"{name}_prompt_tokens": after["prompt_tokens"]}
        if name == "implicit":
            figures["implicit_gain"] = 100 * (figures[name] - figures["implicit_base"])
        if name == "accuracy_77":
            figures["tfidf_77"] = tfidf_accuracy(training, testing)
        return figures | {f"{name}_{total}": round(self.journal.total(total)) for total in ("failed", "seconds")}

    def _users(self, gateway: GatewayClient, rng: Random) -> Simulator:
        return Simulator(gateway, AGENT, rng, concurrency=64, max_tokens=MAX_TOKENS)

    async def _play(self, gateway: GatewayClient, tickets: list[Ticket], start: int) -> Json:
        rng = Random(f"{self.seed} {start}")
        tally = await self._users(gateway, rng).score(tickets, temperature=1)
        visits = [
            reactions.visit(self.rule, ticket, outcome.record, outcome.right, self.case.flipped, rng)
            for ticket, outcome in zip(tickets, tally.outcomes, strict=True)
            if outcome.record
        ]
        await asyncio.gather(*(self.case.react(gateway, self.rule, visit, rng) for visit in visits))
        return _figures(tally)

    async def _score(self, gateway: GatewayClient, tickets: list[Ticket]) -> Json:
        lessons = (await gateway.admin(f"/agents/{AGENT}/lessons"))["data"]
        tally = await self._users(gateway, Random(self.seed)).score(tickets)
        return _figures(tally) | {"active_lessons": sum(each["state"] == "active" for each in lessons)}

    async def _train(self, gateway: GatewayClient) -> Json:
        run = await gateway.train(AGENT)
        shown = ("new", "amended", "left_out", "kept", "after")
        return {"outcome": run["version"] or run["reason"], **{name: run["metrics"].get(name) for name in shown}}


def _figures(tally: SimulationScore) -> Json:
    prompts = [each.record["steps"][0]["usage"]["prompt_tokens"] for each in tally.outcomes if each.record]
    figures = {"accuracy": tally.accuracy, "valid_calls": tally.valid_calls, "failed": len(tally.errors)}
    return figures | {"prompt_tokens": round(fmean(prompts or [0]))}


def _test_tickets(rule: Rule, name: str) -> list[Ticket]:
    tickets = rule.tickets("test")
    if name != "accuracy_77":
        return tickets
    Random(0).shuffle(tickets)
    return [each for desk in rule.desks for each in [t for t in tickets if t.label == desk][:_TESTED_PER_INTENT]]


@click.command(help=__doc__)
@data_option
@click.option(
    "--case", "names", type=click.Choice(list(CASES)), multiple=True, help="[default: all, which takes hours]"
)
@click.option("--rule", "rule_seed", type=int, help="Draw another rule from this seed, in place of desks.json.")
@click.option("--seed", default=0, show_default=True, help="Picks the tickets, the flips and the sampling.")
@click.option("--interactions", type=click.IntRange(1), help="In place of each case's own number.")
@click.option("--validate", type=click.IntRange(1), help="For tuning: score this many spare training rows.")
@folder_option
@json_option
def main(
    data: Path,
    names: tuple[str, ...],
    rule_seed: int | None,
    seed: int,
    interactions: int | None,
    validate: int | None,
    folder: Path | None,
    as_json: bool,
) -> None:
    settings = {"rule": rule_seed, "seed": seed, "interactions": interactions, "validate": validate}
    figures: Json = {}
    for name in names or CASES:
        case = replace(CASES[name], interactions=interactions or CASES[name].interactions)
        rule = every_intent(data) if name == "accuracy_77" else load_rule(data, rule_seed)
        tickets = rule.tickets("train")
        Random(seed).shuffle(tickets)
        training, spare = tickets[: case.interactions], tickets[case.interactions :]
        testing = spare[-validate:] if validate else _test_tickets(rule, name)
        with workplace(folder and folder / name, settings) as (home, journal):
            config = rule.install(home)
            config["agents"][AGENT] |= case.agent
            with scratch_pawl(home, config) as pawl:
                task_set = Course(name, case, rule, pawl.config.url, journal, seed)
                figures |= run_watched(pawl, task_set.take(training, testing))
    report("signals", settings | figures, as_json)


if __name__ == "__main__":
    main()
