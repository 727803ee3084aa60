"""Starts the gateway, the learner and the engine, and stops them together."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Self
from urllib.parse import urlsplit

from pawl_core._config import ENGINE_KEY, load_config, load_mcp_servers
from pawl_core._errors import PawlError
from pawl_core._http import DRAIN_SECONDS, listen
from pawl_core._records import Json
from pawl_core._store import Store
from pawl_gateway._guard import Keys

# Each child gets only the secrets that it needs.
_WITHHELD = {
    "gateway": (),
    "learner": ("PAWL_API_KEY", "PAWL_ADMIN_KEY", ENGINE_KEY),
    "engine": ("PAWL_API_KEY", "PAWL_ADMIN_KEY", "PGPASSWORD"),
}
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 15
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def free_port() -> int:
    with listen("127.0.0.1", 0, "the network") as listener:
        return int(listener.getsockname()[1])


class Supervisor:
    def __init__(self, config_file: Path | None, log: IO[bytes] | None = None) -> None:
        self.config = config = load_config(config_file)
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self._config_arguments = ["--config", str(config_file)] if config_file else []
        self._log = log
        # What would stop a child at once is found here, and said once.
        load_mcp_servers(config)
        Keys.from_environment(config.gateway.host)
        listen(config.gateway.host, config.gateway.port, "gateway.port").close()
        Store(config).close()

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, signal.default_int_handler) for number in _STOP_SIGNALS}
        engine = self.config.engine
        port = str(engine.port if "port" in engine.model_fields_set else free_port())
        self._start("gateway", "serve", "--engine-port", port)
        self._start("learner", "learn")
        if not engine.urls:
            self._start("engine", "engine", "--port", port)
        return self

    def __exit__(self, *_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # In this order, so that the engine can finish the replies that the gateway waits for.
        for child in self.children.values():
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=DRAIN_SECONDS + 5)
            child.kill()
            child.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait_until_ready(self) -> Json:
        """Returns what `/health` said."""
        complain_at = time.monotonic() + _PATIENCE_SECONDS if self.config.engine.urls else float("inf")
        while not (health := self._health()):
            self.check()
            if time.monotonic() > complain_at:
                print("Still waiting for the engine in engine.urls to answer.", file=sys.stderr)
                complain_at = float("inf")
            time.sleep(_POLL_SECONDS)
        return health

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
        environment = {key: value for key, value in os.environ.items() if key not in _WITHHELD[name]}
        # A session of its own, so that Ctrl-C reaches only the supervisor, which then stops them in order.
        self.children[name] = subprocess.Popen(
            [sys.executable, "-m", "pawl_cli", *arguments, *self._config_arguments, "--supervised"],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )

    def _health(self) -> Json | None:
        connection = HTTPConnection(urlsplit(self.config.url).netloc, timeout=10)
        try:
            connection.request("GET", "/health")
            response = connection.getresponse()
            return json.load(response) if response.status == 200 else None
        except (OSError, HTTPException):
            return None
        finally:
            connection.close()
