"""Whether Pawl slows as its store grows tenfold, and how it holds long conversations, many streams and a long life."""

import asyncio
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import click
import httpx2

from _pawl_core import Json, PawlError, local_key
from _pawl_core.config import Config, load_config
from _pawl_core.http.server import raise_open_file_limit
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import select
from _pawl_learner.signals.rater_agreement import weigh_raters
from _pawl_store import Store
from benchmarks import _gateways as gateways
from benchmarks._filling import fill
from benchmarks._gateways import AGENT, Server
from benchmarks._instant import REPLY_TOKENS
from benchmarks._report import json_option, report
from benchmarks._wrk import chat_request
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.scripted import MODEL, ScriptedEngine
from tests.support.serving import running

TURNS, STREAMS = 50, 1000

_ROUNDS = 5
_HELD_SECONDS = 15
_LISTS = ["/interactions", f"/interactions?agent={AGENT}", "/agents"]
_LISTS += [f"/agents/{AGENT}/{kind}" for kind in ("versions", "runs", "raters", "lessons")]


class Site:
    """A gateway on a store of some size. Each probe returns the seconds that one operation took."""

    def __init__(self, stack: ExitStack, folder: Path, engine: Server, policy: Policy, ids: list[str]) -> None:
        self._server = stack.enter_context(gateways.pawl(folder, engine))
        self._config = load_config(folder / "pawl.toml")
        self._store = stack.enter_context(closing(Store(self._config)))
        self._http = stack.enter_context(httpx2.Client(base_url=self._server.base_url.removesuffix("/v1"), timeout=60))
        self._http.headers["authorization"] = f"Bearer {local_key(self._http.base_url.port or 80)}"
        self._policy, self._ids, self._rng = policy, ids, Random(0)
        self.probes: dict[str, Callable[[], float]] = {
            "request": partial(_typical, self._ask),
            "request_under_load": lambda: 1 / self._server.load(stream=False, connections=32, seconds=2).per_second,
            "rating": partial(_typical, self._rate),
            **{f"admin{path}": partial(_typical, partial(self._send, f"/admin{path}"), 15) for path in _LISTS},
            "selection": partial(_typical, self._select, 1),
        }

    def _ask(self) -> None:
        self._send("/v1/chat/completions", chat_request(AGENT, str(self._rng.random())))

    def _rate(self) -> None:
        self._send("/v1/feedback", {"id": self._rng.choice(self._ids), "score": self._rng.random()})

    def _select(self) -> None:
        config, store = self._config, self._store
        weigh_raters(store, AGENT, config.raters)
        line = store.registry.state(AGENT)
        if not select(config, store, line, TurnReader(config, store, line, self._policy), "").replayed:
            raise PawlError("the selection found nothing to replay, so its time means nothing")

    def _send(self, path: str, body: Json | None = None) -> None:
        self._http.request("POST" if body else "GET", path, json=body).raise_for_status()


def _typical(operation: Callable[[], None], times: int = 100) -> float:
    def timed() -> float:
        started = time.perf_counter()
        operation()
        return time.perf_counter() - started

    return median(timed() for _ in range(times))


def slowdowns(folder: Path, engine: Server, count: int) -> Json:
    """The two sizes are measured in alternation."""
    small, large = folder / "small", folder / "large"
    config, rng = Config(data_dir=str(large / "data"), **gateways.pawl_settings(engine)), Random(0)
    few = fill(config, count // 10, rng)
    shutil.copytree(large, small)
    many = few + fill(config, count - count // 10, rng)
    figures: Json = {"bytes_per_interaction": round((large / "data/pawl.db").stat().st_size / count)}
    policy = Policy(*load_model(str(tiny.build_model(folder / "model")), "cpu"), rank=4, depth=1)
    with ExitStack() as stack:
        sites = [Site(stack, small, engine, policy, few), Site(stack, large, engine, policy, many)]
        for name in sites[0].probes:
            pairs = [[site.probes[name]() for site in sites] for _ in range(_ROUNDS)]
            figures[f"slowdown of {name}"] = median(after / before for before, after in pairs)
    return figures | {"slowdown": max(value for name, value in figures.items() if name.startswith("slowdown"))}


def conversation_growth(folder: Path, dialect: str) -> float:
    """The bytes that a conversation's second half adds, over those of its first: 1 if linear, and 3 if quadratic."""
    (home := folder / dialect).mkdir()
    engine, sizes, rng = ScriptedEngine(), [], Random(0)
    with (
        running(engine.app) as url,
        gateway(home, {"engine": {"model": MODEL, "urls": [url]}, "agents": {AGENT: {}}}) as pawl,
    ):
        talks: list[Json] = [{"messages": [], "id": None} for _ in range(8)]
        for turn in range(TURNS + 1):
            if turn % (TURNS // 2) == 0:
                sizes.append(pawl.store._db.rows("pragma page_count")[0]["page_count"])
            for talk in talks:
                text = rng.randbytes(150).hex()
                if dialect == "responses":
                    talk["id"] = pawl.openai.responses.create(
                        model=AGENT, input=text, previous_response_id=talk["id"]
                    ).id
                else:
                    talk["messages"].append({"role": "user", "content": text})
                    talk["messages"].append(pawl.ask(talk["messages"]).choices[0].message.to_dict())
    return (sizes[2] - sizes[1]) / (sizes[1] - sizes[0])


async def held_streams(server: Server) -> Json:
    spans = []

    async def hold(http: aiohttp.ClientSession, number: int) -> bool:
        body = chat_request(AGENT, str(number), stream=True) | {"pause_seconds": _HELD_SECONDS}
        async with http.post(f"{server.base_url}/chat/completions", json=body) as response:
            opened, text = time.monotonic(), await response.text()
        spans.append((opened, time.monotonic()))
        return text.count(" card") == REPLY_TOKENS // 3 and text.endswith("data: [DONE]\n\n") and "error" not in text

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        whole = await asyncio.gather(*(hold(http, number) for number in range(STREAMS)))
    first_end = min(end for _, end in spans)
    return {"streams_open_at_once": sum(opened < first_end for opened, _ in spans), "streams_whole": sum(whole)}


def memory_growth(server: Server, requests: int) -> Json:
    """From the end of a warm-up of a twentieth as many, in percent."""
    sizes, sent = [], 0
    for goal in (requests // 20, requests // 20 + requests):
        while sent < goal:
            sent += server.load(stream=False, connections=32, seconds=3).requests
            sent += server.load(stream=True, connections=32, seconds=1).requests
        sizes.append(server.rss_mb)
    return {"rss_mb_warm": sizes[0], "rss_mb_after": sizes[1], "memory_growth": 100 * (sizes[1] / sizes[0] - 1)}


@click.command(help=__doc__)
@click.option("--interactions", type=click.IntRange(10_000), default=1_000_000, show_default=True)
@click.option("--requests", type=click.IntRange(1), default=200_000, show_default=True, help="For memory_growth.")
@json_option
def main(interactions: int, requests: int, as_json: bool) -> None:
    figures: Json = {"interactions": interactions, "requests": requests}
    with TemporaryDirectory() as temporary, gateways.instant_engine(folder := Path(temporary)) as engine:
        figures |= {f"{each}_growth": conversation_growth(folder, each) for each in ("chat", "responses")}
        with gateways.pawl(folder, engine) as server:
            figures |= memory_growth(server, requests)
            raise_open_file_limit()
            figures |= asyncio.run(held_streams(server))
        click.echo(figures, err=True)
        figures |= slowdowns(folder, engine, interactions)
    report("scale", figures, as_json)


if __name__ == "__main__":
    main()
