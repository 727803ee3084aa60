"""The commands that look after a deployment."""

import sys
from pathlib import Path

import click

from pawl_cli._options import config_option
from pawl_core._errors import PawlError

_COLOURS = {"ok": "green", "failed": "red", "skipped": "yellow"}


@click.command()
@config_option
def doctor(config_file: Path | None) -> None:
    """Check the store, the MCP servers, the environments and each engine, and say how to fix what fails."""
    import asyncio
    import logging

    from pawl_cli._doctor import examine
    from pawl_core._config import load_config

    async def report() -> int:
        failures, heading = 0, None
        async for subject, finding in examine(load_config(config_file)):
            if subject != heading:
                click.secho(heading := subject, bold=True)
            status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status])
            click.echo(f"  {status} {finding.check}{': ' * bool(finding.detail)}{finding.detail}")
            failures += finding.status == "failed"
        return failures

    logging.disable(logging.WARNING)  # The findings say the same, once.
    click.get_current_context().call_on_close(lambda: logging.disable(logging.NOTSET))
    if asyncio.run(report()):
        sys.exit(1)


@click.command()
@config_option
def move_store(config_file: Path | None) -> None:
    """Copy the SQLite store in data_dir into the empty Postgres database at store.url.

    Stop Pawl first. The SQLite file stays as it is, and so do the adapters.
    """
    from pawl_core._config import load_config
    from pawl_core._store.move import move_to_postgres

    config = load_config(config_file)
    if not config.store.url:
        raise PawlError("store.url: set it to the Postgres database to move into")
    counts = move_to_postgres(Path(config.data_dir), config.store.url)
    moved = ", ".join(f"{table}: {counts[table]}" for table in ("interactions", "feedback", "versions"))
    click.echo(f"Moved to Postgres ({moved}).")
