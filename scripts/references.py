"""Writes the config and command references: `python -m scripts.references`. A test fails while they are stale."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
import orjson
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from _pawl_core.config import Config
from pawl_cli._main import main

DOCS = Path(__file__).parents[1] / "docs"

_MARK = "<!-- What follows is written by `python -m scripts.references`. -->\n"


def pages() -> dict[Path, str]:
    """Each keeps what stands above its mark."""
    table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *_rows(Config, "")])
    made = {"configuration.md": table, "commands.md": "\n\n".join(_helps(main, None))}
    return {
        DOCS / name: f"{(DOCS / name).read_text().partition(_MARK)[0]}{_MARK}\n{text}\n" for name, text in made.items()
    }


def _rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    meanings = _meanings(section)
    for key, field in section.model_fields.items():
        if key in meanings:
            yield f"| `{prefix}{key}` | {_default(field)} | {meanings[key]}{_choices(field, meanings[key])} |"
            continue
        inner = [kind for kind in (field.annotation, *get_args(field.annotation)) if hasattr(kind, "model_fields")]
        if not inner:
            raise LookupError(f"{prefix}{key} needs a docstring under it")
        yield from _rows(inner[0], f"{prefix}{key}{'.NAME' * (get_origin(field.annotation) is dict)}.")  # type: ignore[arg-type, unused-ignore]


def _meanings(section: type[BaseModel]) -> dict[str, str]:
    """Pydantic can read these too, but would then do it at every start."""
    meanings = {}
    for each in section.__mro__[: section.__mro__.index(BaseModel)]:
        for pair in pairwise(ast.parse(inspect.getsource(each)).body[0].body):  # type: ignore[attr-defined]
            match pair:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(value=ast.Constant(value=str(text))):
                    meanings[key] = " ".join(text.split())
    return meanings


def _choices(field: FieldInfo, meaning: str) -> str:
    """Lists the values that a key takes, alone or in a list, unless its docstring quotes any."""
    kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    values = ", ".join(f'`"{value}"`' for kind in kinds for value in get_args(kind))
    return f" Values: {values}." if values and '`"' not in meaning else ""


def _default(field: FieldInfo) -> str:
    return (
        "required"
        if field.is_required()
        else "unset"
        if field.default is None
        else f"`{orjson.dumps(field.default).decode()}`"
    )


def _helps(command: click.Command, parent: click.Context | None) -> Iterator[str]:
    context = click.Context(command, parent, info_name=command.name if parent else "pawl", terminal_width=110)
    yield f"### {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    for _, each in sorted(getattr(command, "commands", {}).items()):
        yield from _helps(each, context)


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
