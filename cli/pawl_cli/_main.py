"""The `pawl` command. A subcommand imports slow libraries only when it runs, so that `--help` is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from _pawl_core import PawlError
from pawl_cli._commands.clients import chat, mcp, sync_open_webui
from pawl_cli._commands.data import export, import_
from pawl_cli._commands.evaluation import evaluate
from pawl_cli._commands.freezing import freeze
from pawl_cli._commands.init import init
from pawl_cli._commands.keys import audit, keys
from pawl_cli._commands.lessons import lessons
from pawl_cli._commands.operations import backup, doctor, move_store, restore
from pawl_cli._commands.processes import engine, learn, serve, up, vllm_script
from pawl_cli._commands.ratings import forget, quarantine, raters, rule_changed
from pawl_cli._commands.report import report
from pawl_cli._commands.status import status
from pawl_cli._commands.tasks import tasks
from pawl_cli._commands.traffic import demo, simulate
from pawl_cli._commands.training import train
from pawl_cli._commands.versions import pause, pin, promote, resume, rollback, unpin, versions

_GROUPS = {
    "Run it": [init, up, train, demo, serve, learn, engine, vllm_script],
    "See how it is doing": [status, versions, report, evaluate, freeze, tasks, doctor, audit],
    "Talk to it": [chat, simulate, sync_open_webui, mcp],
    "Overrule the gate": [promote, rollback, pin, unpin, pause, resume, rule_changed, quarantine, raters, lessons],
    "Look after it": [keys, import_, export, forget, backup, restore, move_store],
}


class _ShortUsageError(click.ClickException):
    exit_code = click.UsageError.exit_code


@contextmanager
def _short_usage_errors() -> Iterator[None]:
    """Shows a usage error in one line. Click would print the usage, a hint and an empty line before it."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        message = " ".join(error.format_message().split())
        raise _ShortUsageError(message + "." * (message[-1] not in ".?)") + hint) from error


class _PawlGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:<15}", each.get_short_help_str(200)) for each in group])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _short_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _short_usage_errors():
                return super().invoke(ctx)
        except PawlError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers", "peft", "tokenizers", "safetensors", "accelerate", "trl"):
                raise
            advice = "install Pawl with its extra `learn`, as in pip install '.[learn]'"
            raise click.ClickException(f"this needs {error.name}; {advice}") from error
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_PawlGroup, commands=[command for group in _GROUPS.values() for command in group])
@click.version_option(package_name="pawl-gateway")
def main() -> None:
    """Serve an agent behind the OpenAI API, and train it on its users' thumbs.

    \b
    pawl init    write a commented config
    pawl up      serve, with a console to chat and rate in
    pawl status  see whether it is learning
    pawl chat    talk to the agent, and rate its replies
    pawl demo    watch an agent learn a house rule
    """
