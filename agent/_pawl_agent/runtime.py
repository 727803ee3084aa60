"""Starts and stops everything that the agent loop needs, and reloads the agents' tools when their config changes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from _pawl_agent.agent import Agent, permitted_tools, warn_unmatched_patterns
from _pawl_agent.engines.outages import UNUSABLE_TOOLS, Outage, find_outage
from _pawl_agent.engines.pool import ReplicaPool
from _pawl_agent.engines.reconciler import Reconciler
from _pawl_agent.engines.router import Router
from _pawl_agent.hosted.teacher import Teachers
from _pawl_agent.loop import AgentLoop
from _pawl_agent.playbooks import PlaybookRouter
from _pawl_agent.tools.hub import McpHub
from _pawl_control import OTHER_MODELS, DiscoveredAgent, Target, add_discovered_agents, is_full
from _pawl_control.lessons import LessonRetriever
from _pawl_core import ApiError, PawlError, Version
from _pawl_core.chat import ANY_MODEL, Prompter
from _pawl_core.concurrency import in_background, repeat
from _pawl_core.config import Config, McpServer, load_config, load_mcp_servers
from _pawl_store import Store

log = logging.getLogger(__name__)

_SYNC_SECONDS = 0.25
_RELOAD_SECONDS = 0.5
_CHECK_SECONDS = 1

_TOOL_KEYS = ("mcp_servers", "allow_tools", "deny_tools", "require_approval", "search_tools_above")


class Runtime:
    def __init__(self, config: Config, servers: Mapping[str, McpServer], store: Store) -> None:
        self._config = config
        self._store = store
        self._agents: dict[str, Agent] = {}
        self._inputs: dict[str, list[object]] = {}
        self.mcp_hub = McpHub(servers, config.mcp.call_timeout, may_ask=True)
        self.pool = ReplicaPool(config)
        self.router = Router(config, store, self.pool, self.mcp_hub.down)
        self.loop = AgentLoop(config.engine, self.pool.chat, self.mcp_hub)
        self.prompter = ANY_MODEL
        self._old_prompters: dict[str, Prompter] = {}
        self.lessons = LessonRetriever(config, store)
        self.playbooks = PlaybookRouter(config, store)
        self.teachers = Teachers(config)
        # Something was logged for `OTHER_MODELS`, which the store may not list yet.
        self._has_other_models = False
        self._reloader = Reloader(config, self.mcp_hub)
        self._reconciler = Reconciler(store.registry, self.router, self.pool, config.engine.max_adapters)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._discover_agents()
        await self.router.refresh()
        await self.lessons.refresh()
        await self.playbooks.refresh()
        await self._read_format()
        # Each job is a task of its own, so that a replica that hangs holds up nothing else.
        jobs = [
            repeat("following the registry", self.router.refresh, _SYNC_SECONDS),
            repeat("syncing adapters", self._reconciler.sync, _SYNC_SECONDS),
            repeat("noting erasures", self._reconciler.note_erasures, _CHECK_SECONDS),
            repeat("clearing erased images", self._clear_erased_images, _CHECK_SECONDS),
            repeat("recording revisions", self._record_revisions, _CHECK_SECONDS),
            repeat("reading the lessons", self.lessons.refresh, _CHECK_SECONDS),
            repeat("reading the playbooks", self.playbooks.refresh, _CHECK_SECONDS),
            repeat("reading the model's format", self._read_format, _CHECK_SECONDS),
            repeat("reloading the tools", self._reloader.check, _RELOAD_SECONDS),
        ]
        if self.teachers.upstream:
            jobs.append(repeat("reading the upstream's agents", self._discover_agents, _SYNC_SECONDS))
        async with self.mcp_hub.running(), self.pool.running():
            try:
                async with in_background(jobs):
                    yield
            finally:
                self.teachers.close()
                with suppress(ApiError):  # Without the store, its presence lapses by itself.
                    await self.router.leave()

    async def agent(self, name: str) -> Agent:
        """Returns the agent with its current tools. A new revision is first registered, since the learner needs it."""
        if name not in self._config.agents:
            await self._discover_agents()  # Another gateway may just have made it.
        if name not in self._config.agents:
            known = ", ".join(self._config.agents)
            raise ApiError(404, f"There is no agent {name!r}. Agents: {known}.", code="model_not_found", param="model")
        await self.mcp_hub.ready.wait()
        config = self._config.agents[name]
        connections = [self.mcp_hub.connections.get(server) for server in config.mcp_servers]
        inputs = [config, connections, [each and (each.tools, each.instructions) for each in connections]]
        # Comparing costs far less than hashing every schema again.
        if inputs != self._inputs.get(name):
            listed = self.mcp_hub.listed(config.mcp_servers)
            agent = Agent(name, config, permitted_tools(config, listed))
            await asyncio.to_thread(self._register, agent)
            self._agents[name], self._inputs[name] = agent, inputs
            for warning in warn_unmatched_patterns(name, config, listed):
                log.warning("%s", warning)
        return self._agents[name]

    def prompter_for(self, version: Version | None) -> Prompter:
        if version and version.base_model != self._config.engine.model:
            return self._old_prompters.get(version.base_model, ANY_MODEL)
        return self.prompter

    def new_agent(self, target: Target) -> Agent:
        """Returns the agent for a model that has none yet. It is stored only by `admit`, so a typo makes no agent."""
        return Agent(OTHER_MODELS if is_full(self._config) else target.agent, DiscoveredAgent.of(None), {})

    async def admit(self, agent: str, model: str) -> None:
        """Stores a new agent, now that the provider has answered for its model, unless there are too many."""
        limit, own_model = self._config.upstream.max_agents, None if agent == OTHER_MODELS else model
        await asyncio.to_thread(self._store.hosted_agents.add, agent, own_model, limit)
        await self._discover_agents()
        if agent in self._config.agents:
            await self.agent(agent)

    def logged_as(self, agent: str) -> str:
        """Returns the agent under which an interaction is logged. Callers cannot make the log name a new one."""
        if agent in self._config.agents:
            return agent
        self._has_other_models = True
        return OTHER_MODELS

    async def _clear_erased_images(self) -> None:
        if self.router.is_leader and self.prompter.format and self.prompter.format.sees_images:
            latest = await asyncio.to_thread(self._store.erasure.latest)
            for replica in self.pool.replicas:
                await replica.forget_images(latest)

    async def _discover_agents(self) -> None:
        if self._has_other_models and OTHER_MODELS not in self._config.agents:
            await asyncio.to_thread(self._store.hosted_agents.add, OTHER_MODELS, None, 0)
        if self.teachers.upstream:
            add_discovered_agents(self._config, await asyncio.to_thread(self._store.hosted_agents.all))

    def outages(self) -> dict[str, Outage]:
        """Returns why each agent that cannot answer cannot. One with a teacher needs no engine."""
        router, kept = self.router, self._reconciler.wanted()
        served = [name for name, agent in self._config.agents.items() if not agent.teacher]
        return {
            name: outage
            for name in sorted(served)
            if (outage := self._tools_outage(name) or find_outage(name, router, self.pool.replicas, kept))
        }

    def _tools_outage(self, name: str) -> Outage | None:
        model_format, config = self.prompter.format, self._config.agents.get(name)
        if model_format is None or model_format.has_tools or config is None:
            return None
        return UNUSABLE_TOOLS if permitted_tools(config, self.mcp_hub.listed(config.mcp_servers)) else None

    async def _record_revisions(self) -> None:
        for name in self._config.agents:
            await asyncio.to_thread(self._register_if_unowned, await self.agent(name))

    async def _read_format(self) -> None:
        if (found := await asyncio.to_thread(self._store.model_formats.current)) and found != self.prompter.format:
            self.prompter = await asyncio.to_thread(Prompter, found)
        for model in {each.base_model for each in self.router.outgoing.values()} - self._old_prompters.keys():
            self._old_prompters[model] = Prompter(await asyncio.to_thread(self._store.model_formats.of, model))

    def _register(self, agent: Agent) -> None:
        """Stores the agent's definition. A server that is down keeps its stored tools and instructions."""
        registry, servers = self._store.registry, map(self.mcp_hub.connections.get, agent.config.mcp_servers)
        down = [each.name for each in servers if each and each.error and not each.tools]
        with self._store.transaction():
            registry.add_revision(agent.definition)
            kept = {name: text for name, text in registry.instructions(agent.name).items() if name in down}
            definition = agent.definition_with(registry.tools(agent.name) if down else [], kept)
            registry.describe(agent.name, definition, self.router.id)

    def _register_if_unowned(self, agent: Agent) -> None:
        """If gateways differ, the definition belongs to the last one to start or change, for as long as it runs."""
        owner = self._store.registry.state(agent.name).described_by
        if owner != self.router.id and owner not in [each.id for each in self._store.gateways.present()]:
            self._register(agent)


class Reloader:
    def __init__(self, config: Config, mcp_hub: McpHub) -> None:
        self._config = config
        self._mcp_hub = mcp_hub
        self._last_stats = self._applied_stats = self._file_stats()

    async def check(self) -> None:
        """Applies a change once it has lasted for two checks, so that no file is read while it is being written."""
        before, self._last_stats = self._last_stats, self._file_stats()
        if self._last_stats != before or self._last_stats == self._applied_stats:
            return
        self._applied_stats = self._last_stats
        try:
            await self._reload()
        except PawlError as error:
            log.warning("the tools stay as they were: %s", error)

    async def _reload(self) -> None:
        config = self._config
        read = await asyncio.to_thread(load_config, config.file) if self._last_stats[0] else config
        agents = {
            name: agent.model_copy(update={key: getattr(read.agents.get(name, agent), key) for key in _TOOL_KEYS})
            for name, agent in config.agents.items()
            if not isinstance(agent, DiscoveredAgent)
        }
        servers = load_mcp_servers(config.model_copy(update={"agents": agents, "mcp": read.mcp}))
        await self._mcp_hub.update(servers)
        config.agents, config.mcp, self._mcp_hub.call_timeout = config.agents | agents, read.mcp, read.mcp.call_timeout
        log.info("reloaded the tools; MCP servers: %s", ", ".join(servers) or "none")
        if read is not config and read.agents != agents:
            log.warning("%s: the agents' other changes need a restart", config.file)

    def _file_stats(self) -> list[tuple[int, int] | None]:
        files = (self._config.file, Path(self._config.mcp.config))
        return [((status := file.stat()).st_mtime_ns, status.st_size) if file.exists() else None for file in files]
