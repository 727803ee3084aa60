"""The engines, for a process that uses them beside the gateways: a learner that practises, or `pawl eval`."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from _pawl_agent.engines.pool import ReplicaPool
from _pawl_agent.engines.router import PRESENCE_SECONDS
from _pawl_core import ApiError, Version
from _pawl_core.concurrency import in_background, repeat
from _pawl_core.config import Config
from _pawl_store import GatewayPresence, Store


class GuestPool:
    def __init__(self, config: Config, store: Store) -> None:
        self.pool = ReplicaPool(config)
        self._gateways = store.gateways
        self._id = f"guest-{secrets.token_hex(8)}"
        self._held: list[str] = []
        # Or an announcement that began before `holding` could overwrite the one that it makes.
        self._announcing = threading.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        holding = repeat("holding adapters", lambda: asyncio.to_thread(self._announce), PRESENCE_SECONDS / 4)
        try:
            async with self.pool.running(), in_background([holding]):
                yield
        finally:
            with suppress(ApiError):  # Without the store, its presence lapses by itself.
                await asyncio.to_thread(self._gateways.leave, self._id)

    @contextmanager
    def holding(self, *versions: Version | None) -> Iterator[None]:
        """Keeps the reconciler from unloading these versions. It blocks, and may be called from any thread."""
        adapters = {version.adapter for version in versions if version}
        self._held += adapters
        try:
            self._announce()
            yield
        finally:
            for adapter in adapters:
                self._held.remove(adapter)

    async def unload(self, version: Version) -> None:
        for replica in self.pool.replicas:
            if version.adapter in replica.loaded:
                with suppress(ApiError):  # The reconciler unloads it once the engine is back.
                    await replica.unload(version.adapter)

    def _announce(self) -> None:
        """Announces the held adapters as a gateway that serves no agent, so it never leads and no swap waits for it."""
        with self._announcing:
            presence = GatewayPresence(self._id, self._id, live={}, busy=list(self._held), last_used={}, proven={})
            self._gateways.announce(presence, PRESENCE_SECONDS)
