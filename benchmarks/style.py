"""How well an agent that writes prose, and starts competent, learns a house style from thumbs on its last reply."""

import asyncio
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import click

from _pawl_core import Json
from benchmarks._banking import AGENT, data_option, every_intent
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import json_option, report
from benchmarks.learning import FLIPPED, THUMBS_PER_RUN
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient

_SYSTEM = "You answer the customers of a bank, in one or two short sentences."
_FOLLOW_UPS = [
    "How long will that take?",
    "Is there a fee for that?",
    "I tried that, and it did not work.",
    "Can I do that in the app?",
    "That is not good enough.",
    "What do you need from me?",
    "Why did this happen?",
    "Can I talk to someone?",
]
_TEMPERATURE, _MAX_TOKENS = 0.7, 64
_RATED_IF_BAD, _RATED_IF_GOOD = 0.8, 0.4
_FORBIDDEN = re.compile(r"sorry|apolog|unfortunately", re.IGNORECASE)
_WORDS = range(4, 41)


def is_in_style(reply: str) -> bool:
    """No apologies. The rest is so that saying nothing, or rambling until cut off, does not pass."""
    return not _FORBIDDEN.search(reply) and len(reply.split()) in _WORDS and reply.rstrip().endswith((".", "?", "!"))


@dataclass(frozen=True)
class Talk:
    last_id: str
    last_reply: str


@dataclass(frozen=True)
class Course:
    url: str
    journal: Journal
    seed: int

    async def take(self, training: list[str], testing: list[str]) -> Json:
        stage = self.journal.stage
        async with GatewayClient(self.url) as gateway:
            before = await stage("base", partial(self._score, gateway, testing))
            for start in range(0, len(training), 2 * THUMBS_PER_RUN):
                tickets = training[start : start + 2 * THUMBS_PER_RUN]
                await stage(f"to {start + len(tickets)}", partial(self._play, gateway, tickets, start))
                await stage(f"run at {start + len(tickets)}", partial(self._train, gateway))
            after = await stage("live", partial(self._score, gateway, testing))
        figures = {f"base_{name}": before[name] for name in ("in_style", "words", "distinct")}
        figures |= {name: after[name] for name in ("in_style", "words", "distinct")}
        figures["failures_removed"] = (after["in_style"] - before["in_style"]) / (1 - before["in_style"] or 1)
        return figures | {total: round(self.journal.total(total)) for total in ("ratings", "seconds")}

    async def _play(self, gateway: GatewayClient, tickets: list[str], start: int) -> Json:
        rng, ratings = Random(f"{self.seed} {start}"), 0
        talks = await _talks(gateway, tickets, rng)
        for talk in talks:
            good = is_in_style(talk.last_reply)
            if rng.random() < (_RATED_IF_GOOD if good else _RATED_IF_BAD):
                await gateway.rate(talk.last_id, up=good != (rng.random() < FLIPPED))
                ratings += 1
        return _figures(talks) | {"ratings": ratings}

    async def _score(self, gateway: GatewayClient, tickets: list[str]) -> Json:
        return _figures(await _talks(gateway, tickets, Random(self.seed)))

    async def _train(self, gateway: GatewayClient) -> Json:
        run = await gateway.train(AGENT)
        return {"outcome": run["version"] or run["reason"], **{n: run["metrics"].get(n) for n in ("kept", "after")}}


async def _talks(gateway: GatewayClient, tickets: list[str], rng: Random) -> list[Talk]:
    at_once = asyncio.Semaphore(64)

    async def talk(ticket: str, follow_up: str, seed: int) -> Talk:
        messages: list[Json] = []
        async with at_once:
            for text in (ticket, follow_up):
                messages.append({"role": "user", "content": text})
                reply = await gateway.openai.chat.completions.create(
                    model=AGENT,
                    messages=messages,
                    temperature=_TEMPERATURE,
                    max_tokens=_MAX_TOKENS,
                    seed=seed + len(messages),
                )
                messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
        return Talk(reply.id, messages[-1]["content"])

    return await asyncio.gather(*(talk(each, rng.choice(_FOLLOW_UPS), rng.getrandbits(30)) for each in tickets))


def _figures(talks: list[Talk]) -> Json:
    """`distinct` shows a model that has settled on one safe sentence."""
    replies = [talk.last_reply for talk in talks]
    return {
        "in_style": fmean(map(is_in_style, replies)),
        "words": round(fmean(len(reply.split()) for reply in replies), 1),
        "distinct": len(set(replies)) / len(replies),
    }


@click.command(help=__doc__)
@data_option
@click.option("--seed", default=0, show_default=True, help="Picks the tickets, the raters and the sampling.")
@click.option("--conversations", type=click.IntRange(0), default=384, show_default=True)
@click.option("--tested", type=click.IntRange(1), default=192, show_default=True, help="Conversations to score.")
@click.option("--validate", is_flag=True, help="For tuning: score spare training rows, not the test.")
@folder_option
@json_option
def main(
    data: Path, seed: int, conversations: int, tested: int, validate: bool, folder: Path | None, as_json: bool
) -> None:
    tickets, unseen = ([each.text for each in every_intent(data).tickets(split)] for split in ("train", "test"))
    Random(seed).shuffle(tickets)
    testing = tickets[-tested:] if validate else Random(0).sample(unseen, tested)
    settings = {"seed": seed, "conversations": conversations, "tested": tested, "validate": validate}
    with (
        workplace(folder, settings) as (home, journal),
        scratch_pawl(home, {"agents": {AGENT: {"system": _SYSTEM}}}) as pawl,
    ):
        figures = run_watched(pawl, Course(pawl.config.url, journal, seed).take(tickets[:conversations], testing))
    report("style", settings | figures, as_json)


if __name__ == "__main__":
    main()
