"""A bar on standard error, for work that can take long. It leaves nothing behind, and nothing in a pipe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(name: str, total: int | None = None, *, counts: bool = True) -> Iterator[Callable[[], None]]:
    """Yields what to call after each item."""
    console = Console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), *[MofNCompleteColumn()] * counts]
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(name, total=total))
