"""An MCP client that tests can call without `await`."""

import os
import sys
from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters


class Tools:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def names(self):
        return [tool.name for tool in self._portal.call(self._client.list_tools).tools]

    def call(self, tool, /, **arguments):
        """Whether it failed, and its text."""
        result = self._portal.call(self._client.call_tool, tool, arguments)
        return bool(result.is_error), "\n".join(block.text for block in result.content)

    def works(self, tool, /, **arguments):
        failed, text = self.call(tool, **arguments)
        assert not failed, text
        return text

    def fails(self, tool, /, **arguments):
        failed, text = self.call(tool, **arguments)
        assert failed, text
        return text


@contextmanager
def connected(server):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        yield Tools(portal, client)


def bundled(name, *arguments, **variables):
    """A bundled server in a process of its own, as any MCP host would start it."""
    command = ["-m", f"pawl_mcp_servers.{name}", *map(str, arguments)]
    return connected(StdioServerParameters(command=sys.executable, args=command, env={**os.environ, **variables}))
