"""Starts and stops everything that the agent loop needs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from pawl_agent._agents import Agent
from pawl_agent._engine import EngineClient
from pawl_agent._hub import Hub
from pawl_agent._loop import AgentLoop
from pawl_agent._reconciler import Reconciler
from pawl_core._config import Config, McpServer
from pawl_core._errors import ApiError, first_line
from pawl_core._store.registry import Registry

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.5


class Runtime:
    def __init__(self, config: Config, servers: Mapping[str, McpServer], registry: Registry) -> None:
        self._config = config
        self._registry = registry
        self._agents: dict[str, Agent] = {}
        self.engine = EngineClient(config.engine.url)
        self.hub = Hub(servers, config.mcp.call_timeout)
        self.reconciler = Reconciler(config, registry, self.engine)
        self.loop = AgentLoop(config.engine.model, self.reconciler, self.hub)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.reconciler.route()
        async with self.hub.running():
            syncing = asyncio.create_task(self._keep_in_sync())
            try:
                yield
            finally:
                syncing.cancel()
                await asyncio.wait([syncing])
                await self.engine.close()

    async def agent(self, name: str) -> Agent:
        """The agent as it stands. Its revision is in the registry, for the learner, before anything is served."""
        if name not in self._config.agents:
            known = ", ".join(self._config.agents)
            raise ApiError(404, f"There is no agent {name!r}. Agents: {known}.", code="model_not_found", param="model")
        await self.hub.ready.wait()
        config = self._config.agents[name]
        agent = Agent(name, config, self.hub.tools(config.mcp_servers))
        # Comparing costs far less than hashing every schema again.
        if agent != self._agents.get(name):
            await asyncio.to_thread(self._registry.set_revision, name, agent.revision, agent.definition)
            self._agents[name] = agent
        return self._agents[name]

    async def _keep_in_sync(self) -> None:
        last_problem = None
        while True:
            try:
                for name in self._config.agents:
                    await self.agent(name)
                await self.reconciler.sync()
                last_problem = None
            except Exception as error:  # noqa: BLE001  The engine or the disk may recover, so this must keep trying.
                if (problem := first_line(error)) != last_problem:
                    log.warning("adapters are not in sync yet: %s", problem)
                last_problem = problem
            await asyncio.sleep(_SYNC_SECONDS)
