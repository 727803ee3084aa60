"""A whole Pawl on a tiny model, and what kills its processes."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import click
import psutil
import tomli_w

from _pawl_core import PawlError, VersionState
from _pawl_core.config import load_config
from _pawl_store import Store
from benchmarks._cluster import AGENT, tiny_router
from pawl_cli._supervision.children import Child
from pawl_cli._supervision.supervisor import free_port, get_health

_COMMANDS = {"gateway": "serve", "learner": "learn", "engine": "engine"}
# Those that take long to start are killed less often.
_ODDS = {"gateway": 3, "mcp server": 4, "engine": 1.5, "learner": 1.5}
_PATIENCE_SECONDS = 900


class Site:
    def __init__(self, folder: Path) -> None:
        learner = {"schedule": "2s", "promote": "always", "lease_seconds": 5, "max_new": 16, "replay": 8, "nice": 0}
        settings = {
            "gateway": {"port": free_port()},
            "engine": {"model": str(tiny_router(folder / "model")), "port": free_port(), "context_tokens": 4096},
            "learner": learner | {"rank": 4, "depth": 1.0},
            "agents": {AGENT: {"mcp_servers": ["helpdesk"], "max_steps": 2, "max_tokens": 48}},
        }
        (folder / "pawl.toml").write_text(tomli_w.dumps(settings))
        self.config = load_config(folder / "pawl.toml")
        self.store = Store(self.config)
        self._log = (folder / "pawl.log").open("ab")
        os.environ["OMP_NUM_THREADS"] = "1"
        self._children = {name: self._start(name) for name in _COMMANDS}

    def close(self) -> None:
        for child in self._children.values():
            child.wait_or_kill(0)
        self.store.close()
        self._log.close()

    def published(self) -> int:
        return len(self.store.registry.versions(AGENT))

    def kill(self, name: str) -> bool:
        """False if there is no such process just now. The gateway starts its MCP server again by itself."""
        if name in self._children:
            self._children[name].wait_or_kill(0)
            self._children[name] = self._start(name)
            return True
        for server in psutil.Process(self._children["gateway"].pid).children():
            with suppress(psutil.NoSuchProcess):
                if server.status() != psutil.STATUS_ZOMBIE:
                    server.kill()
                    return True
        return False

    async def until(self, check: Callable[[], object], pause: float = 0.2) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS

        def wait() -> None:
            while not check():
                stopped = [name for name, child in self._children.items() if child.process.poll() is not None]
                if stopped or time.monotonic() > deadline:
                    problem = f"the {stopped[0]} stopped by itself" if stopped else "Pawl is stuck"
                    raise PawlError(f"{problem}: {Path(self._log.name).read_text()[-2000:]}")
                time.sleep(pause)

        await asyncio.to_thread(wait)

    async def settle(self) -> None:
        await self.until(lambda: get_health(self.config.url))

    async def recover(self) -> None:
        """The gateway's health can lag behind its engine's death, so this asks the engine too."""
        await self.until(lambda: get_health(self.config.engine.replicas[0]) is not None)
        await self.settle()

    def _start(self, name: str) -> Child:
        return Child([_COMMANDS[name], "--config", str(self.config.file)], self._log)


class Havoc:
    def __init__(self, site: Site, rng: Random) -> None:
        self.kills: Counter[str] = Counter()
        self._site, self._rng = site, rng

    async def wreak(self, kills: int, progress: Callable[[], float]) -> None:
        """The kills keep pace with `progress`, which goes from 0 to 1, so that they are spread over the work."""
        for number in range(1, kills + 1):
            await self._site.settle()
            await self._site.until(lambda due=(number - 5) / (kills - 5): progress() >= due)  # type: ignore[misc]
            await asyncio.sleep(self._rng.random())
            if number % 10:
                await self._kill_at_random()
            else:
                await (self._kill_in_a_save() if number % 20 else self._kill_in_a_swap())
                click.echo(f"{dict(self.kills)}; progress {progress():.0%}", err=True)

    async def _kill_at_random(self) -> None:
        while not self._site.kill(name := self._rng.choices(list(_ODDS), list(_ODDS.values()))[0]):
            pass
        self.kills[name] += 1

    async def _kill_in_a_save(self) -> None:
        """One that came too late, when the version was published, counts as an ordinary kill, and is tried again."""
        site = self._site
        while True:
            before = self._saves()
            await site.until(lambda seen=before: self._saves() - seen, 0.001)  # type: ignore[misc]
            new = self._saves() - before
            site.kill("learner")
            in_time = not new & {each.adapter for each in site.store.registry.versions(AGENT)}
            self.kills["learner, in a save" if in_time else "learner"] += 1
            if in_time:
                return

    async def _kill_in_a_swap(self) -> None:
        def staged() -> object:
            return self._site.store.registry.in_state(AGENT, VersionState.STAGED)

        while True:
            await self._site.until(staged, 0.01)
            await asyncio.sleep(self._rng.random() / 4)
            if staged():
                self._site.kill(name := self._rng.choice(["gateway", "engine"]))
                self.kills[f"{name}, in a swap" if (in_time := staged()) else name] += 1
                if in_time:
                    return

    def _saves(self) -> set[str]:
        return {path.name.removeprefix(".unfinished-") for path in self._site.config.adapter_path("").glob("*")}
