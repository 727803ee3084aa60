"""Work that goes on in the background for as long as a process serves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager

from pawl_core._errors import first_line

log = logging.getLogger(__name__)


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
