"""A progress bar on standard error. It is cleared at the end, and is not drawn in a pipe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(name: str, total: int | None = None, *, counts: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each item."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), *[MofNCompleteColumn()] * counts]
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(name, total=total))
