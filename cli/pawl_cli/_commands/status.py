"""`pawl status`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pawl_cli._commands.sign_in import logins_needed
from pawl_cli._deployment import open_deployment
from pawl_cli._options import config_option, examples, json_option
from pawl_cli._output.text import as_line, local_time

_BLOCKS = "▁▂▃▄▅▆▇█"


@click.command(epilog=examples("status", "status --hours 24 --json"))
@config_option
@click.option("--agent", help="[default: all]")
@click.option("--hours", type=click.FloatRange(0, 24 * 366, min_open=True), help="[default: all, up to a week]")
@json_option
def status(config_file: Path | None, agent: str | None, hours: float | None, as_json: bool) -> None:
    """Say whether each agent is learning, and if not, why."""
    from _pawl_control.status import agent_status

    if hours is not None and not hours > 0:
        raise click.BadParameter("it is not a number.", param_hint="'--hours'")
    with open_deployment(config_file) as deployment:
        names = [deployment.agent(agent)] if agent else deployment.config.agents
        report = [agent_status(deployment.config, deployment.store, name, hours and hours * 3600) for name in names]
        is_up = deployment.is_served
    needed = logins_needed(deployment.config)
    for each in report:
        servers = deployment.config.agents[each["name"]].mcp_servers
        each["needs_login"] = {name: why for name, why in needed.items() if name in servers}
    if as_json:
        return click.echo(json.dumps([each | {"gateway_running": is_up} for each in report]))
    url = deployment.config.url
    click.echo(f"Pawl is running. The console is at {url}/console" if is_up else "No gateway is running.")
    for each in report:
        serving = "its teacher" if each["teacher_serves"] else each["outgoing"] or each["live"]
        click.secho(f"\n{each['name']} serves {serving}{' (pinned)' * each['pinned']}", bold=True)
        for label, text in _lines(each):
            click.echo(f"  {label:<10}{as_line(text)}")
    return None


def _lines(agent: dict[str, Any]) -> list[tuple[str, str]]:
    learner, periods = agent["learner"], agent["periods"]
    lines = [("Learning", agent["approval"]["summary"])]
    if agent["engine"]["summary"]:
        lines += [("Engine", agent["engine"]["summary"])]
    lines += [
        ("Tools", f"MCP server {name} is not connected; `pawl doctor` says why.") for name in agent["servers_down"]
    ]
    lines += [("Sign-in", f"MCP server {name}: {why}") for name, why in agent["needs_login"].items()]
    if canary := agent["canary"]:
        lines += [("Canary", canary["summary"])]
    if shadow := agent["shadow"]:
        lines += [("Shadow", f"{shadow['version']}: {shadow['standing']}.")]
    lines += [("Learner", learner["summary"] + (f" ({learner['progress']:.0%})" if learner["progress"] else ""))]
    if agent["model"]["summary"]:
        lines += [("Model", agent["model"]["summary"])]
    if learner["last_outcome"]:
        lines += [("Last run", f"{local_time(learner['last_ended'])}  {learner['last_outcome']}")]
    if agent["unlearned"]["summary"]:
        lines += [("Skipped", agent["unlearned"]["summary"])]
    if any(approvals := [each["approval"] for each in periods]):
        lines += [("Approval", f"{_sparkline([each and each['mean'] for each in approvals], 1)}  from 0 to 100%")]
    requests = [each["requests"] for each in periods]
    since = f"{sum(requests):,} request{'s' * (sum(requests) != 1)} since {local_time(periods[0]['start'])}"
    if failed := round(sum(each["requests"] * (each["failed_share"] or 0) for each in periods)):
        since += f"; {failed:,} failed"
    lines += [("Traffic", f"{_sparkline([count or None for count in requests], max(requests))}  {since}")]
    if timed := [each["seconds"] for each in periods if each["seconds"]]:
        latency = "lately {p50:.3g} s at the median, and {p95:.3g} s at the 95th percentile".format_map(timed[-1])
        lines += [("Latency", latency)]
    for number, each in enumerate(agent["decisions"][:3]):
        text = f"{local_time(each['created'])}  {each['version']}, {each['action'].replace('_', ' ')}: {each['reason']}"
        lines += [("" if number else "Changes", text)]
    return lines


def _sparkline(values: Sequence[float | None], top: float) -> str:
    return "".join("·" if value is None else _BLOCKS[round(value / top * (len(_BLOCKS) - 1))] for value in values)
