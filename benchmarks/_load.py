"""Simulated users who stream replies from a cluster and rate them. Each request goes to a random live gateway."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random

import httpx2
import openai

from benchmarks._cluster import AGENT, TICKET, Cluster, Process
from pawl_clients._apps import GatewayClient


@dataclass
class Request:
    gateway: Process
    sent: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    error: str | None = None
    # These are set only for a chat request.
    id: str | None = None
    version: str | None = None
    first_token_seconds: float | None = None

    def was_under_way_on(self, process: Process) -> bool:
        """Returns whether `process` was killed while this request was in flight."""
        return any(self.sent <= moment <= self.ended for moment in process.killed_at)


class Users:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.chats: list[Request] = []
        self.ratings: list[Request] = []
        # The ratings that a gateway acknowledged with a 200, by reply id.
        self.acknowledged: dict[str, str] = {}
        self._clients = {gateway: GatewayClient(gateway.url) for gateway in cluster.gateways}
        self._rng = Random(seed)

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.openai.close()

    def client(self) -> GatewayClient:
        return self._clients[self._any_gateway()]

    @asynccontextmanager
    async def streaming(self, count: int) -> AsyncIterator[None]:
        """Each user sends a new request as soon as the last has ended."""
        busy = True

        async def user() -> None:
            while busy:
                await self.visit()

        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(user())
            try:
                yield
            finally:
                busy = False

    async def visit(self) -> Request:
        """Streams one reply and rates it on any gateway. One reply in four is rated while it still streams."""
        chat, early, finished = Request(self._any_gateway()), self._rng.random() < 0.25, False
        async with self._recorded(chat, self.chats):
            create = self._clients[chat.gateway].openai.chat.completions.create
            async with await create(model=AGENT, messages=TICKET, stream=True, timeout=60) as stream:
                chat.version = stream.response.headers["x-pawl-version"]
                async for chunk in stream:
                    chat.id, choice = chunk.id, chunk.choices[0]
                    finished |= choice.finish_reason is not None
                    if choice.delta.content and chat.first_token_seconds is None:
                        chat.first_token_seconds = time.monotonic() - chat.sent
                        if early:
                            await self._rate(chunk.id)
            if not finished:
                chat.error = "the stream ended early"
        if chat.id and not (early or chat.error):
            await self._rate(chat.id)
        return chat

    async def _rate(self, reply_id: str) -> None:
        request, up = Request(self._any_gateway()), self._rng.random() < 0.5
        async with self._recorded(request, self.ratings):
            await self._clients[request.gateway].rate(reply_id, up=up)
            self.acknowledged[reply_id] = "up" if up else "down"

    @asynccontextmanager
    async def _recorded(self, request: Request, requests: list[Request]) -> AsyncIterator[None]:
        try:
            yield
        except (openai.APIError, httpx2.TransportError) as error:
            request.error = repr(error)
        request.ended = time.monotonic()
        requests.append(request)

    def _any_gateway(self) -> Process:
        return self._rng.choice([gateway for gateway in self._clients if gateway.is_up])
