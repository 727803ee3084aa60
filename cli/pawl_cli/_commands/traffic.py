"""The commands that simulate users."""

from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click

from pawl_cli._options import config_option, examples

_noise_option = click.option(
    "--noise", type=click.FloatRange(0, 1), default=0.0, show_default=True, help="The share of thumbs to flip."
)
_seed_option = click.option("--seed", default=0, show_default=True, help="Picks the order, the flips and the sampling.")


@click.command(epilog=examples("simulate tickets.csv --train-every 32"))
@click.argument("file", type=click.Path(path_type=Path))
@config_option
@click.option("--agent", help="[default: the first in the config]")
@click.option("--url", help="The gateway. [default: the one in the config]")
@click.option("--text-column", help="[default: text, ticket, message, query or prompt]")
@click.option("--label-column", help="[default: label, desk, category, answer or expected]")
@click.option("--limit", type=click.IntRange(1), help="Play only this many rows.")
@click.option("--train-every", type=click.IntRange(1), help="Ask for a run after this many thumbs, and wait for it.")
@click.option("--temperature", type=click.FloatRange(0, 2), help="[default: the agent's]")
@click.option("--concurrency", type=click.IntRange(1, 1024), default=32, show_default=True, help="Users at once.")
@_noise_option
@_seed_option
def simulate(
    file: Path,
    config_file: Path | None,
    agent: str | None,
    url: str | None,
    text_column: str | None,
    label_column: str | None,
    limit: int | None,
    train_every: int | None,
    temperature: float | None,
    concurrency: int,
    noise: float,
    seed: int,
) -> None:
    """Play a labelled CSV as users who rate the replies.

    A reply gets a thumbs-up if it makes exactly one tool call with the row's label as an argument or, for an
    agent without tools, if it is the label. The rows are shuffled.
    """
    import asyncio

    from _pawl_core.config import load_config
    from _pawl_dataio import read_tickets
    from pawl_clients._apps import GatewayClient, Simulator, Ticket, simulation

    config, rng = load_config(config_file), Random(seed)
    tickets = [Ticket(*row) for row in read_tickets(file, text_column, label_column)]
    rng.shuffle(tickets)
    simulator = Simulator(GatewayClient(url or config.url), agent or next(iter(config.agents)), rng, concurrency)
    asyncio.run(simulation(simulator, tickets[:limit], temperature, noise, train_every))


@click.command(epilog=examples("demo", "demo --rounds 6 --noise 0.1"))
@config_option
@click.option("--rounds", type=click.IntRange(1, 15), default=3, show_default=True, help="Runs, of 32 ratings each.")
@_noise_option
@_seed_option
def demo(config_file: Path | None, rounds: int, noise: float, seed: int) -> None:
    """Watch an agent learn a house rule from thumbs and corrections.

    A round takes a minute or two on two cores, in a temporary folder. Only the config's engine and learner
    settings are used.
    """
    from _pawl_core.config import load_config
    from pawl_cli._output.welcome import starting
    from pawl_cli._supervision.scratch import run_watched, scratch_pawl
    from pawl_clients._apps import DEMO_SYSTEM, GatewayClient, Shopkeepers, demonstration

    config = load_config(config_file)
    settings = config.model_dump(
        include={"engine", "learner"}, exclude={"engine": {"port", "adapter_dir"}}, exclude_none=True
    )
    settings["engine"]["model"] = config.engine.source
    settings["agents"] = {"shop": {"system": DEMO_SYSTEM}}
    click.echo(starting(config))
    with TemporaryDirectory(prefix="pawl-demo-") as folder, scratch_pawl(Path(folder), settings) as pawl:
        simulator = Shopkeepers(GatewayClient(pawl.config.url), "shop", Random(seed), max_tokens=48)
        run_watched(pawl, demonstration(simulator, rounds, noise))
