"""HTTP plumbing that the gateway and the engine share."""

import asyncio
import hmac
import ipaddress
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import urlsplit

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pawl_core._errors import ApiError, describe_invalid

MAX_BODY_BYTES = 32 * 2**20
# Checking one takes microseconds of the event loop, and a body could hold millions.
MAX_OBJECTS = 200_000
MAX_DEPTH = 128
MAX_LENGTHS = {"messages": 10_000, "input": 10_000, "tools": 1_024}
SSE_DONE = b"data: [DONE]\n\n"

_MAX_UNSENT_BYTES = 2**16

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def error_response(error: ApiError) -> Response:
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return json_response(error.body(), error.status, retry | error.headers)


def sse(event: Any) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


def response_to(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case HTTPException():
            return error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))
        case RequestValidationError():
            return error_response(ApiError(400, describe_invalid(error.errors())[1]))
        case ClientDisconnect():
            return Response(status_code=499)
    return error_response(ApiError(500, f"Internal error ({type(error).__name__}); the server's log has details."))


def with_shortcut(app: ASGIApp, path: str, post: Callable[[Request], Awaitable[Response]]) -> ASGIApp:
    """One route that is spared FastAPI's layers, since it takes nearly all the traffic."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != path or scope["method"] != "POST":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await post(request)
        except Exception as error:
            if not isinstance(error, ApiError | ClientDisconnect):
                logging.getLogger(__name__).exception("POST %s failed", path)
            response = response_to(request, error)
        return await response(scope, receive, send)

    return dispatch


def new_app(**options: Any) -> FastAPI:
    """An app whose every error has OpenAI's shape."""

    async def handle(request: Request, error: Exception) -> Response:
        return response_to(request, error)

    kinds = (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    return FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(kinds, handle), **options)


def too_large(limit: int) -> ApiError:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return ApiError(413, f"The request body is over the limit of {size}.")


async def read_body(request: Request, model: type[Model]) -> Model:
    try:
        return model.model_validate(await read_object(request))
    except ValidationError as error:
        param, message = describe_invalid(error.errors())
        raise ApiError(400, message, param=param or None) from error


async def read_object(request: Request) -> dict[str, Any]:
    """The body is parsed once, however often it is asked for."""
    if "body" not in (state := request.scope["state"]):
        state["body"] = _parsed(await _whole(request))
    parsed: dict[str, Any] = state["body"]
    return parsed


async def _whole(request: Request) -> bytearray:
    body, has_more = bytearray(), True
    while has_more:
        if (message := await request.receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
        if len(body) > MAX_BODY_BYTES:
            raise too_large(MAX_BODY_BYTES)
    return body


def _parsed(body: bytearray) -> dict[str, Any]:
    if (openings := body.count(b"{") + body.count(b"[")) > MAX_OBJECTS:
        raise ApiError(413, f"The request body is over the limit of {MAX_OBJECTS:,} opening braces and brackets.")
    try:
        parsed = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"The request body is not usable JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    if openings > MAX_DEPTH and _is_too_deep(parsed):
        raise ApiError(400, f"The request body is nested more deeply than the limit of {MAX_DEPTH} levels.")
    for name, limit in MAX_LENGTHS.items():
        if isinstance(given := parsed.get(name), list) and len(given) > limit:
            raise ApiError(400, f"{name}: {len(given):,} is over the limit of {limit:,}.", param=name)
    return parsed


def _is_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, (dict, list))]):
            return False
    return True


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels `work` if the client hangs up. Call it once the body has been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        connected.reschedule(0)

    connected, watching = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with connected:
            return await work
    except TimeoutError:
        if connected.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


class EventStream(StreamingResponse):
    """Server-sent events from a generator that is closed as soon as the client hangs up."""

    def __init__(
        self, events: AsyncGenerator[bytes], first: bytes = b"", headers: dict[str, str] | None = None
    ) -> None:
        """`first` is an event that the caller has already taken from `events`."""
        super().__init__(events, 200, {"cache-control": "no-cache", **(headers or {})}, "text/event-stream")
        self._events = events
        self._unsent = bytearray(first)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(Request(scope, receive), self._stream(send))
        except ClientDisconnect:
            pass
        finally:
            await self._events.aclose()

    async def _stream(self, send: Send) -> None:
        """A flush runs when the generator next waits, so events that are ready together share one write."""
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        flushing = asyncio.create_task(self._flush(send))
        try:
            async for event in self._events:
                self._unsent += event
                if flushing.done():
                    flushing = asyncio.create_task(self._flush(send))
                elif len(self._unsent) > _MAX_UNSENT_BYTES:
                    await flushing
            await flushing
        finally:
            flushing.cancel()
        await send({"type": "http.response.body"})

    async def _flush(self, send: Send) -> None:
        while body := bytes(self._unsent):
            self._unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": True})


def bearer(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def bears(headers: Mapping[str, str], key: str) -> bool:
    return bool(key) and hmac.compare_digest(bearer(headers).encode("latin-1"), os.fsencode(key))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refuse_foreign(headers: Mapping[str, str], origins: Collection[str] = ()) -> None:
    """Keeps web pages away from a keyless server, whether they call it directly or rebind a name to it."""
    for name, prefix, allowed in (("host", "//", ()), ("origin", "", origins)):
        if (value := headers.get(name)) is not None and value not in allowed and not _is_local(prefix + value):
            raise ApiError(403, f"The {name.title()} header is not local, and this server has no key set.")


@lru_cache(maxsize=16)
def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
