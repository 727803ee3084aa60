"""A client for vLLM's HTTP API, which the embedded engine speaks too."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import aiohttp
import orjson

from pawl_core._errors import ApiError, first_line
from pawl_core._records import Json

_QUICK = aiohttp.ClientTimeout(total=5)
_LOADING = aiohttp.ClientTimeout(total=120)
# A reply may queue and generate for any length of time; its client decides when to give up.
_GENERATING = aiohttp.ClientTimeout(sock_connect=5)
# A stream's first event holds the whole prompt's token ids.
_MAX_EVENT_BYTES = 2**24


class EngineUnreachableError(ApiError):
    def __init__(self, cause: str) -> None:
        message = f"The engine is not answering ({cause}). Start it with `pawl engine`, or check engine.urls."
        super().__init__(503, message, code="engine_unavailable")


class EngineRefusalError(ApiError):
    """The engine's own error. A fault in the request keeps its status; any other is the gateway's 502."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            error = orjson.loads(body)["error"]
            message, code, param = str(error["message"]), error.get("code"), error.get("param")
        except (orjson.JSONDecodeError, KeyError, TypeError):
            message, code, param = body[:500].decode(errors="replace"), None, None
        self.engine_status = status
        self.cause = message
        if status in (400, 413, 422):
            super().__init__(400, message, code=code if isinstance(code, str) else None, param=param)
        else:
            hint = " Check engine.model and engine.urls." if status == 404 else ""
            super().__init__(429 if status == 429 else 502, f"The engine answered {status}: {message}{hint}")


class EngineClient:
    def __init__(self, url: str) -> None:
        self._url = url

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, because it needs the running event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # vLLM closes idle connections after 5 s.
            headers={"content-type": "application/json"},
            read_bufsize=_MAX_EVENT_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def check_health(self) -> None:
        async with self._request("/health", None, _QUICK):
            pass

    async def models(self) -> list[Json]:
        async with self._request("/v1/models", None, _QUICK) as response:
            return list(orjson.loads(await response.read())["data"])

    async def load_adapter(self, name: str, path: str) -> None:
        async with self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, _LOADING):
            pass

    async def unload_adapter(self, name: str) -> None:
        async with self._request("/v1/unload_lora_adapter", {"lora_name": name}, _QUICK):
            pass

    async def chat(self, body: Json) -> AsyncGenerator[Json]:
        """The chunks of a streamed reply, or a whole reply as one."""
        async with self._request("/v1/chat/completions", body, _GENERATING) as response:
            if not body.get("stream"):
                yield orjson.loads(await response.read())
                return
            async for line in response.content:
                field, _, data = line.strip().partition(b":")
                if field != b"data" or data.strip() == b"[DONE]":
                    continue
                chunk = orjson.loads(data)
                if "error" in chunk:
                    raise EngineRefusalError(500, data)
                yield chunk

    @asynccontextmanager
    async def _request(
        self, path: str, body: Json | None, limits: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            async with self._session.request(method, self._url + path, data=data, timeout=limits) as response:
                if response.status != 200:
                    raise EngineRefusalError(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineUnreachableError(first_line(error)) from error
        except orjson.JSONDecodeError as error:
            raise ApiError(502, "The engine's reply is not JSON. Check engine.urls.") from error
