"""`pawl train`."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from _pawl_core import PawlError
from pawl_cli._options import agent_option, config_option, examples, json_option

if TYPE_CHECKING:
    from _pawl_core import Run
    from pawl_cli._deployment import Deployment

_POLL_SECONDS = 0.25
_NOT_RUNNING = "Pawl is not running; start it with `pawl up`, or train without it with `pawl learn --once`"


@click.command(epilog=examples("train", "train --agent support --no-wait"))
@config_option
@agent_option
@click.option("--wait/--no-wait", default=True, help="Show its progress until it ends. [default: yes]")
@json_option
def train(config_file: Path | None, agent: str | None, wait: bool, as_json: bool) -> None:
    """Ask for a run now. Ctrl-C stops the waiting, and the run goes on."""
    from _pawl_control.status import outcome_of
    from pawl_cli._deployment import open_deployment
    from pawl_clients._apps import as_line

    with open_deployment(config_file, audited=True) as deployment:
        if not _is_running(deployment, agent := deployment.agent(agent)):
            raise PawlError(_NOT_RUNNING)
        run = deployment.store.runs.request(agent, "request")
        run = _followed(deployment, run) if wait else run
    said = as_line(outcome_of(run)) if wait else f"asked for the run {run.id}"
    click.echo(json.dumps(vars(run)) if as_json else f"{agent}: {said}")
    if run.status == "failed":
        raise click.exceptions.Exit(1)


def _is_running(deployment: "Deployment", agent: str) -> bool:
    return deployment.is_served or bool(deployment.store.learners.of(agent))


def _followed(deployment: "Deployment", run: "Run") -> "Run":
    """A version that waits for a gateway to prove it is as far as a run can get without one."""
    from _pawl_control.status import learner_state

    said = None
    while run.status in ("queued", "running") and (deployment.is_served or not run.version):
        if not _is_running(deployment, run.agent):
            raise PawlError(f"{_NOT_RUNNING}. The run is still queued")
        state = learner_state(deployment.config, deployment.store, run.agent)
        # In tenths, so that a log gets a few lines and not hundreds.
        line = state["summary"] + (f" ({int(10 * state['progress'])}0%)" if (state["progress"] or 0) >= 0.1 else "")
        if line != said and state["state"] != "waiting":
            click.echo(said := line, err=True)
        time.sleep(_POLL_SECONDS)
        run = deployment.store.runs.get(run.id) or run
    return run
