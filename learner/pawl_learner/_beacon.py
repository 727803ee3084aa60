"""Tells the store that this learner is running, and what it is doing."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pawl_core._errors import PawlError
from pawl_core._store.learners import Learners, Occupation

_SECONDS = 0.5
# Without a sign of life for this long, it counts as gone.
_PRESENCE_SECONDS = 15


class Beacon:
    def __init__(self, learners: Learners, agents: list[str]) -> None:
        self._learners = learners
        self._occupation = Occupation(secrets.token_hex(8), agents)

    def expect(self, due: float) -> None:
        self._occupation = replace(self._occupation, due=due if due < float("inf") else None)

    def take(self, run: str | None) -> None:
        self._occupation = replace(self._occupation, run=run, activity="starting a run", progress=None)

    def report(self, activity: str, progress: float | None = None) -> None:
        """`activity` completes "The learner is"."""
        self._occupation = replace(self._occupation, activity=activity, progress=progress)

    @contextmanager
    def shining(self) -> Iterator[None]:
        done = threading.Event()

        def announce() -> None:
            said, repeat_at = None, 0.0
            while not done.is_set():
                if (occupation := self._occupation) != said or time.monotonic() > repeat_at:
                    with suppress(PawlError):  # The daemon reports an outage.
                        self._learners.announce(occupation, _PRESENCE_SECONDS)
                        said, repeat_at = occupation, time.monotonic() + _PRESENCE_SECONDS / 3
                done.wait(_SECONDS)

        announcing = threading.Thread(target=announce, daemon=True)
        announcing.start()
        try:
            yield
        finally:
            done.set()
            announcing.join()
            with suppress(PawlError):
                self._learners.leave(self._occupation.id)
