"""Pawl's routes beyond OpenAI's, called through the OpenAI SDK."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import openai

from pawl_clients._errors import ClientError

_POLL_SECONDS = 0.5
# A busy laptop answers a full batch slowly.
_REPLY_SECONDS = 1800


class Gateway:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        client_key, admin_key = os.environ.get("PAWL_API_KEY"), os.environ.get("PAWL_ADMIN_KEY")
        # No retries, so that every failure is seen and counted.
        self.openai = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=client_key or admin_key or "none", max_retries=0, timeout=_REPLY_SECONDS
        )
        self._admin = self.openai.with_options(base_url=f"{self.url}/admin", api_key=admin_key or client_key or "none")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.openai.close()

    async def rate(self, reply_id: str, *, up: bool) -> None:
        await self.openai.post("/feedback", cast_to=object, body={"id": reply_id, "rating": "up" if up else "down"})

    async def order(self, path: str, **fields: Any) -> Any:
        return await self._admin.post(path, cast_to=object, body=fields)

    async def admin(self, path: str) -> Any:
        return await self._admin.get(path, cast_to=object)

    async def train(self, agent: str) -> dict[str, Any]:
        """Asks for a run, and returns it once it has ended."""
        return await self.ended((await self.order(f"/agents/{agent}/train"))["id"])

    async def ended(self, run_id: str) -> dict[str, Any]:
        while True:
            run = await self.admin(f"/runs/{run_id}")
            if run["status"] not in ("queued", "running"):
                return dict(run)
            await asyncio.sleep(_POLL_SECONDS)

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APIConnectionError as error:
            raise ClientError(f"no gateway answers at {self.url}; start one with `pawl up`") from error
        except openai.APIStatusError as error:
            raise ClientError(cause(error)) from error


def cause(error: openai.APIError) -> str:
    return str(error.body.get("message")) if isinstance(error.body, dict) else error.message
