"""Python, a shell and files, all in a sandbox. Run it with `python -m pawl_mcp_servers.code`."""

import threading
from collections.abc import Callable
from typing import Any

import click
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from pawl_mcp_servers._serving import new_server, port_option, serve
from pawl_sandboxes import Limits, Outcome, Sandbox, SandboxError, Sandboxes

__all__ = ["create_server"]

# A tool that has this key in its `_meta` gets a hash of the conversation from Pawl, in each call's `_meta`.
_CONVERSATION = "pawl/conversation"
_STOPPED = {
    "time": "it ran for more than {seconds:g} s",
    "memory": "it used more than {memory_mb} MB of memory",
    "processes": "it started more than {processes} processes",
    "disk": "it filled the disk, which holds {disk_mb} MB",
    "output": "it printed more than {output_bytes} bytes",
    "background": "it left processes running",
}


def create_server(sandbox: Callable[[], Sandbox]) -> MCPServer:
    """`sandbox` is called for each tool call, and returns the sandbox to run it in."""
    return _server(lambda conversation: sandbox())


def _server(sandbox_of: Callable[[str], Sandbox]) -> MCPServer:
    server = new_server("code")
    tool = server.tool(structured_output=False, meta={_CONVERSATION: True})

    def run(context: Context, command: list[str], text: str = "") -> str:
        try:
            sandbox = sandbox_of(str((context.request_context.meta or {}).get(_CONVERSATION, "")))
            return _report(sandbox.run(command, text), sandbox.limits)
        except (SandboxError, ValueError) as error:
            raise ToolError(str(error)) from error

    @tool
    def python(code: str, context: Context) -> str:
        """Run a Python program and return what it prints. Files last between calls; variables do not."""
        return run(context, ["python3", "-u", "-"], code) or "It printed nothing."

    @tool
    def shell(command: str, context: Context) -> str:
        """Run a shell command and return what it prints. There is no network."""
        return run(context, ["sh", "-c", command]) or "It printed nothing."

    @tool
    def write_file(path: str, text: str, context: Context) -> str:
        """Create or replace a text file."""
        run(context, ["sh", "-c", 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"', "write_file", path], text)
        return f"Wrote {path}."

    @tool
    def read_file(path: str, context: Context) -> str:
        """Return a text file's contents."""
        return run(context, ["sh", "-c", 'cat < "$1"', "read_file", path]) or "The file is empty."

    return server


def _report(outcome: Outcome, limits: Limits) -> str:
    if outcome.limit:
        raise ToolError(f"Stopped: {_STOPPED[outcome.limit].format_map(vars(limits))}.\n{outcome.output}".strip())
    if outcome.exit_code:
        raise ToolError(f"Exit status {outcome.exit_code}.\n{outcome.output}".strip())
    return outcome.output


class _Workspaces:
    """A sandbox for each conversation. Past `limit`, the one that has been idle longest is closed."""

    def __init__(self, sandboxes: Sandboxes, limit: int) -> None:
        self._sandboxes = sandboxes
        self._limit = limit
        self._open: dict[str, Sandbox] = {}
        self._lock = threading.Lock()

    def __call__(self, conversation: str) -> Sandbox:
        with self._lock:
            own = self._open.pop(conversation, None)
            if len(self._open) >= self._limit:
                self._open.pop(next(iter(self._open))).close()
            self._open[conversation] = own if own and not own.failure else self._sandboxes.take()
            return self._open[conversation]


@click.command()
@click.option("--backend", type=click.Choice(["auto", "docker", "bubblewrap"]), default="auto", show_default=True)
@click.option("--image", default=Sandboxes.IMAGE, show_default=True, help="For Docker. It needs python3 and sh.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=Limits.seconds, show_default=True)
@click.option("--memory-mb", type=click.IntRange(1), default=Limits.memory_mb, show_default=True)
@click.option("--processes", type=click.IntRange(1), default=Limits.processes, show_default=True)
@click.option("--disk-mb", type=click.IntRange(1), default=Limits.disk_mb, show_default=True)
@click.option("--output-bytes", type=click.IntRange(1), default=Limits.output_bytes, show_default=True)
@click.option("--conversations", type=click.IntRange(1), default=32, show_default=True, help="Sandboxes kept at once.")
@port_option
def _main(backend: Any, image: str, conversations: int, port: int | None, **limits: Any) -> None:
    """Python, a shell and files in a sandbox, as an MCP server. Under Pawl, each conversation has its own."""
    with Sandboxes(backend, limits=Limits(**limits), image=image, warm=0) as sandboxes:
        serve(_server(_Workspaces(sandboxes, conversations)), port)


if __name__ == "__main__":
    _main()
