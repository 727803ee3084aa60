"""Any OpenAI-compatible server that is not an engine: a judge, or a teacher."""

import os
from collections.abc import AsyncGenerator
from typing import Literal

from _pawl_core import ApiError, Json
from _pawl_core.config import EndpointConfig, key_variable


class HostedModel:
    def __init__(self, role: Literal["judge", "teacher"], name: str, config: EndpointConfig) -> None:
        from openai import AsyncOpenAI  # Slow to import, and most gateways never need it.

        self.model = config.model
        self.title = f"the judge {name}" if role == "judge" else f"the teacher of {name}"
        self._variable = key_variable(role, name)
        self._key = os.environ.get(self._variable, "").strip()
        # Never without a key, or the SDK would send the user's OpenAI key in its place.
        self._client = AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=0
        )

    async def aclose(self) -> None:
        await self._client.close()

    async def chat(self, body: Json) -> AsyncGenerator[Json]:
        """The chunks of a streamed reply, or a whole reply as one."""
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
            raise self._failure(error) from None

    async def problem(self) -> str | None:
        """By one short request."""
        try:
            async for _ in self.chat(
                {"messages": [{"role": "user", "content": "Say OK."}], "max_completion_tokens": 16}
            ):
                pass
        except ApiError as error:
            return str(error)
        return None

    def _checked(self, reply: object) -> Json:
        if not isinstance(reply, dict):
            raise ValueError
        return reply

    def _failure(self, error: Exception) -> ApiError:
        status, body = getattr(error, "status_code", None), getattr(error, "body", None)
        if status in (400, 413, 422):
            said = str(body.get("message") if isinstance(body, dict) else body)[:500]
            said = said.replace(self._key, "…") if self._key else said
            code = getattr(error, "code", None)
            return ApiError(400, f"{self.title} refused the request: {said}", code=code and str(code))
        if status in (401, 403):  # Not in its own words, which might quote the key.
            return ApiError(502, f"{self.title} answered {status}; set {self._variable} to its key")
        if status == 404:
            return ApiError(502, f"{self.title} answered 404; check its model, and its url, which usually ends in /v1")
        if status:
            return ApiError(429 if status == 429 else 502, f"{self.title} answered {status}")
        return ApiError(502, f"{self.title} gave no usable answer ({type(error).__name__}); check its url")
