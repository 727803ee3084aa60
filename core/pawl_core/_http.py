"""HTTP plumbing that the gateway and the engine share."""

import asyncio
import hmac
import ipaddress
import os
import socket
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from pawl_core._errors import ApiError, PawlError, describe_invalid

MAX_BODY_BYTES = 32 * 2**20
DRAIN_SECONDS = 10
SSE_DONE = b"data: [DONE]\n\n"

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status, error.headers)


def sse(event: Any) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


def new_app(**options: Any) -> FastAPI:
    """An app whose every error has OpenAI's shape."""

    async def handle(request: Request, error: Exception) -> Response:
        match error:
            case ApiError():
                return error_response(error)
            case HTTPException():
                return error_response(
                    ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
                )
            case RequestValidationError():
                return error_response(ApiError(400, describe_invalid(error.errors())[1]))
            case ClientDisconnect():
                return Response(status_code=499)
        return error_response(ApiError(500, f"Internal error ({type(error).__name__}); the server's log has details."))

    kinds = (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    return FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(kinds, handle), **options)


async def read_body(request: Request, model: type[Model]) -> Model:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
    try:
        parsed = orjson.loads(body or b"{}")
        orjson.dumps([[[[parsed]]]])  # Refuses now what would be nested too deeply to log later.
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        raise ApiError(400, f"The request body is not usable JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    try:
        return model.model_validate(parsed)
    except ValidationError as error:
        param, message = describe_invalid(error.errors())
        raise ApiError(400, message, param=param or None) from error


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels `work` if the client hangs up. Call it once the body has been read."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
        await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


class EventStream(StreamingResponse):
    """Server-sent events from a generator that is closed as soon as the client hangs up."""

    def __init__(
        self, events: AsyncGenerator[bytes], first: bytes = b"", headers: dict[str, str] | None = None
    ) -> None:
        """`first` is an event that the caller has already taken from `events`."""

        async def body() -> AsyncGenerator[bytes]:
            yield first
            async for event in events:
                yield event

        super().__init__(body(), 200, {"cache-control": "no-cache", **(headers or {})}, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(Request(scope, receive), self.stream_response(send))
        except ClientDisconnect:
            pass
        finally:
            await self._events.aclose()


def bears(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    return bool(key) and hmac.compare_digest(offered, os.fsencode(key))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refuse_foreign(headers: Headers) -> None:
    """Keeps web pages away from a keyless server, whether they call it directly or rebind a name to it."""
    for name, prefix in (("host", "//"), ("origin", "")):
        for value in headers.getlist(name):
            try:
                host = urlsplit(prefix + value).hostname
            except ValueError:
                host = None
            if not is_loopback(host):
                raise ApiError(403, f"The {name.title()} header is not local, and this server has no key set.")


def listen(host: str, port: int, setting: str) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise PawlError(f"cannot listen on {host}:{port} ({cause}); change {setting}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: FastAPI, listener: socket.socket) -> None:
    # Idle connections outlive those of common clients, so that none is closed just as it is reused.
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=DRAIN_SECONDS, timeout_keep_alive=75
    )
    uvicorn.Server(config).run([listener])
