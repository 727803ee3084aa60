"""Prints a benchmark's figures, and measures memory."""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Self

import click
import psutil
from rich.console import Console
from rich.table import Table

from _pawl_core import Json

json_option = click.option("--json", "as_json", is_flag=True, help="End with the figures as one line of JSON.")


def report(title: str, figures: Json, as_json: bool) -> None:
    table = Table(title, "")
    for name, value in figures.items():
        table.add_row(name, f"{value:.4g}" if isinstance(value, float) else str(value))
    Console(markup=False).print(table)
    if as_json:
        print(json.dumps(figures))


class PeakMemory:
    """The most that some processes and their children held resident at once, sampled five times a second."""

    def __init__(self, pids: Iterable[int]) -> None:
        self.gib = 0.0
        self._roots = self._family = [psutil.Process(pid) for pid in pids]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        samples = count()
        while not self._done.wait(0.2):
            with suppress(psutil.NoSuchProcess):
                # Finding children reads every process on the machine, which would slow what is being measured.
                if next(samples) % 50 == 0:
                    self._family = [each for root in self._roots for each in (root, *root.children(recursive=True))]
                self.gib = max(self.gib, sum(member.memory_info().rss for member in self._family) / 2**30)
