"""Starts the gateway, the learner and the engine, and stops them together."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Self
from urllib.parse import urlsplit

from pawl_core._config import USER_KEY, WEBHOOK_SECRET, Config, EngineConfig, load_config
from pawl_core._errors import PawlError
from pawl_core._http import DRAIN_SECONDS, listen
from pawl_core._mcp_file import load_mcp_servers
from pawl_core._records import Json
from pawl_core._store import Store
from pawl_environments._catalogue import named_courses, practice_copies
from pawl_gateway._guard import Keys

# Each child gets only the secrets that it needs.
_WITHHELD = {
    "gateway": (USER_KEY,),
    "learner": ("PAWL_API_KEY", "PAWL_ADMIN_KEY", WEBHOOK_SECRET),
    "engine": ("PAWL_API_KEY", "PAWL_ADMIN_KEY", "PGPASSWORD", USER_KEY, WEBHOOK_SECRET),
}
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 15
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Child = subprocess.Popen[bytes]


def free_port() -> int:
    with listen("127.0.0.1", 0, "the network") as listener:
        return int(listener.getsockname()[1])


class Supervisor:
    def __init__(self, config_file: Path | None, log: IO[bytes] | None = None) -> None:
        self.config = config = load_config(config_file)
        self.children: dict[str, Child] = {}
        self._config_file = config_file
        self._log = log
        # What would stop a child at once is found here, and said once.
        load_mcp_servers(config)
        Keys.from_environment(config.gateway.host)
        listen(config.gateway.host, config.gateway.port, "gateway.port").close()
        Store(config).close()
        for agent in config.agents:
            named_courses(config, agent, [])
            practice_copies(config, agent)

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, signal.default_int_handler) for number in _STOP_SIGNALS}
        engine = self.config.engine
        engine.port = _own_port(engine)
        port = str(engine.port)
        self._start("gateway", "serve", "--engine-port", port)
        self._start("learner", "learn", "--engine-port", port)
        if not engine.urls:
            self._start("engine", "engine", "--port", port)
        return self

    def __exit__(self, *_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # In this order, so that the engine can finish the replies that the gateway waits for.
        for child in self.children.values():
            _stop(child)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait_until_ready(self) -> Json:
        """Returns what `/health` said."""
        complain_at = time.monotonic() + _PATIENCE_SECONDS if self.config.engine.urls else float("inf")
        while (health := _health(self.config.url)) is None:
            self.check()
            if time.monotonic() > complain_at:
                print("Still waiting for the engine in engine.urls to answer.", file=sys.stderr)
                complain_at = float("inf")
            time.sleep(_POLL_SECONDS)
        return dict(json.loads(health))

    def watch(self) -> None:
        """Returns only by raising. The gateway outlives the others, since it can still take ratings."""
        while True:
            for name, child in list(self.children.items()):
                if name != "gateway" and child.poll() is not None:
                    print(f"The {name} stopped (exit status {child.returncode}); restart Pawl.", file=sys.stderr)
                    del self.children[name]
            self.check()
            time.sleep(_POLL_SECONDS)

    def check(self) -> None:
        for name, child in self.children.items():
            if child.poll() is not None:
                raise PawlError(f"the {name} stopped (exit status {child.returncode})")

    def _start(self, name: str, *arguments: str) -> None:
        self.children[name] = _start(name, arguments, self._config_file, self._log)


@contextmanager
def some_engine(config: Config, config_file: Path | None, store: Store) -> Iterator[None]:
    """Points `config` at an engine: those in `engine.urls`, the one that is running already, or one of its own."""
    engine, own_port = config.engine, _own_port(config.engine)
    if not engine.urls:
        # `pawl up` picks a port, and its gateway announces it.
        announced = [name for gateway in store.gateways.present() for name in gateway.proven]
        engine.port = next((urlsplit(f"//{name}").port for name in announced), None) or engine.port
    if engine.urls or _health(engine.replicas[0]) is not None:
        yield
        return
    engine.port = own_port
    child = _start("engine", ["engine", "--port", str(engine.port)], config_file, None)
    try:
        while _health(engine.replicas[0]) is None:
            if child.poll() is not None:
                raise PawlError(f"the engine stopped (exit status {child.returncode})")
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        _stop(child)


def _own_port(engine: EngineConfig) -> int:
    return engine.port if "port" in engine.model_fields_set else free_port()


def _start(name: str, arguments: Sequence[str], config_file: Path | None, log: IO[bytes] | None) -> Child:
    environment = {key: value for key, value in os.environ.items() if key not in _WITHHELD[name]}
    config_arguments = ["--config", str(config_file)] if config_file else []
    # A session of its own, so that Ctrl-C reaches only the supervisor, which then stops them in order.
    return subprocess.Popen(
        # -P, or a team's own calendar.py in the working folder would be imported for Python's.
        [sys.executable, "-P", "-m", "pawl_cli", *arguments, *config_arguments, "--supervised"],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=environment,
        start_new_session=True,
    )


def _stop(child: Child) -> None:
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.communicate(timeout=DRAIN_SECONDS + 5)
    child.kill()
    child.wait()


def _health(url: str) -> bytes | None:
    """The body of its `/health`, once that is 200."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=10)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    except (OSError, HTTPException):
        return None
    finally:
        connection.close()
