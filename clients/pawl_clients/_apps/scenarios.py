"""Runs `pawl simulate` and `pawl demo`, and shows their progress on a terminal."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from pawl_clients._apps.api import ClientError
from pawl_clients._apps.demo_job import RULE, arguments_in, demo_tickets
from pawl_clients._apps.simulator import SimulationScore, Simulator, Ticket

_THUMBS_PER_ROUND = 32
_DEMO_TEST_TICKETS = 32


class _Scenario:
    def __init__(self, simulator: Simulator, tickets: int) -> None:
        self._simulator = simulator
        self.console = Console(markup=False, highlight=False)
        columns = (TextColumn("{task.description:<16}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress = Progress(*columns, console=self.console, transient=True)
        self._task = self._progress.add_task("", total=tickets)
        simulator.on_ticket = lambda: self._progress.advance(self._task)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._simulator.gateway as gateway:
            with gateway.plain_errors(), self._progress:
                await gateway.admin(f"/agents/{self._simulator.agent}")
                yield

    async def score(self, tickets: Sequence[Ticket]) -> SimulationScore:
        self._progress.update(self._task, description="scoring")
        return _raise_on_errors(await self._simulator.score(tickets))

    async def play(
        self, tickets: Sequence[Ticket], temperature: float | None, noise: float, train_every: int | None
    ) -> SimulationScore:
        outcomes = []
        size = train_every or _THUMBS_PER_ROUND * max(1, len(tickets) // (10 * _THUMBS_PER_ROUND))
        for start in range(0, len(tickets), size):
            self._progress.update(self._task, description="asking, rating")
            score = await self._simulator.play(tickets[start : start + size], temperature, noise)
            outcomes += score.outcomes
            line = f"tickets {start + 1:>4} to {len(outcomes):<4} {score.accuracy:>4.0%} right"
            if len(score.errors) == len(score.outcomes):
                _raise_on_errors(score)
            if train_every:
                self._progress.update(self._task, description="training")
                run = await self._simulator.gateway.train(self._simulator.agent)
                done = run["status"] == "done"
                line += f", then trained {run['version']}" if done else f"; {run['status']}: {run['reason']}"
            self.console.print(line)
        return _raise_on_errors(SimulationScore(outcomes))


def _raise_on_errors(score: SimulationScore) -> SimulationScore:
    if score.errors:
        raise ClientError(f"{len(score.errors)} of {len(score.outcomes)} requests failed; the first: {score.errors[0]}")
    return score


async def simulation(
    simulator: Simulator, tickets: Sequence[Ticket], temperature: float | None, noise: float, train_every: int | None
) -> None:
    scenario = _Scenario(simulator, len(tickets))
    async with scenario.running():
        score = await scenario.play(tickets, temperature, noise, train_every)
    scenario.console.print(f"Rated {len(tickets)} replies: {score.accuracy:.0%} were right.")


async def demonstration(simulator: Simulator, rounds: int, noise: float) -> None:
    training, testing = demo_tickets(simulator.rng, rounds * _THUMBS_PER_ROUND, _DEMO_TEST_TICKETS)
    scenario = _Scenario(simulator, len(training) + 2 * len(testing))
    scenario.console.print("The house rule, which the agent is never told. Its users rate its calls, and correct them.")
    for argument, rule in RULE.items():
        scenario.console.print(f"  {argument:<6} {rule}")
    async with scenario.running():
        before = await scenario.score(testing)
        await scenario.play(training, None, noise, _THUMBS_PER_ROUND)
        after = await scenario.score(testing)
        live = (await simulator.gateway.admin(f"/agents/{simulator.agent}"))["live"]

    table = Table(f"{len(testing)} requests for unseen products", "before (base)", f"after ({live})")
    table.add_row("both values right", f"{before.accuracy:.0%}", f"{after.accuracy:.0%}")
    table.add_row("one valid tool call", f"{before.valid_calls:.0%}", f"{after.valid_calls:.0%}")
    calls = (str(arguments_in(each.outcomes[0].record or {}) or "no call") for each in (before, after))
    table.add_row(testing[0].text, *calls)
    scenario.console.print(table)
