"""`pawl train`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_core._errors import PawlError

if TYPE_CHECKING:
    from pawl_cli._desk import Desk
    from pawl_core._records import Run

_POLL_SECONDS = 0.25
_NOT_RUNNING = "Pawl is not running; start it with `pawl up`, or train without it with `pawl learn --once`"


@click.command(epilog=examples("train", "train --agent support --no-wait"))
@config_option
@agent_option
@click.option("--wait/--no-wait", default=True, help="Show its progress until it ends. [default: yes]")
@json_option
def train(config_file: Path | None, agent: str | None, wait: bool, as_json: bool) -> None:
    """Ask for a run now. Ctrl-C stops the waiting, and the run goes on."""
    from pawl_cli._desk import opened
    from pawl_clients._terminal import as_line
    from pawl_core._insight.learner import outcome_of

    with opened(config_file, audited=True) as desk:
        if not _is_running(desk, agent := desk.agent(agent)):
            raise PawlError(_NOT_RUNNING)
        run = desk.store.runs.request(agent, "request")
        run = _followed(desk, run) if wait else run
    said = as_line(outcome_of(run)) if wait else f"asked for the run {run.id}"
    click.echo(json.dumps(vars(run)) if as_json else f"{agent}: {said}")
    if run.status == "failed":
        raise click.exceptions.Exit(1)


def _is_running(desk: "Desk", agent: str) -> bool:
    return desk.is_served or bool(desk.store.learners.of(agent))


def _followed(desk: "Desk", run: "Run") -> "Run":
    """A version that waits for a gateway to prove it is as far as a run can get without one."""
    from pawl_core._insight.learner import learner_state

    said = None
    while run.status in ("queued", "running") and (desk.is_served or not run.version):
        if not _is_running(desk, run.agent):
            raise PawlError(f"{_NOT_RUNNING}. The run is still queued")
        state = learner_state(desk.config, desk.store, run.agent)
        # In tenths, so that a log gets a few lines and not hundreds.
        line = state["summary"] + (f" ({int(10 * state['progress'])}0%)" if (state["progress"] or 0) >= 0.1 else "")
        if line != said and state["state"] != "waiting":
            click.echo(said := line, err=True)
        time.sleep(_POLL_SECONDS)
        run = desk.store.runs.get(run.id) or run
    return run
