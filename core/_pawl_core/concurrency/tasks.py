"""Work that goes on side by side, and ends with whatever started it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from _pawl_core.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


async def together(work: Iterable[Coroutine[None, None, T]]) -> list[T]:
    """The first failure cancels the rest. A task group would do that too, but wrap the error in a group."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def in_background(chores: Iterable[Coroutine[None, None, None]]) -> AsyncIterator[None]:
    """They have all stopped by the time that it ends."""
    tasks = [asyncio.create_task(chore) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def repeat(what: str, chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    last_problem = None
    while True:
        try:
            await chore()
            last_problem = None
        except Exception as error:  # noqa: BLE001  An engine or the store may recover, so this must keep trying.
            if (problem := first_line(error)) != last_problem:
                log.warning("%s failed: %s", what, problem)
            last_problem = problem
        await asyncio.sleep(seconds)
