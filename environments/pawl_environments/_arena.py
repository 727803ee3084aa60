"""Runs many episodes at once, on an event loop of its own, while its caller does other work."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from pawl_agent._judges import Panel
from pawl_agent._visitor import Visitor
from pawl_core._config import Config
from pawl_core._store import Store
from pawl_environments._episodes import Assignment, Player, Rollout
from pawl_environments._users import Voice
from pawl_sandboxes import Limits, Sandboxes

T = TypeVar("T")


@dataclass(frozen=True)
class Arena:
    visitor: Visitor
    _player: Player
    _seats: asyncio.Semaphore
    _portal: BlockingPortal
    _work: set[asyncio.Future[Any]] = field(default_factory=set)

    async def play(self, assignment: Assignment) -> Rollout:
        async with self._seats:
            return await self._player.play(assignment)

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """From any other thread."""

        async def tracked() -> T:
            # A task of its own is cancelled once, so that its episodes can still await their clean-up.
            task = asyncio.ensure_future(work())
            self._work.add(task)
            task.add_done_callback(self._work.discard)
            return await task

        return self._portal.start_task_soon(tracked)

    def stop(self) -> None:
        """From any other thread. Cancels what is unfinished, and waits for its clean-up."""

        async def cancel() -> None:
            for task in self._work:
                task.cancel()
            await asyncio.gather(*self._work, return_exceptions=True)

        self._portal.call(cancel)


@contextmanager
def open_arena(config: Config, store: Store, agent: str, concurrency: int) -> Iterator[Arena]:
    settings = config.sandbox
    limits = Limits(**settings.model_dump(exclude={"backend", "image", "warm"}))

    @asynccontextmanager
    async def running(portal: BlockingPortal, sandboxes: Sandboxes) -> AsyncIterator[Arena]:
        # Every episode may be blocked in its verifier, and the visitor still needs a thread.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(concurrency + 2))
        visitor = Visitor(config, store)
        voice, panel = Voice(config.simulated_user), Panel(config, store, agent)
        async with visitor.running(), aclosing(voice), aclosing(panel):
            player = Player(config, agent, visitor.pool.chat, sandboxes, voice, panel)
            yield Arena(visitor, player, asyncio.Semaphore(concurrency), portal)

    with (
        Sandboxes(settings.backend, limits=limits, image=settings.image, warm=settings.warm) as sandboxes,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(running(portal, sandboxes)) as arena,
    ):
        try:
            yield arena
        finally:
            arena.stop()
