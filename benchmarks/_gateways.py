"""Starts Pawl and other gateways in front of the instant engine, pinned to a core that the load does not use."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import httpx2
import orjson
import psutil
import tomli_w

from _pawl_core import Json, PawlError
from benchmarks._instant import MODEL
from benchmarks._wrk import Load, chat_request, load
from pawl_cli._supervision.supervisor import free_port

AGENT = "support"

# When each process id was started. The system's own record is too coarse for timing start-up.
_started_at: dict[int, float] = {}
_PEERS = {"litellm": "litellm[proxy]", "tensorzero": "tensorzero"}
_NO_TELEMETRY = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1"}
_TENSORZERO = """
import pathlib, signal
from tensorzero.tensorzero import _start_http_gateway
gateway = _start_http_gateway(
    config_file="tensorzero.toml", clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
pathlib.Path("tensorzero.url").write_text(gateway.base_url)
signal.pause()
"""
_START_SECONDS = 300


def _cores() -> tuple[int, int]:
    """Returns a core for the gateway, and another for the engine and wrk."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise PawlError("this benchmark needs two cores")
    return cores[0], cores[-1]


@dataclass(frozen=True)
class Server:
    process: psutil.Popen
    base_url: str
    model: str
    # The time from the process's start to its first reply.
    ready_seconds: float

    def load(self, *, stream: bool, connections: int, seconds: int) -> Load:
        url = f"{self.base_url}/chat/completions"
        return load(url, self.model, stream=stream, connections=connections, seconds=seconds, core=_cores()[1])

    @property
    def rss_mb(self) -> float:
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 1e6


@contextmanager
def instant_engine(folder: Path) -> Iterator[Server]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks._instant", str(port)]
    with _started(command, Path(__file__).parents[1], folder / "engine.log", _cores()[1]) as process:
        yield _wait_until_ready(process, f"http://127.0.0.1:{port}/v1", MODEL, folder / "engine.log")


def pawl_settings(engine: Server) -> Json:
    return {"engine": {"model": MODEL, "urls": [engine.base_url]}, "agents": {AGENT: {}}}


@contextmanager
def pawl(folder: Path, engine: Server) -> Iterator[Server]:
    port = free_port()
    (folder / "pawl.toml").write_text(tomli_w.dumps(pawl_settings(engine) | {"gateway": {"port": port}}))
    with _started([sys.executable, "-P", "-m", "pawl_cli", "serve"], folder, folder / "pawl.log") as process:
        yield _wait_until_ready(process, f"http://127.0.0.1:{port}/v1", AGENT, folder / "pawl.log")


@contextmanager
def litellm(folder: Path, engine: Server) -> Iterator[Server]:
    port, route = free_port(), {"model": f"hosted_vllm/{MODEL}", "api_base": engine.base_url, "api_key": "none"}
    settings = {
        "model_list": [{"model_name": AGENT, "litellm_params": route}],
        "litellm_settings": {"telemetry": False},
    }
    # Like the others, it runs on loopback and checks no key, which would cost it time.
    settings["general_settings"] = {"dangerously_permit_weak_or_unset_master_key": True}
    (folder / "litellm.yaml").write_bytes(orjson.dumps(settings))
    options = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    with _started([_installed("litellm") / "litellm", *options], folder, folder / "litellm.log") as process:
        yield _wait_until_ready(process, f"http://127.0.0.1:{port}/v1", AGENT, folder / "litellm.log")


@contextmanager
def tensorzero(folder: Path, engine: Server) -> Iterator[Server]:
    provider = {"type": "vllm", "model_name": MODEL, "api_base": f"{engine.base_url}/", "api_key_location": "none"}
    settings = {
        "gateway": {"disable_pseudonymous_usage_analytics": True, "observability": {"enabled": False}},
        "models": {AGENT: {"routing": ["engine"], "providers": {"engine": provider}}},
    }
    (folder / "tensorzero.toml").write_text(tomli_w.dumps(settings))
    url, log = folder / "tensorzero.url", folder / "tensorzero.log"
    with _started([_installed("tensorzero") / "python", "-c", _TENSORZERO], folder, log) as process:
        while process.poll() is None and not (url.exists() and url.read_text()):
            time.sleep(0.05)
        yield _wait_until_ready(
            process, url.read_text() if url.exists() else "", f"tensorzero::model_name::{AGENT}", log
        )


def version_of(peer: str) -> str:
    script = f"import importlib.metadata as m; print(m.version({peer!r}))"
    return subprocess.check_output([_installed(peer) / "python", "-c", script], text=True).strip()


def _installed(peer: str) -> Path:
    """Returns the `bin` folder of the peer's own virtual environment, and installs that if it is missing."""
    folder = Path(sys.prefix, "tools", peer)
    if not (folder / "installed").exists():
        click.echo(f"Installing {peer} into {folder}.", err=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", _PEERS[peer]], check=True)
        (folder / "installed").touch()
    return folder / "bin"


@contextmanager
def _started(command: Sequence[str | Path], cwd: Path, log: Path, core: int | None = None) -> Iterator[psutil.Popen]:
    pin = partial(os.sched_setaffinity, 0, [_cores()[0] if core is None else core])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PAWL_")} | _NO_TELEMETRY
    with log.open("ab") as output:
        options: Json = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        process = psutil.Popen(command, cwd=cwd, env=environment, preexec_fn=pin, **options)
    _started_at[process.pid] = time.monotonic()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.communicate()


def _wait_until_ready(process: psutil.Popen, base_url: str, model: str, log: Path) -> Server:
    with httpx2.Client(base_url=base_url, timeout=_START_SECONDS) as http:
        while process.poll() is None and (seconds := time.monotonic() - _started_at[process.pid]) < _START_SECONDS:
            with suppress(httpx2.TransportError):
                if http.post("/chat/completions", json=chat_request(model, "ready?")).is_success:
                    return Server(process, base_url, model, time.monotonic() - _started_at[process.pid])
            time.sleep(max(0.02, seconds / 50))
    raise PawlError(f"{log.stem} did not answer: {log.read_text()[-1000:]}")
