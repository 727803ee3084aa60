"""What `benchmarks.jobs` teaches and scores: Pawl, or a baseline in its place."""

from typing import Protocol

from openai import AsyncOpenAI, omit
from openai.types.chat import ChatCompletion

from _pawl_core import Json
from benchmarks._jobs import Row
from pawl_clients._apps import GatewayClient

AGENT = "agent"
MAX_TOKENS = 128


class Contestant(Protocol):
    async def answer(self, row: Row, version: str | None, **fields: object) -> ChatCompletion:
        """As that version, or else as users would be answered. `fields` go into the request."""

    async def hear(self, row: Row, reply: ChatCompletion, feedback: Json, user: str) -> None: ...

    async def train(self) -> Json:
        """Returns what is worth noting, with the name of the version that is then `live`."""


async def complete(client: AsyncOpenAI, model: str, row: Row, fields: Json) -> ChatCompletion:
    return await client.chat.completions.create(
        model=model, messages=row.messages, tools=row.tools or omit, max_completion_tokens=MAX_TOKENS, **fields
    )


def message_of(reply: ChatCompletion) -> Json:
    message = reply.choices[0].message.model_dump(include={"role", "content", "tool_calls"}, exclude_none=True)
    return {"content": ""} | {name: value for name, value in message.items() if value}


class PawlContestant:
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    async def answer(self, row: Row, version: str | None, **fields: object) -> ChatCompletion:
        return await complete(self._gateway.openai, f"{AGENT}@{version}" if version else AGENT, row, fields)

    async def hear(self, row: Row, reply: ChatCompletion, feedback: Json, user: str) -> None:
        await self._gateway.openai.rate(reply.id, user=user, **feedback)

    async def train(self) -> Json:
        run = await self._gateway.train(AGENT)
        metrics = run["metrics"]
        figures = {"outcome": run["version"] or run["reason"]}
        figures |= {name: metrics.get(name) for name in ("new", "left_out", "amended", "kept", "after")}
        if exam := metrics.get("gate"):
            figures["gate"] = f"{exam['verdict']}: {exam['reason']}"
        return figures | {"live": (await self._gateway.admin(f"/agents/{AGENT}"))["live"]}
