"""`pawl lessons`."""

import json
from pathlib import Path

import click

from pawl_cli._deployment import open_deployment, parse_options
from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_cli._output.text import print_table


@click.command(
    epilog=examples("lessons", 'lessons --add --text "Never promise a date."', "lessons --forget lesson_3fa9c2d41b07")
)
@config_option
@agent_option
@click.option("--add", "adds", is_flag=True, help="Write a new one, with --text.")
@click.option("--edit", metavar="ID", help="Reword one, with --text. It then never retires.")
@click.option("--forget", metavar="ID", help="Delete one, from the prompts in the log too.")
@click.option("--text", help="What it says.")
@click.option("--request", help="Show it only with requests like this one.")
@json_option
def lessons(
    config_file: Path | None,
    agent: str | None,
    adds: bool,
    edit: str | None,
    forget: str | None,
    as_json: bool,
    **fields: str | None,
) -> None:
    """List the lessons that go into an agent's prompts until its weights have learned them, or change one."""
    from _pawl_control.lessons import WriteLesson, describe_lessons, find_lesson, write_pending

    if sum(map(bool, (adds, edit, forget))) > 1:
        raise click.UsageError("Give only one of --add, --edit and --forget.")
    if bool(adds or edit) != (fields["text"] is not None) or (fields["request"] and not (adds or edit)):
        raise click.UsageError("--add and --edit need --text, and only they take --text and --request.")
    with open_deployment(config_file, audited=bool(adds or edit or forget)) as deployment:
        agent, store = deployment.agent(agent), deployment.store
        if forget:
            store.lessons.forget(find_lesson(store, agent, forget))
            return click.echo(json.dumps({"id": forget, "deleted": True}) if as_json else f"Forgot {forget}.")
        if adds or edit:
            command = parse_options(WriteLesson, **fields)
            lesson = command.edit(store, agent, edit) if edit else command.add(store, agent)
            return click.echo(json.dumps(vars(lesson)) if as_json else f"Saved {lesson.id}.")
        write_pending(deployment.config, store)
        found = describe_lessons(deployment.config, store, agent)
    if as_json or not found:
        advice = "They come from --add, and from what raters post once they are trusted (`pawl raters --trust`)."
        return click.echo(json.dumps(found) if as_json else f"{agent} has no lessons. {advice}")
    rows = [
        (each["id"], ": ".join(filter(None, (each["state"], each["reason"]))), each["request"] or "(all)", each["text"])
        for each in found
    ]
    return print_table(("id", "state", "for requests like", "lesson"), rows)
