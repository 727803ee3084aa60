"""Keeps the engine's adapters as the registry wants them, and says which version answers a request."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from pawl_agent._engine import EngineClient, EngineRefusalError
from pawl_agent._proof import UnservableError, prove
from pawl_core._config import Config
from pawl_core._errors import ApiError
from pawl_core._records import BASE, Json, Version, VersionState
from pawl_core._store.registry import Registry

log = logging.getLogger(__name__)

# Adapters kept loaded besides those live or in use: the latest used, such as the target of a rollback.
SPARE_ADAPTERS = 2


class Reconciler:
    def __init__(self, config: Config, registry: Registry, engine: EngineClient) -> None:
        self._config = config
        self._registry = registry
        self._engine = engine
        self._live: dict[str, Version] = {}
        # Adapters that the engine has and has proved, least recently used first.
        self._proven: dict[str, None] = {}
        self._users: Counter[str] = Counter()
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._routing = asyncio.Lock()

    async def find(self, agent: str, name: str) -> Version | None:
        """None is the base model."""
        if name == BASE:
            return None
        version = await asyncio.to_thread(self._registry.version, agent, name)
        if version is None:
            raise ApiError(404, f"The agent {agent} has no version {name!r}.", code="model_not_found")
        if version.base_model != self._config.engine.model:
            raise ApiError(400, f"{agent}@{name} was trained on {version.base_model}, which is not engine.model.")
        return version

    def live(self, agent: str) -> Version | None:
        return self._live.get(agent)

    @asynccontextmanager
    async def lease(self, version: Version | None) -> AsyncIterator[None]:
        """Keeps a version loaded, from an interaction's first step to its last."""
        if version is None:
            yield
            return
        self._users[version.adapter] += 1
        try:
            await self._load(version)
            yield
        finally:
            self._users[version.adapter] -= 1

    async def chat(self, version: Version | None, body: Json) -> AsyncGenerator[Json]:
        """Asks a leased version, loading it again if the engine has restarted and forgotten it."""
        body = body | {"model": version.adapter if version else self._config.engine.model}
        for may_reload in (True, False):
            try:
                async with aclosing(self._engine.chat(body)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except EngineRefusalError as refusal:
                if not (version and may_reload and refusal.engine_status == 404):
                    raise
                self._proven.pop(version.adapter, None)
                await self._load(version)

    async def route(self) -> list[Version]:
        """Sends new requests to the registry's live versions. Returns those and the staged ones."""
        async with self._routing:
            versions = await asyncio.to_thread(self._registry.in_traffic)
            versions = [version for version in versions if version.agent in self._config.agents]
            usable = [version for version in versions if version.base_model == self._config.engine.model]
            self._live = {version.agent: version for version in usable if version.state is VersionState.LIVE}
        for agent in {version.agent for version in versions if version not in usable} - {v.agent for v in usable}:
            log.warning("engine.model has changed, so %s starts again from base", agent)
            await asyncio.to_thread(self._registry.choose, agent, BASE, rollback=False)
        return usable

    async def sync(self) -> None:
        versions = await self.route()
        if not (versions or self._proven):
            return
        await self._drop_unwanted({version.adapter for version in versions})
        for version in versions:
            try:
                async with self.lease(version):
                    if version.state is VersionState.STAGED:
                        await asyncio.to_thread(self._registry.confirm, version)
                        await self.route()
                        log.info("%s@%s is live", version.agent, version.name)
            except UnservableError as error:
                if version.state is VersionState.STAGED:
                    log.warning("%s", error)
                    await asyncio.to_thread(self._registry.refuse, version, str(error))

    async def _load(self, version: Version) -> None:
        adapter = version.adapter
        if adapter not in self._proven:
            async with self._changing[adapter]:
                if adapter not in self._proven:
                    await prove(self._engine, version, self._config.adapter_path(adapter))
        self._proven.pop(adapter, None)
        self._proven[adapter] = None

    async def _drop_unwanted(self, wanted: set[str]) -> None:
        models = await self._engine.models()
        for forgotten in self._proven.keys() - {model["id"] for model in models}:
            del self._proven[forgotten]
        # By path too, so that what an earlier gateway left behind goes, and nobody else's adapters do.
        folder = self._config.adapter_path("")
        loaded = {*self._proven, *(model["id"] for model in models if Path(model.get("root") or "").parent == folder)}
        spare = [adapter for adapter in self._proven if adapter not in wanted][-SPARE_ADAPTERS:]
        for adapter in loaded - wanted - set(spare):
            async with self._changing[adapter]:
                if not self._users[adapter]:
                    self._proven.pop(adapter, None)
                    with suppress(EngineRefusalError):
                        await self._engine.unload_adapter(adapter)
