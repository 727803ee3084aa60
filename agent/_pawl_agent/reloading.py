"""Takes up changes to the agents' tools, from `mcp.json` and `pawl.toml`, without a restart."""

import asyncio
import logging
from pathlib import Path

from _pawl_agent.tools.hub import McpHub
from _pawl_core import PawlError
from _pawl_core.config import Config, load_config, load_mcp_servers

log = logging.getLogger(__name__)

_TOOL_KEYS = ("mcp_servers", "allow_tools", "deny_tools", "require_approval", "search_tools_above")


class Reloader:
    def __init__(self, config: Config, hub: McpHub) -> None:
        self._config = config
        self._hub = hub
        self._seen = self._applied = self._stamps()

    async def check(self) -> None:
        """A change counts once it has stood since the last check, so that no file is read while it is being written."""
        before, self._seen = self._seen, self._stamps()
        if self._seen != before or self._seen == self._applied:
            return
        self._applied = self._seen
        try:
            await self._reload()
        except PawlError as error:
            log.warning("the tools stay as they were: %s", error)

    async def _reload(self) -> None:
        config = self._config
        read = await asyncio.to_thread(load_config, config.file) if self._seen[0] else config
        agents = {
            name: agent.model_copy(update={key: getattr(read.agents.get(name, agent), key) for key in _TOOL_KEYS})
            for name, agent in config.agents.items()
        }
        servers = load_mcp_servers(config.model_copy(update={"agents": agents, "mcp": read.mcp}))
        await self._hub.update(servers)
        config.agents, config.mcp, self._hub.call_timeout = agents, read.mcp, read.mcp.call_timeout
        log.info("reloaded the tools; MCP servers: %s", ", ".join(servers) or "none")
        if read.agents != agents:
            log.warning("%s: the agents' other changes need a restart", config.file)

    def _stamps(self) -> list[tuple[int, int] | None]:
        files = (self._config.file, Path(self._config.mcp.config))
        return [((status := file.stat()).st_mtime_ns, status.st_size) if file.exists() else None for file in files]
