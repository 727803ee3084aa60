"""What `pawl simulate` and `pawl demo` play, and how it looks on a terminal."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from pawl_clients._apps.demo_job import RULE, arguments_in, demo_tickets
from pawl_clients._apps.errors import ClientError
from pawl_clients._apps.simulator import SimulationScore, Simulator, Ticket

_THUMBS_PER_ROUND = 32
_DEMO_TEST_TICKETS = 32


class _Show:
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
        return _without_errors(await self._simulator.score(tickets))

    async def play(
        self, tickets: Sequence[Ticket], temperature: float | None, noise: float, train_every: int | None
    ) -> SimulationScore:
        outcomes = []
        size = train_every or _THUMBS_PER_ROUND * max(1, len(tickets) // (10 * _THUMBS_PER_ROUND))
        for start in range(0, len(tickets), size):
            self._progress.update(self._task, description="asking, rating")
            tally = await self._simulator.play(tickets[start : start + size], temperature, noise)
            outcomes += tally.outcomes
            line = f"tickets {start + 1:>4} to {len(outcomes):<4} {tally.accuracy:>4.0%} right"
            if len(tally.errors) == len(tally.outcomes):
                _without_errors(tally)
            if train_every:
                self._progress.update(self._task, description="training")
                run = await self._simulator.gateway.train(self._simulator.agent)
                line += (
                    f", then trained {run['version']}"
                    if run["status"] == "done"
                    else f"; {run['status']}: {run['reason']}"
                )
            self.console.print(line)
        return _without_errors(SimulationScore(outcomes))


def _without_errors(tally: SimulationScore) -> SimulationScore:
    if tally.errors:
        raise ClientError(f"{len(tally.errors)} of {len(tally.outcomes)} requests failed; the first: {tally.errors[0]}")
    return tally


async def simulation(
    simulator: Simulator, tickets: Sequence[Ticket], temperature: float | None, noise: float, train_every: int | None
) -> None:
    show = _Show(simulator, len(tickets))
    async with show.running():
        tally = await show.play(tickets, temperature, noise, train_every)
    show.console.print(f"Rated {len(tickets)} replies: {tally.accuracy:.0%} were right.")


async def demonstration(simulator: Simulator, rounds: int, noise: float) -> None:
    training, testing = demo_tickets(simulator.rng, rounds * _THUMBS_PER_ROUND, _DEMO_TEST_TICKETS)
    show = _Show(simulator, len(training) + 2 * len(testing))
    show.console.print("The house rule, which the agent is never told. Its users rate its calls, and correct them.")
    for argument, rule in RULE.items():
        show.console.print(f"  {argument:<6} {rule}")
    async with show.running():
        before = await show.score(testing)
        await show.play(training, None, noise, _THUMBS_PER_ROUND)
        after = await show.score(testing)
        live = (await simulator.gateway.admin(f"/agents/{simulator.agent}"))["live"]

    table = Table(f"{len(testing)} requests for unseen products", "before (base)", f"after ({live})")
    table.add_row("both values right", f"{before.accuracy:.0%}", f"{after.accuracy:.0%}")
    table.add_row("one valid tool call", f"{before.valid_calls:.0%}", f"{after.valid_calls:.0%}")
    calls = (str(arguments_in(each.outcomes[0].record or {}) or "no call") for each in (before, after))
    table.add_row(testing[0].text, *calls)
    show.console.print(table)
