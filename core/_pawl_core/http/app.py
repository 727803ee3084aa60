"""Apps and responses whose every error has OpenAI's shape."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from _pawl_core.errors import ApiError, describe_invalid


class _JsonResponse(Response):
    """Spared Starlette's search of the headers for those that it would add."""

    def __init__(self, body: bytes, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.body, self.status_code, self.background = body, status, None
        self.raw_headers = [*headers, (b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]


def as_raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return _JsonResponse(orjson.dumps(body), status, as_raw(headers or {}))


def error_response(error: ApiError) -> Response:
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return json_response(error.body(), error.status, retry | error.headers)


def response_to(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error_response(error)
        case HTTPException():
            refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
            refusal.headers |= error.headers or {}
            return error_response(refusal)
        case RequestValidationError():
            return error_response(ApiError(400, describe_invalid(error.errors())[1]))
        case ClientDisconnect():
            return Response(status_code=499)
    return error_response(ApiError(500, f"Internal error ({type(error).__name__}); the server's log has details."))


def response_to_failure(request: Request, error: Exception) -> Response:
    """For one that does not pass through FastAPI, which would have it logged."""
    if not isinstance(error, ApiError | ClientDisconnect):
        logging.getLogger(__name__).error("%s %s failed", request.method, request.scope["path"], exc_info=error)
    return response_to(request, error)


def with_shortcut(app: ASGIApp, path: str, post: Callable[[Request], Awaitable[Response]]) -> ASGIApp:
    """One route that is spared FastAPI's layers, since it takes nearly all the traffic."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != path or scope["method"] != "POST":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await post(request)
        except Exception as error:  # noqa: BLE001
            response = response_to_failure(request, error)
        return await response(scope, receive, send)

    return dispatch


def new_app(**options: Any) -> FastAPI:
    """An app whose every error has OpenAI's shape."""

    async def handle(request: Request, error: Exception) -> Response:
        return response_to(request, error)

    kinds = (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    return FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(kinds, handle), **options)
