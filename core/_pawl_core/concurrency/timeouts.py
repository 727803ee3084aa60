"""Timeouts that share one timer. An `asyncio.timeout` for each token would be much of the cost of a stream."""

import asyncio
import math
from collections.abc import Awaitable
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")


class AbortedError(Exception):
    """The wait was ended by `Timeouts.abort_all`."""


class Timeouts:
    """A group of waits, each with its own deadline. A task must not nest two waits of one group."""

    def __init__(self) -> None:
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._errors: dict[asyncio.Task[Any], type[Exception]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Cached, because `get_running_loop` makes a system call in Python 3.11."""
        return asyncio.get_running_loop()

    async def wait(self, work: Awaitable[T], seconds: float) -> T:
        """Awaits `work`. After `seconds`, it cancels the work and raises `TimeoutError`, as `asyncio.timeout` does."""
        task = asyncio.current_task(self._loop)
        assert task
        self._deadlines[task] = deadline = self._loop.time() + seconds
        if deadline < self._timer_due:
            self._set_timer(deadline)
        cancellations = task.cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            if task in self._errors and task.cancelling() <= cancellations + 1:
                raise self._errors[task] from None
            raise
        finally:
            if self._deadlines.pop(task, None) is None:
                del self._errors[task]
                task.uncancel()

    def abort_all(self) -> None:
        for task in list(self._deadlines):
            self._end(task, AbortedError)

    def _end(self, task: asyncio.Task[Any], error: type[Exception]) -> None:
        del self._deadlines[task]
        self._errors[task] = error
        task.cancel()

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = self._loop.call_at(due, self._end_overdue) if due < math.inf else None

    def _end_overdue(self) -> None:
        now = self._loop.time()
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            self._end(task, TimeoutError)
        self._set_timer(min(self._deadlines.values(), default=math.inf))
