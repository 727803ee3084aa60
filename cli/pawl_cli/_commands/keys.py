"""`pawl keys` and `pawl audit`."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from pawl_cli._deployment import open_deployment, parse_options
from pawl_cli._options import config_option, examples, json_option
from pawl_cli._output.text import local_time, print_table

_name_argument = click.argument("name")


@click.group(invoke_without_command=True, epilog=examples("keys", "keys create ops --role admin", "keys revoke shop"))
@config_option
@json_option
@click.pass_context
def keys(context: click.Context, config_file: Path | None, as_json: bool) -> None:
    """List, create, rotate and revoke API keys."""
    if context.invoked_subcommand is None:
        context.invoke(list_keys, config_file=config_file, as_json=as_json)
    else:
        context.default_map = {context.invoked_subcommand: {"config_file": config_file, "as_json": as_json}}


@keys.command("list", epilog=examples("keys list --json"))
@config_option
@json_option
def list_keys(config_file: Path | None, as_json: bool) -> None:
    """List the stored keys."""
    from _pawl_control import describe_keys

    with open_deployment(config_file) as deployment:
        found = describe_keys(deployment.store)
    if as_json or not found:
        return click.echo(json.dumps(found) if as_json else "No key is stored. `pawl keys create NAME` makes one.")
    return print_table(("name", "role", "agents", "requests a minute", "tokens today", "state"), list(map(_row, found)))


@keys.command(
    epilog=examples(
        "keys create shop --agent support --requests-per-minute 600", "keys create ops --role admin --expires-in 90d"
    )
)
@_name_argument
@config_option
@click.option("--role", type=click.Choice(["client", "reader", "admin"]), default="client", show_default=True)
@click.option("--agent", "agents", multiple=True, help="Only for this agent. Repeat it for more. [default: all]")
@click.option("--requests-per-minute", type=click.IntRange(1))
@click.option("--tokens-per-day", type=click.IntRange(1), help="Prompts and replies together, by the day in UTC.")
@click.option("--expires-in", metavar="INTERVAL", help='Such as "90d".')
@json_option
def create(config_file: Path | None, as_json: bool, **fields: Any) -> None:
    """Make a key, and print its secret, this once. From the first key on, every request needs one."""
    from _pawl_control import CreateKey

    command = parse_options(CreateKey, **fields)
    # A gateway that is open to other machines needs a key before its first start, so there may be no store yet.
    has_config = bool(config_file) or Path("pawl.toml").exists()
    with open_deployment(config_file, audited=True, may_create=has_config) as deployment:
        is_first = not deployment.store.keys.exist()
        _show_secret(command.execute(deployment.config, deployment.store), as_json)
    if is_first and not as_json:
        click.echo("Every request now needs a key. Pawl's own commands read PAWL_API_KEY and PAWL_ADMIN_KEY.", err=True)
        if command.role != "admin":
            click.echo("For the console and /admin, make one more: pawl keys create ops --role admin", err=True)


@keys.command(epilog=examples("keys rotate shop"))
@_name_argument
@config_option
@json_option
def rotate(name: str, config_file: Path | None, as_json: bool) -> None:
    """Give a key a new secret, even if it was revoked. It keeps its interactions and limits.

    The old secret stops working, and so do the feedback tokens that were made with it.
    """
    from _pawl_control import rotate_key

    with open_deployment(config_file, audited=True) as deployment:
        _show_secret(rotate_key(deployment.store, name), as_json)


@keys.command(epilog=examples("keys revoke shop"))
@_name_argument
@config_option
@json_option
def revoke(name: str, config_file: Path | None, as_json: bool) -> None:
    """Stop a key and its feedback tokens, on every gateway. Replies under way finish."""
    from _pawl_control import revoke_key

    with open_deployment(config_file, audited=True) as deployment:
        key = revoke_key(deployment.store, name)
    click.echo(json.dumps(key) if as_json else f"Revoked {name}. Its ratings count until `pawl raters --block`.")


@click.command(epilog=examples("audit --limit 10"))
@config_option
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@json_option
def audit(config_file: Path | None, limit: int, as_json: bool) -> None:
    """List the orders that operators gave, by command or by route, the newest first."""

    with open_deployment(config_file) as deployment:
        entries = deployment.store.audit.newest(limit)
    if as_json or not entries:
        return click.echo(json.dumps(entries) if as_json else "No order has been given yet.")
    rows = [
        (local_time(each["created"]), each["actor"], each["action"], _pairs(each["fields"]), each["outcome"] or "begun")
        for each in entries
    ]
    return print_table(("when", "who", "order", "with", "outcome"), rows)


def _pairs(fields: dict[str, Any]) -> str:
    shown = {name: " ".join(map(str, value)) if isinstance(value, list) else value for name, value in fields.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def _row(key: dict[str, Any]) -> tuple[object, ...]:
    tokens = f"{key['tokens_today']}" + (f" of {key['tokens_per_day']}" if key["tokens_per_day"] else "")
    limit = key["requests_per_minute"] or "any"
    expires = key["state"] == "active" and key["expires"]
    until = f" until {datetime.fromtimestamp(expires).date()}" if expires else ""
    return key["name"], key["role"], ", ".join(key["agents"]) or "all", limit, tokens, key["state"] + until


def _show_secret(key: dict[str, Any], as_json: bool) -> None:
    """The secret alone goes to standard output, for `KEY=$(pawl keys create NAME)`."""
    click.echo(json.dumps(key) if as_json else key["secret"])
    if not as_json:
        click.echo(f"That is the secret of {key['name']} ({key['role']}). It cannot be shown again.", err=True)
