"""`pawl init`."""

from pathlib import Path

import click

from _pawl_core import PawlError
from pawl_cli._options import config_option, examples


@click.command(epilog=examples("init", "init --config shop/pawl.toml"))
@config_option
def init(config_file: Path | None) -> None:
    """Write a commented pawl.toml, and an empty mcp.json if there is none. Nothing is overwritten."""
    path = config_file or Path("pawl.toml")
    if path.exists():
        raise PawlError(f"{path} is there already; edit it, or name another file with --config")
    files = {path: Path(__file__).with_name("starter.toml").read_text()}
    if not (servers := path.with_name("mcp.json")).exists():
        files[servers] = '{\n  "mcpServers": {}\n}\n'
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_text(text)
    except OSError as error:
        raise PawlError(f"cannot write {path}: {error.strerror}") from error
    click.echo(f"Wrote {' and '.join(map(str, files))}. Next: pawl up{f' --config {path}' * bool(config_file)}")
