"""`pawl import` and `pawl export`."""

import json
import logging
import sys
from pathlib import Path

import click

from pawl_cli._deployment import open_deployment
from pawl_cli._options import agent_option, config_option, examples, json_option
from pawl_cli._output.progress import progress_bar
from pawl_cli._output.text import as_line

_OUTCOMES = {
    "added": "added",
    "updated": "updated",
    "unchanged": "already there",
    "erased": "erased or expired before",
    "expired": "older than privacy.retention",
    "bad": "bad",
}


@click.command(
    "import",
    epilog=examples(
        "import logs.jsonl",
        "import fine-tuning.jsonl --approve",
        "import chats.csv --column response=Bot --column rating=Stars --scale 1 5",
    ),
)
@click.argument("file", type=click.Path(path_type=Path))
@config_option
@agent_option
@click.option("--format", "kind", type=click.Choice(["jsonl", "csv"]), help="[default: by the file's ending]")
@click.option("--approve", is_flag=True, help="Give unrated rows a thumbs-up, as for a fine-tuning file.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD=NAME",
    help="Read a field from this column or key; with no NAME, not at all.",
)
@click.option("--scale", type=(float, float), metavar="WORST BEST", help="The range of ratings that are numbers.")
@click.option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y. [default: year first, or Unix time]")
@json_option
def import_(
    file: Path,
    config_file: Path | None,
    agent: str | None,
    kind: str | None,
    approve: bool,
    columns: tuple[str, ...],
    scale: tuple[float, float] | None,
    date_format: str | None,
    as_json: bool,
) -> None:
    """Add logged conversations, and any ratings of them, from a JSON, JSONL or CSV file.

    A row that is already there is not added again. A bad row is reported and passed over, and the exit status is then
    1. A row may have 4,000,000 characters and 500 messages.
    """

    from _pawl_dataio.importing import ColumnNames, InputFile, RowReader, import_rows

    if not all("=" in each for each in columns):
        raise click.UsageError("--column takes FIELD=NAME, such as response=Bot.")
    if scale and scale[0] == scale[1]:
        raise click.UsageError("--scale takes two different numbers.")
    names = ColumnNames({field: name for field, _, name in (each.partition("=") for each in columns)})
    reader = RowReader(InputFile(file, kind, names), scale, date_format)

    def on_bad_row(line: int, cause: str) -> None:
        click.echo(as_line(f"{file}, line {line}: {cause}"), err=True)

    logging.disable(logging.WARNING)  # The error says what an MCP server's warning would.
    click.get_current_context().call_on_close(lambda: logging.disable(logging.NOTSET))
    with (
        open_deployment(config_file, audited=True, may_create=True) as deployment,
        progress_bar("Importing") as advance,
    ):
        config, store, agent = deployment.config, deployment.store, deployment.agent(agent)
        report = vars(import_rows(config, store, agent, reader, on_bad_row, approve=approve, advance=advance))
    if as_json:
        click.echo(json.dumps({"agent": agent} | report))
    else:
        counts = (
            f"{report[outcome]} {words}"
            for outcome, words in _OUTCOMES.items()
            if report[outcome] or outcome == "added"
        )
        click.echo(f"Rows for {agent}: {', '.join(counts)}.")
        if report["unrated"]:
            click.echo(f"Unrated, and so not learned from yet: {report['unrated']}. --approve gives them a thumbs-up.")
        if report["unread"]:
            click.echo(as_line(f"Not read: {', '.join(report['unread'])}. --column reads one as a field."))
    if report["bad"]:
        sys.exit(1)


@click.command(
    epilog=examples(
        "export --format sft approved.jsonl",
        "export --format csv log.csv",
        "export --format adapter --version v3 support-v3",
    )
)
@click.argument("path", type=click.Path(path_type=Path))
@config_option
@agent_option
@click.option(
    "--format",
    "kind",
    type=click.Choice(["sft", "dpo", "kto", "csv", "adapter"]),
    required=True,
    help="JSONL for one of TRL's trainers, the log as a table, or a PEFT folder.",
)
@click.option("--version", help="Whose adapter. [default: the live one]")
@click.option("--force", is_flag=True, help="Replace what is at PATH.")
@click.option("--unmasked", is_flag=True, help="Keep secrets and personal details that the privacy filter finds.")
@json_option
def export(
    path: Path,
    config_file: Path | None,
    agent: str | None,
    kind: str,
    version: str | None,
    force: bool,
    unmasked: bool,
    as_json: bool,
) -> None:
    """Write an agent's data, or one of its adapters, to PATH.

    What opted out, or is blocked or quarantined, is left out.
    """
    from _pawl_dataio.exporting import export_adapter, export_data

    if version and kind != "adapter":
        raise click.UsageError("--version goes with --format adapter.")
    with open_deployment(config_file, audited=True) as deployment:
        agent, version = deployment.agent_and_version(agent, version)
        config, store = deployment.config, deployment.store
        if kind == "adapter":
            result = export_adapter(config, store, agent, version, path, force=force)
            lines = [f"Wrote {agent}@{result['version']} to {path}: rank {result['rank']}, for {result['base_model']}."]
        else:
            with progress_bar("Exporting") as advance:
                result = export_data(
                    config, store, agent, kind, path, force=force, masked=not unmasked, advance=advance
                )
            lines = [f"Wrote {result['rows']} row{'s' * (result['rows'] != 1)} to {path}."]
            lines += [f"Interactions left out, since {why}: {count}." for why, count in result["left_out"].items()]
    result = {"agent": agent, "format": kind, "path": str(path)} | result
    click.echo(json.dumps(result) if as_json else "\n".join(lines))
