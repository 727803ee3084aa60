"""Tells the store that this learner is running, and what it is doing, while its own thread is busy."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from _pawl_core import PawlError
from _pawl_store import LearnerPresence, Learners


@contextmanager
def heartbeat(beat: Callable[[], object], seconds: float) -> Iterator[None]:
    """A beat that fails is only missed: the learner's own work meets the same outage, and reports it."""
    done = threading.Event()

    def keep_beating() -> None:
        while not done.is_set():
            with suppress(PawlError):
                beat()
            done.wait(seconds)

    beating = threading.Thread(target=keep_beating, daemon=True)
    beating.start()
    try:
        yield
    finally:
        done.set()
        beating.join()


_SECONDS = 0.5
# Without a sign of life for this long, it counts as gone.
_PRESENCE_SECONDS = 15


class Heartbeat:
    def __init__(self, learners: Learners, agents: list[str]) -> None:
        self._learners = learners
        self._occupation = LearnerPresence(secrets.token_hex(8), agents)
        self._said: LearnerPresence | None = None
        self._repeat_at = 0.0

    def expect(self, due: float) -> None:
        self._occupation = replace(self._occupation, due=due if due < float("inf") else None)

    def take(self, run: str | None) -> None:
        self._occupation = replace(self._occupation, run=run, activity="starting a run", progress=None)

    def report(self, activity: str, progress: float | None = None) -> None:
        """`activity` completes "The learner is"."""
        self._occupation = replace(self._occupation, activity=activity, progress=progress)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with heartbeat(self._announce, _SECONDS):
                yield
        finally:
            with suppress(PawlError):
                self._learners.leave(self._occupation.id)

    def _announce(self) -> None:
        if (occupation := self._occupation) != self._said or time.monotonic() > self._repeat_at:
            self._learners.announce(occupation, _PRESENCE_SECONDS)
            self._said, self._repeat_at = occupation, time.monotonic() + _PRESENCE_SECONDS / 3
