"""Commits interactions in groups: all that end while one commit is under way share the next."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from _pawl_core import StoreUnavailableError
from _pawl_store import InteractionLog, LogEntry, compact

_MAX_GROUP = 256
_MAX_WAIT_ITERATIONS, _MAX_WAIT_SECONDS = 16, 0.02
# An iteration of the event loop that is quicker than this had nothing to do.
_IDLE_ITERATION_SECONDS = 50e-6
# After a failed commit, the store counts as down for this long.
_PAUSE_SECONDS = 1


class _InFlightCount:
    count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1


class LogWriter:
    def __init__(self, log: InteractionLog) -> None:
        self._log = log
        # Commits have a thread of their own, so that none queues behind a slow read.
        self._thread = ThreadPoolExecutor(1, "log-writer")
        self._waiting: list[tuple[LogEntry, asyncio.Future[None]]] = []
        self._writing: asyncio.Task[None] | None = None
        # Each request stays inside this context until it is logged, so that `close` can wait for it.
        self.in_flight = _InFlightCount()
        self._outage, self._outage_ends = "", 0.0

    @property
    def problem(self) -> str | None:
        return self._outage if time.monotonic() < self._outage_ends else None

    def write(self, entry: LogEntry) -> asyncio.Future[None]:
        """Returns a future that is done once the entry is committed. Cancelling it does not stop the write."""
        for step in entry[0].steps:
            compact(step)
        committed = asyncio.get_running_loop().create_future()
        self._waiting.append((entry, committed))
        self._writing = self._writing or asyncio.create_task(self._write_all())
        return committed

    async def close(self) -> None:
        """Waits until every interaction that began is in the log."""
        while self.in_flight.count or self._writing:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._thread.shutdown()

    async def _write_all(self) -> None:
        while self._waiting:
            await self._wait_for_more()
            group = self._waiting[:_MAX_GROUP]
            del self._waiting[:_MAX_GROUP]
            entries = [entry for entry, _ in group]
            errors = await asyncio.get_running_loop().run_in_executor(self._thread, self._commit, entries)
            for (_, committed), error in zip(group, errors, strict=True):
                if committed.cancelled():
                    continue
                if error:
                    committed.set_exception(error)
                else:
                    committed.set_result(None)
        self._writing = None

    async def _wait_for_more(self) -> None:
        """Lets the event loop finish the requests that are nearly done, since much of a commit's cost is fixed."""
        began = now = time.monotonic()
        for _ in range(_MAX_WAIT_ITERATIONS):
            await asyncio.sleep(0)
            before, now = now, time.monotonic()
            is_enough = len(self._waiting) >= _MAX_GROUP or now - began > _MAX_WAIT_SECONDS
            if is_enough or now - before < _IDLE_ITERATION_SECONDS:
                return

    def _commit(self, entries: list[LogEntry]) -> list[Exception | None]:
        try:
            self._log.add_many(entries)
        except StoreUnavailableError as error:
            self._outage, self._outage_ends = str(error), time.monotonic() + _PAUSE_SECONDS
            return [StoreUnavailableError(self._outage) for _ in entries]
        except Exception as error:  # noqa: BLE001  One that cannot be stored must not take the others with it.
            return [error] if len(entries) == 1 else [self._commit([entry])[0] for entry in entries]
        return [None] * len(entries)
