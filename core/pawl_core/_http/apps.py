"""Apps and responses whose every error has OpenAI's shape."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from pawl_core._errors import ApiError, describe_invalid


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def error_response(error: ApiError) -> Response:
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return json_response(error.body(), error.status, retry | error.headers)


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
