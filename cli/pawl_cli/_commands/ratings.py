"""The commands that say which data counts, and that erase it."""

import json
from pathlib import Path
from typing import Any

import click

from pawl_cli._deployment import open_deployment, parse_options
from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_cli._output.text import local_time, print_table

_UNKNOWN_USER = "The store holds nothing of that user's; names are matched exactly."
_everywhere_option = click.option(
    "--everywhere", is_flag=True, help="Mean every user of this name, within any --agent or --key that is given."
)


@click.command(epilog=examples("quarantine", 'quarantine --since 2h --until now --tool refund --reason "bad prices"'))
@config_option
@agent_option
@click.option("--since", metavar="TIME", help='Such as "2031-05-17 14:00", in local time, or "2h" for that long ago.')
@click.option("--until", metavar="TIME", help='Likewise, or "now". Without it, ratings to come are covered too.')
@click.option("--tool", help="Replies that called this tool.")
@click.option("--key", help="The key's name: one from `pawl keys`, or client, admin or anonymous.")
@click.option("--revision")
@click.option("--reason", help="A note to keep with it.")
@click.option("--lift", metavar="ID", help="End a quarantine, and learn from its ratings again.")
@json_option
def quarantine(
    config_file: Path | None, agent: str | None, lift: str | None, as_json: bool, **conditions: str | None
) -> None:
    """Keep the ratings that meet all of the conditions out of learning and decisions. With none, list quarantines.

    What a version has already learned stays in it, until you roll it back.
    """
    from _pawl_control.release import AddQuarantine, lift_quarantine

    adds = any(value is not None for value in conditions.values())
    if adds and lift:
        raise click.UsageError("--lift takes no conditions.")
    with open_deployment(config_file, audited=adds or bool(lift)) as deployment:
        agent = deployment.agent(agent)
        if lift:
            count = lift_quarantine(deployment.store, agent, lift)
            message = f"Lifted. Rated interactions that are new to the learner again: {count}."
            return click.echo(json.dumps({"id": lift, "interactions": count}) if as_json else message)
        if adds:
            made = parse_options(AddQuarantine, **conditions).execute(deployment.store, agent)
            message = f"Made the quarantine {made['id']}. Rated interactions in it so far: {made['interactions']}."
            if not made["interactions"]:
                message += f" If that is a mistake: {deployment.lift_command(agent, made['id'])}"
            return click.echo(json.dumps(made) if as_json else message)
        rules = [vars(each) for each in deployment.store.quarantines.of(agent)]
    if as_json or not rules:
        return click.echo(json.dumps(rules) if as_json else f"{agent} has no quarantines.")
    labels = {name: name.replace("_", " ") for name in ("since", "until", "rated_before", "tool", "key", "revision")}
    rows = []
    for rule in rules:
        shown = rule | {key: local_time(rule[key]) for key in ("since", "until", "rated_before") if rule[key]}
        covers = [f"{label} {shown[key]}" for key, label in (labels | {"version": "taught to"}).items() if shown[key]]
        rows.append((rule["id"], ", ".join(covers), rule["reason"] or ""))
    return print_table(("id", "covers", "why"), rows)


@click.command("rule-changed", epilog=examples("rule-changed", 'rule-changed --tool refund --at "2031-05-17 14:00"'))
@config_option
@agent_option
@click.option("--at", "rated_before", metavar="TIME", default="now", show_default=True, help="When it changed.")
@click.option("--tool", help="Only the ratings of replies that called this tool.")
@click.option("--reason", default="the rule changed", help="A note to keep with it.")
@json_option
def rule_changed(config_file: Path | None, agent: str | None, as_json: bool, **conditions: str | None) -> None:
    """Say that what was right is so no longer. Earlier ratings, and their lessons, are set aside.

    The live version keeps what it has learned, until newer ratings teach it otherwise.
    """
    from _pawl_control.release import AddQuarantine

    with open_deployment(config_file, audited=True) as deployment:
        made = parse_options(AddQuarantine, **conditions).execute(deployment.store, agent := deployment.agent(agent))
        undo = deployment.lift_command(agent, made["id"])
    message = f"Rated interactions that are set aside: {made['interactions']}. To undo that: {undo}"
    click.echo(json.dumps(made) if as_json else message)


@click.command(epilog=examples("raters", "raters --user u-17 --trust", "raters --agent shop --user 42 --block"))
@config_option
@click.option("--agent", help="Whose raters to list. With a mark, holds it to this agent.")
@click.option("--user", help="The rater to mark.")
@click.option("--key", help="The name of a key to mark. With --user, holds the mark to that key.")
@_everywhere_option
@click.option("--trust", "trusted", is_flag=True, help="Never cap or doubt their ratings.")
@click.option("--block", "blocked", is_flag=True, help="Leave their ratings out.")
@click.option("--clear", "normal", is_flag=True, help="Undo either.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="Raters in the table.")
@json_option
def raters(
    config_file: Path | None,
    agent: str | None,
    user: str | None,
    key: str | None,
    everywhere: bool,
    limit: int,
    as_json: bool,
    **marks: bool,
) -> None:
    """List the raters, the least believed first, or mark one."""
    from _pawl_control.release import MarkRater
    from _pawl_control.status import rater_report

    standings = [standing for standing, given in marks.items() if given]
    if len(standings) != bool(user or key):
        raise click.UsageError("To mark a rater, give --user or --key, and one of --trust, --block and --clear.")
    with open_deployment(config_file, audited=bool(standings)) as deployment:
        for standing in standings:
            command = parse_options(
                MarkRater, user=user, key=key, agent=agent, everywhere=everywhere, standing=standing
            )
            command.execute(deployment.config, deployment.store)
            message = f"The {'user' if user else 'key'} {command.user or key!r} is now {standing}"
            message += f" for {agent or 'every agent'}"
            message += f", under {f'the key {key}' if key else 'every key'}." if user else "."
            message += (
                f" {_UNKNOWN_USER}" if command.user and not deployment.store.raters.is_known(command.user) else ""
            )
            return click.echo(command.model_dump_json(exclude_defaults=True) if as_json else message)
        report = rater_report(deployment.store, deployment.agent(agent))
    if as_json:
        return click.echo(json.dumps(report))
    if report["standings"]:
        print_table(("marked", "name", "as", "agent", "key"), list(map(_mark_row, report["standings"])))
    if judges := report["judges"]:
        print_table(("judge", "compared", "agreement", "trusted", "calls today"), list(map(_judge_row, judges)))
    rows = [(r["user"] or "(unnamed)", r["key"], r["ratings"], f"{r['weight']:.2f}") for r in report["agreement"]]
    if not rows:
        return click.echo("No rater has been weighed yet. Each run does that.")
    return print_table(("user", "key", "ratings", "weight"), rows[:limit])


def _mark_row(mark: dict[str, Any]) -> tuple[object, ...]:
    return mark["kind"], mark["name"], mark["standing"], mark.get("agent", "all"), mark.get("key", "all")


def _judge_row(judge: dict[str, Any]) -> tuple[object, ...]:
    agreement = "not yet known" if judge["agreement"] is None else f"{judge['agreement']:.2f}"
    return judge["name"], judge["compared"], agreement, "yes" if judge["trusted"] else "no", judge["calls_today"]


@click.command(epilog=examples("forget --user u-17", "forget --user 42 --agent shop --now"))
@config_option
@click.option("--user", help="Erase their conversations, and their ratings of anyone's.")
@click.option("--agent", help="Only the user of this agent.")
@click.option("--key", help="Only the user under the key of this name.")
@_everywhere_option
@click.option("--interaction", metavar="ID", help="Erase it, and the rest of its conversation from there on.")
@click.option(
    "--now", is_flag=True, help="Stop serving the versions that learned from it, without waiting for new ones."
)
@json_option
def forget(config_file: Path | None, user: str | None, now: bool, as_json: bool, **more: Any) -> None:
    """Erase a user's data from the store at once, and from the weights within privacy.erase_within."""
    from _pawl_control import ErasureManager
    from _pawl_control.release import Forget

    command = parse_options(Forget, user=user, now=now, **more)
    with open_deployment(config_file, audited=True) as deployment:
        config, store = deployment.config, deployment.store
        receipt = command.execute(config, store, ErasureManager(config, store))
        deployment.wait_until_unserved(store.registry.erased_adapters())
    if as_json:
        return click.echo(json.dumps(receipt))
    erased = "Erased. Interactions: {interactions}. Ratings: {ratings}.".format_map(receipt)
    click.echo(_UNKNOWN_USER if user and not (receipt["interactions"] or receipt["ratings"]) else erased)
    if "left" in receipt:
        click.echo(receipt["left"])
    if not (names := ", ".join(receipt["versions"])):
        return click.echo("No version has learned from erased data.")
    subject = "Versions that descend from this or an earlier erasure"
    if now:
        return click.echo(f"{subject} are deleted, and will be trained again: {names}.")
    return click.echo(f"{subject} will be replaced and deleted by {local_time(receipt['deleted_by'])}: {names}.")
