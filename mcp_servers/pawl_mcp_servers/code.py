"""Python, a shell and files, all in a sandbox. Run it with `python -m pawl_mcp_servers.code`."""

import threading
from collections.abc import Callable
from typing import Any

import click
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from pawl_mcp_servers._serving import new_server, port_option, serve
from pawl_sandboxes import Limits, Outcome, Sandbox, SandboxError, Sandboxes
from pawl_sandboxes._pool import IMAGE

__all__ = ["create_server"]

_STOPPED = {
    "time": "it ran for more than {seconds:g} s",
    "memory": "it used more than {memory_mb} MB of memory",
    "processes": "it started more than {processes} processes",
    "disk": "it filled the disk, which holds {disk_mb} MB",
    "output": "it printed more than {output_bytes} bytes",
    "background": "it left processes running",
}


def create_server(sandbox: Callable[[], Sandbox]) -> MCPServer:
    """`sandbox` is called for each tool call, and says where that runs."""
    server = new_server("code")

    def run(command: list[str], text: str = "") -> str:
        try:
            place = sandbox()
            return _report(place.run(command, text), place.limits)
        except (SandboxError, ValueError) as error:
            raise ToolError(str(error)) from error

    @server.tool(structured_output=False)
    def python(code: str) -> str:
        """Run a Python program and return what it prints. Files last between calls; variables do not."""
        return run(["python3", "-u", "-"], code) or "It printed nothing."

    @server.tool(structured_output=False)
    def shell(command: str) -> str:
        """Run a shell command and return what it prints. There is no network."""
        return run(["sh", "-c", command]) or "It printed nothing."

    @server.tool(structured_output=False)
    def write_file(path: str, text: str) -> str:
        """Create or replace a text file."""
        run(["sh", "-c", 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"', "write_file", path], text)
        return f"Wrote {path}."

    @server.tool(structured_output=False)
    def read_file(path: str) -> str:
        """Return a text file's contents."""
        return run(["sh", "-c", 'cat < "$1"', "read_file", path]) or "The file is empty."

    return server


def _report(outcome: Outcome, limits: Limits) -> str:
    if outcome.limit:
        raise ToolError(f"Stopped: {_STOPPED[outcome.limit].format_map(vars(limits))}.\n{outcome.output}".strip())
    if outcome.exit_code:
        raise ToolError(f"Exit status {outcome.exit_code}.\n{outcome.output}".strip())
    return outcome.output


class _Workspace:
    """One sandbox for as long as it lasts, and then another."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._current: Sandbox | None = None
        self._lock = threading.Lock()

    def __call__(self) -> Sandbox:
        with self._lock:
            if self._current is None or self._current.failure:
                self._current = self._sandboxes.take()
            return self._current


@click.command()
@click.option("--backend", type=click.Choice(["auto", "docker", "bubblewrap"]), default="auto", show_default=True)
@click.option("--image", default=IMAGE, show_default=True, help="For Docker. It needs python3 and sh.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=Limits.seconds, show_default=True)
@click.option("--memory-mb", type=click.IntRange(1), default=Limits.memory_mb, show_default=True)
@click.option("--processes", type=click.IntRange(1), default=Limits.processes, show_default=True)
@click.option("--disk-mb", type=click.IntRange(1), default=Limits.disk_mb, show_default=True)
@click.option("--output-bytes", type=click.IntRange(1), default=Limits.output_bytes, show_default=True)
@port_option
def _main(backend: Any, image: str, port: int | None, **limits: Any) -> None:
    """Python, a shell and files in a sandbox, as an MCP server. All its callers share the one sandbox."""
    with Sandboxes(backend, limits=Limits(**limits), image=image, warm=0) as sandboxes:
        serve(create_server(_Workspace(sandboxes)), port)


if __name__ == "__main__":
    _main()
