"""Waits that can be ended from outside, or by a deadline. Few ever are, so they share one timer."""

import asyncio
import math
from collections.abc import Awaitable
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")


class GivenUpError(Exception):
    pass


class Waits:
    """A task may be in one of its waits at a time."""

    def __init__(self) -> None:
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._endings: dict[asyncio.Task[Any], type[Exception]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Python 3.11 makes a system call each time that it is asked."""
        return asyncio.get_running_loop()

    async def wait(self, work: Awaitable[T], seconds: float = math.inf) -> T:
        """As with `asyncio.timeout`, the work sees a cancellation, and the caller an error."""
        task = asyncio.current_task(self._loop)
        assert task
        self._deadlines[task] = deadline = self._loop.time() + seconds
        if deadline < self._timer_due:
            self._set_timer(deadline)
        cancellations = task.cancelling()
        try:
            return await work
        except asyncio.CancelledError:
            if task in self._endings and task.cancelling() <= cancellations + 1:
                raise self._endings[task] from None
            raise
        finally:
            if self._deadlines.pop(task, None) is None:
                del self._endings[task]
                task.uncancel()

    def end_all(self) -> None:
        for task in list(self._deadlines):
            self._end(task, GivenUpError)

    def _end(self, task: asyncio.Task[Any], ending: type[Exception]) -> None:
        del self._deadlines[task]
        self._endings[task] = ending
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
