"""Users who send labelled tickets to an agent, and rate what it does with them."""

import asyncio
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import openai
from openai.types.chat import ChatCompletion

from pawl_clients._apps.api import GatewayClient, cause

# A client cannot know the model's format, so this is any tag that speaks of a tool call.
_CALL_TAG = re.compile(r"[<\[][^\w/\s]?tool[^\sa-z]?call\S*?[>\]]", re.IGNORECASE)
_THOUGHT_TOKENS = 2048


@dataclass(frozen=True)
class Ticket:
    text: str
    label: str


@dataclass(frozen=True)
class TicketOutcome:
    right: bool = False
    # The agent made exactly one tool call, and its server accepted it.
    valid_call: bool = False
    error: str | None = None
    # The logged interaction, or in the demo just the reply's message.
    record: dict[str, Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class SimulationScore:
    outcomes: list[TicketOutcome]

    @property
    def accuracy(self) -> float:
        return sum(outcome.right for outcome in self.outcomes) / len(self.outcomes)

    @property
    def valid_calls(self) -> float:
        return sum(outcome.valid_call for outcome in self.outcomes) / len(self.outcomes)

    @property
    def errors(self) -> list[str]:
        return [outcome.error for outcome in self.outcomes if outcome.error]


def judge(steps: list[dict[str, Any]], label: str) -> TicketOutcome:
    """With tools, the agent must make exactly one call, with the label as an argument. Without, it must say it."""
    if not steps[0]["tools"]:
        return TicketOutcome(right=_same(steps[-1]["content"], label))
    calls = [call for step in steps for call in step["tool_calls"]]
    failed = any(result["failed"] for step in steps for result in step["tool_results"])
    unparsed = any(_CALL_TAG.search(step["content"]) for step in steps)
    if len(calls) != 1 or failed or unparsed:
        return TicketOutcome()
    arguments = json.loads(calls[0]["function"]["arguments"] or "{}")
    return TicketOutcome(right=any(_same(str(value), label) for value in arguments.values()), valid_call=True)


def _same(reply: str, label: str) -> bool:
    """Compares two texts, ignoring letter case, character width and punctuation."""
    first, second = (re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()) for text in (reply, label))
    return first == second


@dataclass
class Simulator:
    gateway: GatewayClient
    agent: str
    rng: Random
    concurrency: int = 32
    # For the reply. Once the agent is seen to think, it gets more for that.
    max_tokens: int | None = None
    on_ticket: Callable[[], None] = lambda: None
    # Each ticket is sent and rated by one of these users. If there are none, requests name no user.
    users: Sequence[str] = ()
    _thought_tokens: int = field(default=0, init=False)

    async def play(self, tickets: Sequence[Ticket], temperature: float | None, noise: float) -> SimulationScore:
        """Sends and rates each ticket. A share `noise` of the thumbs are flipped."""
        flips = [self.rng.random() < noise for _ in tickets]
        return await self._send(tickets, self.agent, temperature, flips)

    async def score(
        self, tickets: Sequence[Ticket], version: str | None = None, temperature: float = 0
    ) -> SimulationScore:
        """Sends each ticket and scores the reply, without posting a rating."""
        model = f"{self.agent}@{version}" if version else self.agent
        return await self._send(tickets, model, temperature, [None] * len(tickets))

    async def _send(
        self, tickets: Sequence[Ticket], model: str, temperature: float | None, flips: Sequence[bool | None]
    ) -> SimulationScore:
        seeds = [self.rng.getrandbits(31) for _ in tickets]
        pending = iter(enumerate(tickets))
        outcomes = [TicketOutcome()] * len(tickets)

        async def user() -> None:
            for at, ticket in pending:
                try:
                    outcomes[at] = await self._run_ticket(ticket, model, temperature, seeds[at], flips[at])
                except openai.APIError as error:
                    outcomes[at] = TicketOutcome(error=cause(error))
                self.on_ticket()

        await asyncio.gather(*(user() for _ in range(self.concurrency)))
        return SimulationScore(outcomes)

    async def _run_ticket(
        self, ticket: Ticket, model: str, temperature: float | None, seed: int, flip: bool | None
    ) -> TicketOutcome:
        reply = await self._complete(ticket, model, temperature, seed)
        # A real user sees where the ticket went. A simulated one reads it from the log.
        record = await self.gateway.admin(f"/interactions/{reply.id}")
        outcome = judge(record["steps"], ticket.label)
        if flip is not None:
            await self.gateway.rate(reply.id, up=outcome.right != flip)
        return replace(outcome, record=record)

    async def _complete(
        self, ticket: Ticket, model: str, temperature: float | None, seed: int, tools: Any = openai.omit
    ) -> ChatCompletion:
        room = self._thought_tokens
        reply = await self.gateway.openai.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": ticket.text}],
            tools=tools,
            temperature=temperature,
            max_completion_tokens=self.max_tokens and self.max_tokens + room,
            seed=seed,
            user=self.users[seed % len(self.users)] if self.users else openai.omit,
        )
        if self.max_tokens and not room and getattr(reply.choices[0].message, "reasoning", None):
            self._thought_tokens = _THOUGHT_TOKENS
            if reply.choices[0].finish_reason == "length":
                return await self._complete(ticket, model, temperature, seed, tools)
        return reply
