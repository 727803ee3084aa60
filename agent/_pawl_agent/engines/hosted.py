"""A client for a judge or a teacher, which may be any OpenAI-compatible server."""

import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

import orjson

from _pawl_agent.engines.client import NEUTRAL_SAMPLING
from _pawl_agent.engines.pool import OnChunk
from _pawl_core import TEACHER, ApiError, Json
from _pawl_core.config import EndpointConfig, key_variable

log = logging.getLogger(__name__)

_OPENAI_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stream", "stream_options"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop", "seed", "reasoning_effort"),
)


class HostedModel:
    def __init__(self, role: Literal["judge", "teacher"], name: str, config: EndpointConfig) -> None:
        from openai import AsyncOpenAI  # Slow to import, and most gateways never need it.

        self.model = config.model
        self.title = f"the judge {name}" if role == "judge" else f"the teacher of {name}"
        self._variable = key_variable(role, name)
        self._key = os.environ.get(self._variable, "").strip()
        # With no key at all, the SDK would send the user's own OpenAI key.
        self._client = AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=0
        )

    async def aclose(self) -> None:
        await self._client.close()

    async def chat(self, body: Json) -> AsyncGenerator[Json]:
        """Yields the chunks of a streamed reply, or a whole reply as one chunk."""
        import httpx2
        from openai import APIError, AsyncStream

        body = body | {"model": self.model}
        try:
            if not body.get("stream"):
                yield self._checked(await self._client.post("/chat/completions", cast_to=object, body=body))
                return
            async with await self._client.post(
                "/chat/completions", cast_to=object, body=body, stream=True, stream_cls=AsyncStream[object]
            ) as chunks:
                async for chunk in chunks:
                    yield self._checked(chunk)
        except (APIError, httpx2.HTTPError, ValueError) as error:
            raise self._as_api_error(error) from None

    async def chat_as_engine(self, body: Json, on_chunk: OnChunk) -> None:
        """Stands in for an engine. It sends only OpenAI's fields, and none at its default, which some models refuse."""
        request = {key: body[key] for key in _OPENAI_FIELDS if key in body and body[key] != NEUTRAL_SAMPLING.get(key)}
        if "max_tokens" in body:
            request["max_completion_tokens"] = body["max_tokens"]
        try:
            async with aclosing(self.chat(request)) as chunks:
                async for chunk in chunks:
                    await on_chunk(TEACHER, orjson.dumps(chunk))
        except ApiError as error:
            if error.status != 400:  # A 400 is the client's fault, and may quote its words.
                log.warning("%s", error)
            raise

    async def problem(self) -> str | None:
        """Sends one short request, and returns why it failed, if it did."""
        body = {"messages": [{"role": "user", "content": "Say OK."}], "max_completion_tokens": 16}
        try:
            async for _ in self.chat(body):
                pass
        except ApiError as error:
            return str(error)
        return None

    def _checked(self, reply: object) -> Json:
        if not isinstance(reply, dict):
            raise ValueError
        return reply

    def _as_api_error(self, error: Exception) -> ApiError:
        status, body = getattr(error, "status_code", None), getattr(error, "body", None)
        if status in (400, 413, 422):
            message = str(body.get("message") if isinstance(body, dict) else body)[:500]
            message = message.replace(self._key, "…") if self._key else message
            code = getattr(error, "code", None)
            return ApiError(400, f"{self.title} refused the request: {message}", code=code and str(code))
        if status in (401, 403):  # The server's message is dropped, since it might quote the key.
            return ApiError(502, f"{self.title} answered {status}; set {self._variable} to its key")
        if status == 404:
            return ApiError(502, f"{self.title} answered 404; check its model, and its url, which usually ends in /v1")
        if status:
            return ApiError(429 if status == 429 else 502, f"{self.title} answered {status}")
        return ApiError(502, f"{self.title} gave no usable answer ({type(error).__name__}); check its url")
