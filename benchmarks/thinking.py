"""Takes a real thinking model once round the loop: tool calls, corrections, and a version through the gate."""

import asyncio
import json
import shlex
from functools import partial
from pathlib import Path
from statistics import fmean

import click

from _pawl_core import Json
from benchmarks._journal import Journal, folder_option, workplace
from benchmarks._report import json_option, report
from pawl_cli._supervision.scratch import run_watched, scratch_pawl
from pawl_clients._apps import GatewayClient
from pawl_mcp_servers.helpdesk import TOOL

AGENT, DESK = "support", "accounts"
# A made-up house rule sends late cards to a desk that no model would guess.
CORRECTED = [
    "My new card has not arrived.",
    "I ordered a card two weeks ago and it is still not here.",
    "When will my card be delivered?",
    "The card that you posted never came.",
    "I am still waiting for my replacement card.",
    "Has my card been sent yet?",
    "Nothing has come in the post. Where is my card?",
    "My card was due on Monday and there is no sign of it.",
]
UNSEEN = [
    "It has been ten days and my card has not turned up.",
    "Can you tell me where my new card has got to?",
    "I have not received the card that I asked for.",
    "The delivery of my card is late.",
]
_CORRECTION = {"tool_calls": [{"function": {"name": TOOL, "arguments": {"desk": DESK}}}]}


async def ask(client: GatewayClient, model: str, tickets: list[str]) -> Json:
    async def one(seed: int, ticket: str) -> Json:
        reply = await client.openai.chat.completions.create(
            model=model, messages=[{"role": "user", "content": ticket}], seed=seed
        )
        (step,) = (await client.admin(f"/interactions/{reply.id}"))["steps"]
        desks = [json.loads(call["function"]["arguments"]).get("desk") for call in step["tool_calls"]]
        return {"id": reply.id, "desks": desks, "thought_words": len(step["reasoning"].split())}

    return {"replies": await asyncio.gather(*(one(*each) for each in enumerate(tickets)))}


async def correct(client: GatewayClient, replies: list[Json]) -> Json:
    for reply in replies:
        if reply["desks"] != [DESK]:
            await client.openai.rate(reply["id"], correction=_CORRECTION)
    run = await client.train(AGENT)
    kept = {name: run["metrics"].get(name) for name in ("new", "left_out", "kept", "gate")}
    return {"version": run["version"], "reason": run["reason"], **kept}


async def go_round(client: GatewayClient, journal: Journal) -> Json:
    async with client:
        before = (await journal.stage("base", partial(ask, client, AGENT, UNSEEN + CORRECTED)))["replies"]
        run = await journal.stage("run", partial(correct, client, before[len(UNSEEN) :]))
        if not run["version"]:
            raise click.ClickException(f"the run made no version: {run['reason']}")
        after = (await journal.stage("trained", partial(ask, client, f"{AGENT}@{run['version']}", UNSEEN)))["replies"]
    figures: Json = {"gate": run["gate"]["verdict"], "learned_from": run["new"]}
    for prefix, replies in (("base_", before[: len(UNSEEN)]), ("", after)):
        figures[f"{prefix}accuracy"] = fmean(reply["desks"] == [DESK] for reply in replies)
        figures[f"{prefix}thought_words"] = fmean(reply["thought_words"] for reply in replies)
    return figures | {"seconds": journal.total("seconds")}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM3-3B", show_default=True)
@click.option("--vllm-command", envvar="PAWL_TEST_VLLM", help="[default: $PAWL_TEST_VLLM, or the embedded engine]")
@folder_option
@json_option
def main(model: str, vllm_command: str | None, folder: Path | None, as_json: bool) -> None:
    agent = {"system": "Route every ticket.", "mcp_servers": ["helpdesk"], "thinking": True, "max_tokens": 600}
    settings = {
        "engine": {"model": model, "context_tokens": 2048, "vllm_command": shlex.split(vllm_command or "")},
        # These keep a model of this size within a small machine's memory and time.
        "learner": {"dtype": "bfloat16", "batch_size": 1},
        "gate": {"rehearsal": 0},
        "agents": {AGENT: agent | {"max_steps": 1}},
    }
    with workplace(folder, {"model": model}) as (home, journal), scratch_pawl(home, settings, gated=True) as pawl:
        figures = run_watched(pawl, go_round(GatewayClient(pawl.config.url), journal))
    report("thinking", figures, as_json)


if __name__ == "__main__":
    main()
