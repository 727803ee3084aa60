"""Two gateways and two embedded engines on one Postgres, with a tiny model and versions made ahead of time."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import httpx2
import psutil
import psycopg
import tomli_w
import torch

from _pawl_core import BASE, Json, PawlError, Version, VersionState
from _pawl_core.config import load_config
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training import checkpoints
from _pawl_learner.training.trainer import Trainer
from _pawl_store import Store
from pawl_cli._supervision.supervisor import free_port
from tests.support import postgres, tiny
from tests.support.scripted import call
from tests.support.wire import ROUTE

AGENT = "support"
TICKET: list[Json] = [{"role": "user", "content": "My card is lost."}]

# Enough to tell each version from every other, and too little to break the model's tool calls.
_ADAPTER_SPREAD = 0.02


class Process:
    def __init__(self, command: str, config_file: Path, port: int) -> None:
        self.name = f"127.0.0.1:{port}"
        self.url = f"http://{self.name}"
        self.is_up = False
        self.killed_at: list[float] = []
        self._command = [sys.executable, "-m", "pawl_cli", command, "--config", str(config_file), "--supervised"]
        self._log = config_file.with_suffix(".log")
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        with self._log.open("ab") as log:
            # It stops by itself once its standard input closes, however the benchmark ends.
            self._process = subprocess.Popen(  # noqa: ASYNC220
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )
        async with httpx2.AsyncClient() as http:
            while not self.is_up:
                if self._process.poll() is not None:
                    raise PawlError(f"the process at {self.name} stopped: {self._log.read_text()[-500:]}")
                await asyncio.sleep(0.2)
                with suppress(httpx2.TransportError):
                    self.is_up = (await http.get(f"{self.url}/health")).is_success

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            self.is_up = False
            self._process.kill()
            self._process.communicate()
            self.killed_at.append(time.monotonic())


class Cluster:
    def __init__(self, folder: Path, server: postgres.Server) -> None:
        self._server = server
        model = str(tiny_router(folder / "model"))
        self.engines = [_process(folder, "engine", "engine", {"engine": {"model": model}}) for _ in range(2)]
        settings = {
            "store": {"url": server.new_database()},
            "engine": {"model": model, "urls": [engine.url for engine in self.engines]},
            # Two steps, so that a swap can fall between them.
            "agents": {AGENT: {"mcp_servers": ["helpdesk"], "max_steps": 2, "max_tokens": 64}},
        }
        self.gateways = [_process(folder, "serve", "gateway", settings) for _ in range(2)]
        (folder / "pawl.toml").write_text(tomli_w.dumps(settings))
        self.config = load_config(folder / "pawl.toml")
        self.store = Store(self.config)

    async def start(self) -> None:
        await asyncio.gather(*(engine.start() for engine in self.engines))
        for gateway in self.gateways:  # In turn, so that the first is the one that loads adapters.
            await gateway.start()

    def close(self) -> None:
        for process in (*self.gateways, *self.engines):
            process.kill()
        self.store.close()

    def spent(self) -> dict[str, float]:
        """Running totals."""
        postmaster = psutil.Process(self._server.pid)
        with psycopg.connect(self.config.store.url) as connection:
            [(stored,)] = connection.execute("select pg_database_size(current_database())")
        return {
            "gateway_cpu_ms": _cpu_ms(psutil.Process(gateway.pid) for gateway in self.gateways),
            "store_cpu_ms": _cpu_ms([postmaster, *postmaster.children()]),
            "stored_bytes": stored,
        }

    def random_versions(self) -> Iterator[Version]:
        """Saved as the learner saves them, and not yet in the registry."""
        model = self.config.engine.model
        policy = Policy(*load_model(model, "cpu"), rank=4, depth=1)
        trainer = Trainer(policy, max_kl=1, batch_size=1)
        trainer.state()  # The first call calibrates the rate, which resets the adapter.
        for number in count():
            for name, weight in policy.weights.items():
                if "lora_B" in name:
                    torch.nn.init.normal_(weight, std=_ADAPTER_SPREAD)
            adapter = f"{AGENT}-{number}"
            checkpoints.save(policy, trainer, self.config.adapter_path(adapter))
            yield Version(AGENT, "", BASE, VersionState.STAGED, adapter, model, "", "", {}, make_probe(policy), "", 0)

    def publish(self, version: Version) -> str:
        """Ends a run with this version, as the learner does. Returns the run's id."""
        store = self.store
        store.runs.request(AGENT, "request")
        lease = store.runs.take([AGENT], 60)
        assert lease
        head, name = store.registry.state(AGENT).head, store.registry.reserve_name(AGENT)
        with store.transaction():
            made = replace(version, name=name, parent=head, run=lease.run.id, created=time.time())
            store.registry.publish(made, [])
            store.runs.finish(lease, "done", version=name)
        return lease.run.id


@contextmanager
def cluster_in(folder: Path) -> Iterator[Cluster]:
    if not postgres.programs():
        raise PawlError("this benchmark starts its own Postgres, and finds no `initdb`; install Postgres")
    with ExitStack() as stack:
        server = stack.enter_context(postgres.running())
        yield stack.enter_context(closing(Cluster(folder, server)))


def _cpu_ms(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return 1000 * total


def _process(folder: Path, command: str, section: str, settings: Json) -> Process:
    port = free_port()
    config_file = folder / f"{section}-{port}.toml"
    config_file.write_text(tomli_w.dumps(settings | {section: settings.get(section, {}) | {"port": port}}))
    return Process(command, config_file, port)


def tiny_router(folder: Path) -> Path:
    """It says a few words, and then calls the helpdesk's tool."""
    calls = [call("route_ticket", desk=desk).raw for desk in ("cards", "payments", "fraud", "accounts")]
    replies = [words + each for words in ("Hello there!", "Sent to the desk.") for each in calls]
    return tiny.teach(tiny.build_model(folder), replies, TICKET, [ROUTE])
