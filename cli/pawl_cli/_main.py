"""The `pawl` command. Each subcommand imports what it needs when it runs, so that help is quick."""

from typing import Any

import click

from pawl_cli._bridge import mcp
from pawl_cli._clients import chat, sync_open_webui
from pawl_cli._data import export, import_
from pawl_cli._evaluation import evaluate
from pawl_cli._keys import audit, keys
from pawl_cli._lessons import lessons
from pawl_cli._operations import backup, doctor, move_store, restore
from pawl_cli._processes import engine, learn, serve, up
from pawl_cli._ratings import forget, quarantine, raters
from pawl_cli._traffic import demo, simulate
from pawl_cli._versions import pause, pin, promote, resume, rollback, unpin, versions
from pawl_core._errors import PawlError


class _Pawl(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PawlError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers", "peft", "tokenizers", "safetensors", "accelerate", "trl"):
                raise
            raise click.ClickException(f"this needs {error.name}; install Pawl with its extra `learn`") from error
        except KeyboardInterrupt:
            ctx.exit(130)


_RUNNING = [up, serve, learn, engine, demo, simulate, evaluate, doctor, move_store, backup, restore]
_CONNECTING = [chat, sync_open_webui, mcp, import_, export, keys, audit]
_CONTROLLING = [versions, promote, rollback, pin, unpin, pause, resume, quarantine, raters, lessons, forget]


@click.group(cls=_Pawl, commands=_RUNNING + _CONNECTING + _CONTROLLING)
@click.version_option(package_name="pawl-gateway")
def main() -> None:
    """Serve an agent behind the OpenAI API, and train it on its users' thumbs.

    \b
    pawl up      serve, and print a snippet to paste
    pawl chat    talk to the agent, and rate its replies
    pawl demo    watch an agent learn a house rule
    """
