"""Options that several commands take."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The config file. [default: pawl.toml, if there is one]",
)
agent_option = click.option("--agent", help="[default: the only one]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


def examples(*commands: str) -> str:
    """The end of a command's help. Click leaves the lines after a backspace as they are."""
    return "\n".join(["\b", "Examples:", *(f"  pawl {command}" for command in commands)])
