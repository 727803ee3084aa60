"""What live swaps cost: in failures while processes are killed, and in latency while none is."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import click
import openai
import torch

from _pawl_core import Json, PawlError, Version
from benchmarks._audit import audit
from benchmarks._cluster import Cluster, Process, cluster_in
from benchmarks._load import Users
from benchmarks._report import json_option, report

CLIENTS = 32
WINDOW_SECONDS = 4
SWAPS_IN_A_WINDOW = 2


@dataclass(frozen=True)
class Trial:
    cluster: Cluster
    users: Users
    versions: list[Version]
    seed: int

    async def swaps_with_kills(self, swaps: int) -> None:
        """The gateway that is killed is the one that loads adapters. Swaps go on while each process is down."""
        victims = {swaps // 5: self.cluster.engines[0], 3 * swaps // 5: self.cluster.gateways[0]}
        async with self.users.streaming(CLIENTS), asyncio.TaskGroup() as restarts:
            for number in range(swaps):
                await asyncio.sleep(0.5)
                if number in victims:
                    restarts.create_task(_kill_and_restart(victims[number]))
                await self._swap()

    async def capacity(self) -> Json:
        """With no swaps: requests a second, and what each costs with its rating."""
        async with self.users.streaming(CLIENTS):
            await asyncio.sleep(WINDOW_SECONDS)
            spent, before, started = self.cluster.spent(), len(self.users.chats), time.monotonic()
            await asyncio.sleep(5 * WINDOW_SECONDS)
            served, seconds = len(self.users.chats) - before, time.monotonic() - started
            costs = {name: (total - spent[name]) / served for name, total in self.cluster.spent().items()}
        return {"capacity": served / seconds, **costs}

    async def latency(self, rate: float, pairs: int) -> Json:
        """Both windows of a pair get the same Poisson arrivals."""
        rng, seconds = Random(self.seed), {False: [], True: []}
        for _ in range(pairs):
            arrivals = [rng.uniform(0, WINDOW_SECONDS) for _ in range(round(rate * WINDOW_SECONDS))]
            for swapping, taken in seconds.items():
                taken += await self._window(arrivals, SWAPS_IN_A_WINDOW * swapping)
        quiet, swapping = (quantiles(taken, n=100)[-1] for taken in seconds.values())
        return {
            "timed_requests": sum(map(len, seconds.values())),
            "p50_ratio": median(seconds[True]) / median(seconds[False]),
            "p99_quiet_ms": 1000 * quiet,
            "p99_swapping_ms": 1000 * swapping,
            "p99_ratio": swapping / quiet,
        }

    async def _window(self, arrivals: list[float], swaps: int) -> list[float]:
        async def visit(at: float) -> float | None:
            await asyncio.sleep(at)
            return (await self.users.visit()).first_token_seconds

        async def swap() -> None:
            for _ in range(swaps):
                await asyncio.gather(self._swap(), asyncio.sleep(WINDOW_SECONDS / swaps))

        _, *taken = await asyncio.gather(swap(), *map(visit, arrivals))
        return [each for each in taken if each is not None]

    async def _swap(self) -> None:
        """Returns once the new version has every gateway's traffic."""
        run_id = await asyncio.to_thread(self.cluster.publish, self.versions.pop())
        async with asyncio.timeout(120):
            while True:
                await asyncio.sleep(0.25)
                try:
                    run = await self.users.client().admin(f"/runs/{run_id}")
                except openai.APIConnectionError:
                    continue  # That gateway has just been killed.
                if run["status"] == "done":
                    return
                if run["status"] == "failed":
                    raise PawlError(f"a swap failed: {run['reason']}")


async def _kill_and_restart(process: Process) -> None:
    await asyncio.sleep(0.1)  # So that a swap is under way.
    process.kill()
    await asyncio.sleep(3)
    await process.start()


async def measure(cluster: Cluster, swaps: int, pairs: int, seed: int) -> Json:
    versions = list(islice(cluster.random_versions(), swaps + pairs * SWAPS_IN_A_WINDOW))
    await cluster.start()
    async with aclosing(Users(cluster, seed)) as users:
        trial = Trial(cluster, users, versions, seed)
        click.echo(f"{swaps} swaps, with kills", err=True)
        await trial.swaps_with_kills(swaps)
        busy = await trial.capacity()
        capacity = busy["capacity"]
        click.echo(f"{2 * pairs} windows at half of {capacity:.1f} requests a second", err=True)
        latency = await trial.latency(capacity / 2, pairs)
    click.echo("checking the log", err=True)
    return {"swaps": swaps, **audit(cluster, users), **busy, **latency}


@click.command(help=__doc__)
@click.option("--swaps", type=click.IntRange(5), default=50, show_default=True, help="In the phase with kills.")
@click.option("--pairs", type=click.IntRange(1), default=20, show_default=True, help="Of timed windows.")
@click.option("--seed", default=0, show_default=True, help="Picks the adapters, the arrivals and the ratings.")
@json_option
def main(swaps: int, pairs: int, seed: int, as_json: bool) -> None:
    torch.set_num_threads(1)
    with TemporaryDirectory(prefix="pawl-swap-") as folder, cluster_in(Path(folder)) as cluster:
        torch.manual_seed(seed)
        figures = asyncio.run(measure(cluster, swaps, pairs, seed))
    report("swap", {"seed": seed, **figures}, as_json)


if __name__ == "__main__":
    main()
