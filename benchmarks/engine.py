"""The embedded engine against one batched `generate` call, and a packed training step against an unpacked one."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click

from _pawl_core import Json
from benchmarks._banking import AGENT, data_option, load_rule
from benchmarks._report import PeakMemory, json_option, report
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_cli._supervision.supervisor import Supervisor
from pawl_clients._apps import GatewayClient, Simulator, Ticket

BATCH = 16
NEW_TOKENS = 28
THUMBS_PER_RUN = 32


async def warm_up(pawl: Supervisor, tickets: list[Ticket], rng: Random) -> tuple[str, list[str]]:
    """Two runs, the second with replay and under traffic. Returns the live adapter, and what it was trained on."""
    async with GatewayClient(pawl.config.url) as gateway:
        users = Simulator(gateway, AGENT, rng, max_tokens=64)
        await users.play(tickets[:THUMBS_PER_RUN], 1.0, 0.1)
        await gateway.train(AGENT)
        await users.play(tickets[THUMBS_PER_RUN:], 1.0, 0.1)
        run, _ = await asyncio.gather(gateway.train(AGENT), users.score(tickets[:BATCH]))
        if run["status"] != "done":
            raise click.ClickException(f"no adapter to measure with: {run['reason']}")
        version = await gateway.admin(f"/agents/{AGENT}/versions/{run['version']}")
        return version["adapter"], version["trained_on"]


async def serve_batch(pawl: Supervisor, tickets: list[Ticket]) -> tuple[float, list[list[int]]]:
    """Tokens per second through the gateway, and the prompts that the engine saw."""
    # Each reply is one step of a fixed length, as in `generate`: the tool is in the prompt, but is not run.
    fixed = {"max_tokens": NEW_TOKENS, "tool_choice": "none", "ignore_eos": True}
    async with GatewayClient(pawl.config.url) as gateway:
        started = time.perf_counter()
        replies = await asyncio.gather(
            *(
                gateway.openai.chat.completions.create(
                    model=AGENT, messages=[{"role": "user", "content": ticket.text}], extra_body=fixed
                )
                for ticket in tickets
            )
        )
        seconds = time.perf_counter() - started
        steps = [(await gateway.admin(f"/interactions/{reply.id}"))["steps"][0] for reply in replies]
    return sum(len(step["token_ids"]) for step in steps) / seconds, [step["prompt_token_ids"] for step in steps]


def timed(work: Callable[[], Any]) -> float:
    from benchmarks._peers import clock

    started = clock()
    work()
    return clock() - started


@click.command(help=__doc__)
@data_option
@click.option("--seed", default=0, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Alternating; medians count.")
@json_option
def main(data: Path, seed: int, repeats: int, as_json: bool) -> None:
    from benchmarks._peers import Generator, TrainingSteps

    rule, rng = load_rule(data), Random(seed)
    tickets = rng.sample(rule.tickets("train"), 2 * THUMBS_PER_RUN + repeats * BATCH)
    served, generated = [], []
    with TemporaryDirectory(prefix="pawl-engine-") as location:
        folder = Path(location)
        with scratch_pawl(folder, rule.install(folder)) as pawl:
            with PeakMemory(child.pid for child in pawl.children.values()) as memory:
                adapter, trained_on = run_watched(pawl, warm_up(pawl, tickets[: 2 * THUMBS_PER_RUN], rng))
            peer = Generator(pawl.config, adapter)
            for start in range(2 * THUMBS_PER_RUN, len(tickets), BATCH):
                speed, prompts = run_watched(pawl, serve_batch(pawl, tickets[start : start + BATCH]))
                served.append(speed)
                generated.append(BATCH * NEW_TOKENS / timed(partial(peer.generate, prompts, NEW_TOKENS)))
            del peer
        steps = TrainingSteps(pawl.config, trained_on, BATCH)
        packed, unpacked = zip(*((timed(steps.packed), timed(steps.unpacked)) for _ in range(repeats)), strict=True)

    figures: Json = {
        "tokens_per_second": median(served),
        "generate_tokens_per_second": median(generated),
        "speedup": median(served) / median(generated),
        "packed_seconds": median(packed),
        "unpacked_seconds": median(unpacked),
        "packing_speedup": median(unpacked) / median(packed),
        "peak_gib": memory.gib,
    }
    report("engine", figures, as_json)


if __name__ == "__main__":
    main()
