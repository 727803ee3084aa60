"""A client for vLLM's HTTP API, which the embedded engine speaks too."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from itertools import takewhile
from urllib.parse import urlsplit

import aiohttp
import orjson

from pawl_core._config.secrets import ENGINE_KEY, engine_key
from pawl_core._errors import ApiError, first_line
from pawl_core._records import Json

# vLLM fills what a request leaves out from the model's generation_config.json, and the log would not show it.
NEUTRAL_SAMPLING: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}

_QUICK = aiohttp.ClientTimeout(total=5)
# The caller sets the deadline.
_SLOW = aiohttp.ClientTimeout(sock_connect=5)
# A stream's first event holds the whole prompt's token ids.
_MAX_EVENT_BYTES = 2**24


class EngineUnreachableError(ApiError):
    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(status, message, code="engine_unavailable")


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
        elif status == 401:
            # Not in its own words, which might quote the key.
            super().__init__(502, f"The engine answered 401. Set {ENGINE_KEY} to its key (vLLM's --api-key).")
        else:
            hint = " Check engine.model, vLLM's --served-model-name and engine.urls." if status == 404 else ""
            super().__init__(429 if status == 429 else 502, f"The engine answered {status}: {message}{hint}")


def model_problem(engine: str, models: list[Json], wanted: str) -> str | None:
    if wanted in {model["id"] for model in models}:
        return None
    served = ", ".join(model["id"] for model in models if not model.get("parent")) or "no model"
    return (
        f"The engine at {engine} serves {served}, and engine.model is {wanted}. "
        "Change engine.model, or vLLM's --model or --served-model-name."
    )


def _is_done(line: bytearray) -> bool:
    return line[5:16].strip() == b"[DONE]"


class EngineClient:
    def __init__(self, url: str) -> None:
        self._url = url
        parts = urlsplit(url)
        self.name = parts.netloc.rpartition("@")[2] + parts.path

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, because it needs the running event loop."""
        key = engine_key()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # vLLM closes idle connections after 5 s.
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def check_health(self) -> None:
        try:
            async with self._request("/health", None, _QUICK):
                pass
        except EngineRefusalError as refusal:
            raise self._unreachable(f"its /health gave {refusal.engine_status}") from refusal

    async def models(self) -> list[Json]:
        async with self._request("/v1/models", None, _QUICK) as response:
            match orjson.loads(await response.read()):
                case {"data": list(models)}:
                    return models
        raise ApiError(502, f"The server at {self.name} lists no models. Check engine.urls.")

    async def load_adapter(self, name: str, path: str) -> None:
        async with self._request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, _SLOW):
            pass

    async def unload_adapter(self, name: str) -> None:
        async with self._request("/v1/unload_lora_adapter", {"lora_name": name}, _QUICK):
            pass

    async def complete(self, body: Json) -> Json:
        async with self._request("/v1/chat/completions", body, _SLOW) as response:
            return dict(orjson.loads(await response.read()))

    async def stream(self, body: Json) -> AsyncGenerator[list[Json]]:
        """The chunks of a streamed reply, as many at a time as have arrived."""
        async with self._request("/v1/chat/completions", body, _SLOW) as response:
            unended = bytearray()
            async for data in response.content.iter_any():
                unended += data
                if len(unended) > _MAX_EVENT_BYTES:
                    raise ApiError(502, f"The engine sent an event of over {_MAX_EVENT_BYTES >> 20} MiB.")
                if b"\n" not in data:
                    continue
                *lines, unended = unended.split(b"\n")
                chunks = [orjson.loads(line[5:]) for line in lines if line.startswith(b"data:") and not _is_done(line)]
                good = list(takewhile(lambda chunk: "error" not in chunk, chunks))
                yield good
                if len(good) < len(chunks):
                    raise EngineRefusalError(500, orjson.dumps(chunks[len(good)]))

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
        except aiohttp.ClientConnectorError as error:
            # Its own text repeats the address twice, among aiohttp's settings.
            refused = isinstance(error.os_error, ConnectionRefusedError)
            raise self._unreachable("connection refused" if refused else first_line(error.os_error)) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(first_line(error)) from error
        except orjson.JSONDecodeError as error:
            raise ApiError(502, "The engine's reply is not JSON. Check engine.urls.") from error

    def _unreachable(self, cause: str) -> EngineUnreachableError:
        advice = "Start it (`pawl up`, `pawl engine` or vLLM), or check engine.urls."
        return EngineUnreachableError(f"The engine at {self.name} is not answering ({cause}). {advice}")
