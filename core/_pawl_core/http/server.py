"""Runs an app on uvicorn."""

import gc
import resource
import socket
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from _pawl_core.config.serving import GatewayConfig
from _pawl_core.errors import PawlError
from _pawl_core.http.connection import LimitedProtocol

_BACKLOG = 4096
# Idle connections outlive those of common clients, so that none is closed just as it is reused.
_IDLE_SECONDS = 75


def listen(host: str, port: int, setting: str) -> socket.socket:
    """Opens a listening socket. If that fails, the error tells the user to change `setting`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise PawlError(f"cannot listen on {host}:{port} ({cause}); change {setting}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def new_server(app: ASGIApp, settings: GatewayConfig) -> uvicorn.Server:
    class Protocol(LimitedProtocol):
        slow_client_seconds = settings.slow_client_seconds

    config = uvicorn.Config(
        app,
        http=Protocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=settings.drain_seconds,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def raise_open_file_limit() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def run_server(app: ASGIApp, listener: socket.socket, settings: GatewayConfig) -> None:
    raise_open_file_limit()
    # Collect garbage less often: imported modules never become garbage, and few requests leave reference cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    new_server(app, settings).run([listener])
