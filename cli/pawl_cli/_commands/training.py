"""`pawl train`."""

import json
import time
from pathlib import Path

import click

from _pawl_core import PawlError, Run, VersionState
from pawl_cli._deployment import Deployment, open_deployment
from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_cli._output.text import as_line

_POLL_SECONDS = 0.25
_NOT_RUNNING = "Pawl is not running, or is still starting; start it with `pawl up`, or train with `pawl learn --once`"


@click.command(epilog=examples("train", "train --agent support --no-wait", "train --prompt"))
@config_option
@agent_option
@click.option("--wait/--no-wait", default=True, help="Show its progress until it ends. [default: yes]")
@click.option("--prompt", is_flag=True, help="Learn a prompt, and not weights. [default: if there is no local model]")
@json_option
def train(config_file: Path | None, agent: str | None, wait: bool, prompt: bool, as_json: bool) -> None:
    """Ask for a run now. Ctrl-C stops the waiting, and the run goes on."""
    from _pawl_control.status import is_only_hosted, outcome_of

    with open_deployment(config_file, audited=True) as deployment:
        agent = deployment.agent(agent)
        prompt = prompt or is_only_hosted(deployment.config, agent)
        run = (_learn_prompt if prompt else _learn_weights)(deployment, agent, wait)
        made = deployment.store.registry.version(agent, run.version) if run.version and not prompt else None
    fate = f"; it is {made.state}" if made and made.state in (VersionState.LIVE, VersionState.REJECTED) else ""
    outcome = run.reason if prompt and run.version else outcome_of(run) + fate
    message = as_line(outcome or "") if wait else f"asked for the run {run.id}"
    click.echo(json.dumps(vars(run)) if as_json else f"{agent}: {message}")
    if run.status == "failed":
        raise click.exceptions.Exit(1)


def _learn_weights(deployment: Deployment, agent: str, wait: bool) -> Run:
    if not _is_running(deployment, agent):
        raise PawlError(_NOT_RUNNING)
    run = deployment.store.runs.request(agent, "request")
    return _wait_for_run(deployment, run) if wait else run


def _learn_prompt(deployment: Deployment, agent: str, wait: bool) -> Run:
    from _pawl_store import prompt_queue

    if not deployment.is_served:
        raise PawlError("Pawl is not running, and it is the gateway that learns prompts; start it with `pawl up`")
    run = deployment.store.runs.request(prompt_queue(agent), "request")
    if wait:
        click.echo("Trying edits of the prompt on rated requests.", err=True)
    while wait and not run.finished:
        if not deployment.is_served:
            raise PawlError("Pawl has stopped. The run is still queued")
        time.sleep(_POLL_SECONDS)
        run = deployment.store.runs.get(run.id) or run
    return run


def _is_running(deployment: Deployment, agent: str) -> bool:
    return deployment.is_served or bool(deployment.store.learners.of(agent))


def _wait_for_run(deployment: Deployment, run: Run) -> Run:
    """Shows progress until the run ends. With no gateway to probe a version, it returns once there is one."""
    from _pawl_control.status import learner_state

    message = None
    while run.status in ("queued", "running") and (deployment.is_served or not run.version):
        if not _is_running(deployment, run.agent):
            raise PawlError(f"{_NOT_RUNNING}. The run is still queued")
        state = learner_state(deployment.config, deployment.store, run.agent)
        # Progress is shown in tenths, so that a log gets a few lines and not hundreds.
        line = state["summary"] + (f" ({int(10 * state['progress'])}0%)" if (state["progress"] or 0) >= 0.1 else "")
        if line != message and state["state"] != "waiting":
            click.echo(message := line, err=True)
        time.sleep(_POLL_SECONDS)
        run = deployment.store.runs.get(run.id) or run
    return run
