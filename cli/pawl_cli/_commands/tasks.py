"""`pawl tasks`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from _pawl_core import PawlError
from pawl_cli._deployment import open_deployment
from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_cli._output.text import as_line

if TYPE_CHECKING:
    from _pawl_store import WrittenTask


@click.command(epilog=examples("tasks", "tasks --forget task_3fa9c2d41b07", "tasks --more-like chatcmpl-…"))
@config_option
@agent_option
@click.option("--forget", metavar="ID", help='Delete one, or with "all" every one.')
@click.option("--more-like", "ids", metavar="ID", multiple=True, help="Practise this interaction, and write more.")
@json_option
def tasks(config_file: Path | None, agent: str | None, forget: str | None, ids: tuple[str, ...], as_json: bool) -> None:
    """List the tasks that a model wrote for an agent to practise, delete one, or ask for more."""
    from pawl_environments._tasks import Setting

    if forget and ids:
        raise click.UsageError("Give only one of --forget and --more-like.")
    with open_deployment(config_file, audited=bool(forget or ids)) as deployment:
        agent, own_work = deployment.agent(agent), deployment.store.own_work
        is_on = (practice := deployment.config.agents[agent].practice) and practice.own_work
        setting = f"Set `own_work = true` in [agents.{agent}.practice], and run `pawl train`."
        advice = "`pawl train` writes some, and says why if it keeps none." if is_on else setting
        if forget:
            if not (count := own_work.forget(agent, None if forget == "all" else forget)):
                raise PawlError(f"{agent} has no written task {forget!r}")
            return click.echo(json.dumps({"deleted": count}) if as_json else f"Deleted {count:,}.")
        if ids:
            if not is_on:
                raise PawlError(f"{agent} does not practise its own work. {advice}")
            if not (count := own_work.mark(agent, ids)):
                raise PawlError(f"{agent} has no such interaction, or it failed or opted out of training")
            return click.echo(json.dumps({"marked": count}) if as_json else f"Marked {count:,} for the next run.")
        found, own = own_work.tasks(agent), Setting.of_agent(deployment.config, deployment.store, agent)
    if as_json:
        return click.echo(json.dumps([vars(task) | {"model_labelled": True} for task in found]))
    if not found:
        return click.echo(f"{agent} has no written tasks. {advice}")
    for task in sorted(found, key=lambda each: each.tool):
        click.echo("\n  ".join(map(as_line, _described(task, own.lacking(task)))))
    tools = ", ".join(f"{count} for {tool}" for tool, count in Counter(task.tool for task in found).most_common())
    writers = " and ".join(sorted({task.writer for task in found}))
    return click.echo(f"\n{as_line(f'{len(found):,} in all, labelled by {writers}: {tools}.')}")


def _described(task: "WrittenTask", lacking: list[str]) -> list[str]:
    passed = f"passed {task.passes} of {task.attempts}" if task.attempts else "not practised yet"
    call = f"{task.tool} {json.dumps(task.arguments, ensure_ascii=False)}"
    missing = f"the {' and '.join(lacking) or 'value'}"
    return [
        f"{task.id}, {'kept for testing' if task.split == 'test' else passed}",
        task.request,
        f"Should ask for {missing} that {task.tool} needs" if task.incomplete else f"Should call {call}",
    ]
