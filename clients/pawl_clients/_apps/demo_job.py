"""The made-up job of `pawl demo`: restocking requests, written up under a house rule that the agent is never told."""

import json
from dataclasses import replace
from random import Random
from typing import Any

from pawl_clients._apps.simulator import Simulator, Ticket, TicketOutcome

DEMO_SYSTEM = "Record every request with the restock tool."
RULE = {"item": "the product alone, without its colour", "shelf": 'the letter S, a dash and the number, such as "S-14"'}

_TOOL: Any = {
    "type": "function",
    "function": {
        "name": "restock",
        "description": "Order more of a product.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": "string"} for name in RULE},
            "required": [*RULE],
        },
    },
}
_COLOURS = ["red", "blue", "green", "black", "white", "yellow"]
# The last few of each list are kept for the test, so that the score is for requests unlike any that were rated.
_PRODUCTS = [
    *("mugs", "towels", "candles", "pens", "plates", "socks", "folders", "bowls", "hats", "lamps", "pillows", "vases"),
    *("gloves", "umbrellas", "notebooks", "blankets"),
]
_WORDINGS = [
    "We are out of {} on shelf {}.",
    "Please order more {} for shelf {}.",
    "No {} left on shelf {}.",
    "The {} on shelf {} are running low.",
    "I need {} at shelf {}.",
    "Can we get {} for shelf number {}?",
    "Someone took the last {} from shelf {}.",
]
_UNSEEN_PRODUCTS, _UNSEEN_WORDINGS = 4, 2


def demo_tickets(rng: Random, training: int, testing: int) -> tuple[list[Ticket], list[Ticket]]:
    """Returns the training tickets and the test tickets. Each label is the right tool arguments, as JSON."""

    def draw(products: list[str], wordings: list[str]) -> Ticket:
        product, shelf = rng.choice(products), rng.randrange(1, 100)
        text = rng.choice(wordings).format(f"{rng.choice(_COLOURS)} {product}", shelf)
        return Ticket(text, json.dumps({"item": product, "shelf": f"S-{shelf}"}))

    return (
        [draw(_PRODUCTS[:-_UNSEEN_PRODUCTS], _WORDINGS[:-_UNSEEN_WORDINGS]) for _ in range(training)],
        [draw(_PRODUCTS[-_UNSEEN_PRODUCTS:], _WORDINGS[-_UNSEEN_WORDINGS:]) for _ in range(testing)],
    )


def arguments_in(reply: dict[str, Any]) -> Any:
    """The arguments of the reply's tool call, or None unless it made exactly one call, of `restock`."""
    calls = [call["function"] for call in reply.get("tool_calls") or []]
    return json.loads(calls[0]["arguments"]) if [call["name"] for call in calls] == ["restock"] else None


class Shopkeepers(Simulator):
    """Simulated users who offer the `restock` tool themselves, and correct the calls that they dislike."""

    async def _run_ticket(
        self, ticket: Ticket, model: str, temperature: float | None, seed: int, flip: bool | None
    ) -> TicketOutcome:
        reply = await self._complete(ticket, model, temperature, seed, tools=[_TOOL])
        message = reply.choices[0].message.model_dump()
        given = arguments_in(message)
        outcome = TicketOutcome(
            given == json.loads(ticket.label), isinstance(given, dict) and given.keys() == RULE.keys()
        )
        if flip is not None:
            liked = outcome.right != flip
            correction = {"tool_calls": [{"function": {"name": "restock", "arguments": ticket.label}}]}
            await self.gateway.openai.rate(
                reply.id, "up" if liked else "down", correction=None if liked or outcome.right else correction
            )
        return replace(outcome, record=message)
