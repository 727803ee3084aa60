"""Applies changes to the agents' tools in `mcp.json` and `pawl.toml`, without a restart."""

import asyncio
import logging
from pathlib import Path

from _pawl_agent.tools.hub import McpHub
from _pawl_core import PawlError
from _pawl_core.config import Config, load_config, load_mcp_servers

log = logging.getLogger(__name__)

_TOOL_KEYS = ("mcp_servers", "allow_tools", "deny_tools", "require_approval", "search_tools_above")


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
        }
        servers = load_mcp_servers(config.model_copy(update={"agents": agents, "mcp": read.mcp}))
        await self._mcp_hub.update(servers)
        config.agents, config.mcp, self._mcp_hub.call_timeout = agents, read.mcp, read.mcp.call_timeout
        log.info("reloaded the tools; MCP servers: %s", ", ".join(servers) or "none")
        if read.agents != agents:
            log.warning("%s: the agents' other changes need a restart", config.file)

    def _file_stats(self) -> list[tuple[int, int] | None]:
        files = (self._config.file, Path(self._config.mcp.config))
        return [((status := file.stat()).st_mtime_ns, status.st_size) if file.exists() else None for file in files]
