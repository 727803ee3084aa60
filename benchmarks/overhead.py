"""Compares the overhead of Pawl's gateway, which logs everything, with LiteLLM's and TensorZero's, which do not."""

from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import httpx2

from _pawl_core import Json, PawlError
from _pawl_core.config import load_config
from _pawl_store import Store
from benchmarks import _gateways as gateways
from benchmarks._gateways import Server
from benchmarks._instant import OWN_TOKENS, REPLY_TOKENS, SHARED_TOKENS
from benchmarks._report import json_option, report
from benchmarks._wrk import Load, chat_request

PEERS = {"litellm": gateways.litellm, "tensorzero": gateways.tensorzero}
CONNECTIONS = 32
ROUNDS = 3
MODES = {"plain": False, "stream": True}


def measure(servers: dict[str, Server], seconds: int) -> dict[tuple[str, str, int], list[Load]]:
    """Returns the result of each round, keyed by server, mode and number of connections."""
    loads = defaultdict(list)
    for server in servers.values():
        _check_reply(server)
    for number in range(ROUNDS):
        for name, server in servers.items():
            for mode, stream in MODES.items():
                for connections, length in ((1, max(seconds // 3, 1)), (CONNECTIONS, seconds)):
                    load = server.load(stream=stream, connections=connections, seconds=length)
                    loads[name, mode, connections].append(load)
                    click.echo(f"round {number + 1}, {name}, {mode}, {connections} at once: {load}", err=True)
            _check_reply(server)  # This also waits for requests that the server still had queued.
    return loads


def _check_reply(server: Server) -> None:
    for stream in MODES.values():
        request = chat_request(server.model, "whole?", stream=stream)
        text = httpx2.post(f"{server.base_url}/chat/completions", json=request, timeout=120).text
        if text.count(" card") != REPLY_TOKENS // 3:
            raise PawlError(f"{server.base_url} did not pass the reply on: {text[:300]}")


def _count_logged(folder: Path) -> int:
    """Counts the completed interactions that were logged with their token ids and logprobs."""
    with closing(Store(load_config(folder / "pawl.toml"))) as store:
        sql = """
            select id from interactions join steps on interaction = id where status = 'completed'
            and prompt_token_ids is not null and length(token_ids) = ? and length(logprobs) = ?
        """
        ids = [row["id"] for row in store._db.rows(sql, [4 * REPLY_TOKENS] * 2)]
        for each in ids[:: len(ids) // 100 + 1]:
            if len(store.interactions.get(each).steps[0].prompt_token_ids) != SHARED_TOKENS + OWN_TOKENS:
                raise PawlError(f"the prompt of {each} is not whole")
    return len(ids)


@click.command(help=__doc__)
@click.option("--seconds", type=click.IntRange(1), default=6, show_default=True, help="How long each load runs.")
@click.option("--peer", "peers", type=click.Choice(list(PEERS)), multiple=True, help="[default: both]")
@json_option
def main(seconds: int, peers: tuple[str, ...], as_json: bool) -> None:
    peers = peers or tuple(PEERS)
    figures: Json = {f"{peer}_version": gateways.version_of(peer) for peer in peers}
    with TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        engine = stack.enter_context(gateways.instant_engine(folder))
        starts = {"pawl": gateways.pawl} | {peer: PEERS[peer] for peer in peers}
        servers = {name: stack.enter_context(start(folder, engine)) for name, start in starts.items()}
        loads = measure({"engine": engine} | servers, seconds)
        for name, server in servers.items():
            prefix = "" if name == "pawl" else f"{name}_"
            figures |= {f"{prefix}rss_mb": server.rss_mb, f"{prefix}ready_seconds": server.ready_seconds}
        answered = sum(load.requests for (name, *_), each in loads.items() if name == "pawl" for load in each)
        figures["unlogged"] = max(answered - _count_logged(folder), 0)

    def median_of(name: str, mode: str, connections: int, figure: str) -> float:
        return float(median(getattr(load, figure) for load in loads[name, mode, connections]))

    for mode in MODES:
        for name in servers:
            figures[f"{name}_{mode}_per_second"] = median_of(name, mode, CONNECTIONS, "per_second")
            for figure in ("p50_ms", "p99_ms"):
                added = median_of(name, mode, 1, figure) - median_of("engine", mode, 1, figure)
                figures[f"{name}_{mode}_added_{figure}"] = added
        for peer in peers:
            figures[f"{peer}_{mode}"] = figures[f"pawl_{mode}_per_second"] / figures[f"{peer}_{mode}_per_second"]
    report("overhead", figures, as_json)


if __name__ == "__main__":
    main()
