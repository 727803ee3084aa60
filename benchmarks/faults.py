"""Whether anything that Pawl acknowledged is lost, or anything is left broken, when its processes are killed."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import httpx2
import openai

from _pawl_core import Json, PawlError, local_key, logprob_distance
from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.model.probe import make_probe
from _pawl_learner.training import checkpoints
from _pawl_learner.training.trainer import Trainer
from benchmarks._cluster import AGENT, TICKET
from benchmarks._havoc import Havoc, Site
from benchmarks._report import json_option, report
from pawl_clients._apps import GatewayClient
from tests.support.malformed import malformed

_USERS = 8
_PROBE_TOLERANCE = 1e-3


class Users:
    """They note what the gateway acknowledged, and carry on through every failure."""

    def __init__(self, gateway: GatewayClient, rng: Random) -> None:
        self.completions: dict[str, str] = {}
        self.ratings: dict[tuple[str, str], str] = {}
        self.failures = 0
        self._gateway, self._rng = gateway, rng

    async def visit_for_ever(self) -> None:
        while True:
            try:
                reply = await self._ask()
                for rater in self._rng.sample(range(1000), 3):
                    rating = self._rng.choice(["up", "down"])
                    await self._gateway.openai.rate(reply, rating, user=str(rater))
                    self.ratings[reply, str(rater)] = rating
            except (openai.APIError, httpx2.TransportError, EOFError):
                self.failures += 1
                await asyncio.sleep(0.5)
            # Processes that are starting again need some of the machine.
            await asyncio.sleep(self._rng.random() * 2)

    async def _ask(self) -> str:
        create = self._gateway.openai.chat.completions.create
        if self._rng.random() < 0.5:
            reply = await create(model=AGENT, messages=TICKET, timeout=60)
            self.completions[reply.id] = reply.choices[0].message.content or ""
            return reply.id
        text = ""
        async with await create(model=AGENT, messages=TICKET, stream=True, timeout=60) as stream:
            async for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if chunk.choices[0].finish_reason:
                    self.completions[chunk.id] = text
                    return chunk.id
        raise EOFError


def lost(site: Site, users: Users) -> int:
    store = site.store
    records = ((store.interactions.get(reply), text) for reply, text in users.completions.items())
    replies = sum(
        not (record and (record.reply["content"] or "") == text and all(s.tokens_are_complete() for s in record.steps))
        for record, text in records
    )
    stored = {(reply, each.user): each.rating for reply in users.completions for each in store.feedback.of(reply)}
    return replies + sum(stored.get(rater) != rating for rater, rating in users.ratings.items())


def corruptions(site: Site) -> list[str]:
    config, versions = site.config, site.store.registry.versions(AGENT)
    with closing(sqlite3.connect(Path(config.data_dir, "pawl.db"))) as database:
        found = [problem for (problem,) in database.execute("pragma integrity_check") if problem != "ok"]
    found += [f"{run} made {count} versions" for run, count in Counter(v.run for v in versions).items() if count > 1]
    found += [f"{v.name} was refused: {v.reason}" for v in versions if v.state == "refused"]
    known = {version.adapter for version in versions}
    found += [f"{path.name} is no version's" for path in config.adapter_path("").iterdir() if path.name not in known]
    policy = Policy(*load_model(config.engine.model, "cpu"), rank=config.learner.rank, depth=config.learner.depth)
    for version in site.store.registry.with_files():
        try:
            trainer = Trainer(policy, max_kl=1, batch_size=1)
            checkpoints.load(policy, trainer, config.adapter_path(version.adapter))
        except PawlError as error:
            found.append(str(error))
        else:
            if logprob_distance(make_probe(policy).logprobs, version.probe.logprobs) > _PROBE_TOLERANCE:
                found.append(f"the files of {version.name} do not give its probe")
    return found


async def server_errors(url: str, reply: str, count: int, rng: Random) -> Json:
    statuses: Counter[int] = Counter()
    admin = {"authorization": f"Bearer {local_key(httpx2.URL(url).port or 80)}"}
    async with httpx2.AsyncClient(base_url=url, timeout=120, headers=admin) as http:
        for _ in range(count):
            status, text, request = 599, "no reply", malformed(rng, reply)
            with suppress(httpx2.TransportError):
                response = await http.request(**request)
                text = response.text
                status = 500 if '"server_error"' in text else response.status_code
            statuses[status] += 1
            if status >= 500:
                click.echo(f"{text[-300:]}, for {request}", err=True)
    errors = sum(times for status, times in statuses.items() if status >= 500)
    return {"malformed": count, "malformed_accepted": statuses[200], "server_errors": errors}


async def survive(site: Site, seed: int, kills: int, versions: int, ratings: int, requests: int) -> Json:
    havoc = Havoc(site, Random(seed))
    async with GatewayClient(site.config.url) as gateway:
        users = Users(gateway, Random(seed))
        await site.settle()
        async with asyncio.TaskGroup() as group:
            visits = [group.create_task(users.visit_for_ever()) for _ in range(_USERS)]
            await havoc.wreak(kills, lambda: min(site.published() / versions, len(users.ratings) / ratings))
            for visit in visits:
                visit.cancel()
        await site.recover()
        # A run that a killed learner held is taken again before this one ends.
        await gateway.command(f"/agents/{AGENT}/pause")
        await gateway.train(AGENT)
    found = corruptions(site)
    for problem in found:
        click.echo(problem, err=True)
    figures = {"kills": sum(havoc.kills.values()), **{f"kills: {kind}": n for kind, n in sorted(havoc.kills.items())}}
    figures |= {"versions": site.published(), "replies": len(users.completions), "ratings": len(users.ratings)}
    figures |= {"failed_requests": users.failures, "lost": lost(site, users), "corrupt": len(found)}
    return figures | await server_errors(site.config.url, next(iter(users.completions)), requests, Random(seed))


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--kills", type=click.IntRange(10), default=200, show_default=True, help="A tenth hit a save or a swap.")
@click.option(
    "--versions", type=click.IntRange(1), default=30, show_default=True, help="Published meanwhile, at least."
)
@click.option("--ratings", type=click.IntRange(1), default=5000, show_default=True, help="Likewise.")
@click.option("--malformed", "requests", type=click.IntRange(0), default=10_000, show_default=True)
@json_option
def main(seed: int, kills: int, versions: int, ratings: int, requests: int, as_json: bool) -> None:
    with TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        figures = asyncio.run(survive(site, seed, kills, versions, ratings, requests))
    report("faults", {"seed": seed} | figures, as_json)


if __name__ == "__main__":
    main()
