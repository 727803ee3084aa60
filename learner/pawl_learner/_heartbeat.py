"""Keeps up a sign of life in the store while the learner's own thread is busy."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pawl_core._errors import PawlError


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
