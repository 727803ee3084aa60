"""Lets a long benchmark resume."""

import json
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from _pawl_core import Json

folder_option = click.option(
    "--folder", type=click.Path(file_okay=False, path_type=Path), help="Keep the run here, or resume it."
)


class Journal:
    """The figures of each finished stage, kept on disk so that a long run can resume."""

    def __init__(self, path: Path, settings: Json) -> None:
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() else {"settings": settings, "stages": {}}
        if saved["settings"] != settings:
            raise click.ClickException(f"{path.parent} holds a run with other settings: {saved['settings']}")
        self._saved = saved
        self.stages: dict[str, Json] = saved["stages"]

    async def stage(self, name: str, work: Callable[[], Awaitable[Json]]) -> Json:
        if name not in self.stages:
            started = time.monotonic()
            self.stages[name] = await work() | {"seconds": round(time.monotonic() - started, 1)}
            self._path.write_text(json.dumps(self._saved))
        click.echo(f"{name}: {self.stages[name]}", err=True)
        return self.stages[name]

    def total(self, figure: str) -> float:
        return sum(stage.get(figure, 0) for stage in self.stages.values())


@contextmanager
def workplace(folder: Path | None, settings: Json) -> Iterator[tuple[Path, Journal]]:
    """`folder`, or else a temporary one."""
    with nullcontext(folder) if folder else TemporaryDirectory(prefix="pawl-benchmark-") as location:
        home = Path(location).absolute()
        home.mkdir(parents=True, exist_ok=True)
        yield home, Journal(home / "journal.json", settings)
