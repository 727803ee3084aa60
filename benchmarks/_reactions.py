"""What simulated customers do once they have seen where their ticket went."""

import json
from dataclasses import dataclass
from random import Random

from _pawl_core import Json
from benchmarks import _phrasings as phrasings
from benchmarks._banking import AGENT, Rule
from pawl_clients._apps import GatewayClient, Ticket

# What the agent says to a next message is not looked at.
_FOLLOW_UP_TOKENS = 1


@dataclass(frozen=True)
class Visit:
    ticket: Ticket
    record: Json
    liked: bool
    # The desk that the customer believes in: the right one, unless they are among the mistaken.
    wanted: str


def visit(rule: Rule, ticket: Ticket, record: Json, right: bool, flipped: float, rng: Random) -> Visit:
    liked, others = right != (rng.random() < flipped), [desk for desk in rule.desks if desk != ticket.label]
    if liked:
        return Visit(ticket, record, liked, _desk_used(record) or ticket.label)
    return Visit(ticket, record, liked, rng.choice(others) if right else ticket.label)


async def correct(gateway: GatewayClient, rule: Rule, visit: Visit, rng: Random) -> None:
    call = {"function": {"name": rule.tool, "arguments": {"desk": visit.wanted}}}
    correction = None if visit.liked else {"tool_calls": [call]}
    await gateway.openai.rate(visit.record["id"], "up" if visit.liked else "down", correction=correction)


async def comment(gateway: GatewayClient, rule: Rule, visit: Visit, rng: Random) -> None:
    used = _desk_used(visit.record)
    fitting = [each for each in phrasings.COMMENTS if "{wrong}" not in each or used not in (None, visit.wanted)]
    text = None if visit.liked else rng.choice(fitting).format(right=visit.wanted, wrong=used)
    await gateway.openai.rate(visit.record["id"], "up" if visit.liked else "down", comment=text)


async def write_again(gateway: GatewayClient, rule: Rule, visit: Visit, rng: Random) -> None:
    said = phrasings.NEUTRAL if rng.random() < 1 / 3 else phrasings.THANKS if visit.liked else phrasings.OBJECTIONS
    messages = [*visit.record["messages"], visit.record["reply"], {"role": "user", "content": rng.choice(said)}]
    await gateway.openai.chat.completions.create(model=AGENT, messages=messages, max_tokens=_FOLLOW_UP_TOKENS)


def _desk_used(record: Json) -> str | None:
    for step in record["steps"]:
        for call, result in zip(step["tool_calls"], step["tool_results"], strict=True):
            if not result["failed"]:
                return str(json.loads(call["function"]["arguments"])["desk"])
    return None
