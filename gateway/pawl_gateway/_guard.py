"""Checks keys, Host and Origin before any route is chosen."""

import os
from dataclasses import dataclass, field
from typing import Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pawl_core._errors import ApiError, PawlError
from pawl_core._http import bears, error_response, is_loopback, refuse_foreign

_CLIENT_ROOTS = ("v1", "mcp")


@dataclass(frozen=True)
class Keys:
    client: str = field(repr=False)
    admin: str = field(repr=False)

    @classmethod
    def from_environment(cls, host: str) -> Self:
        keys = cls(os.environ.get("PAWL_API_KEY", "").strip(), os.environ.get("PAWL_ADMIN_KEY", "").strip())
        if not keys.required and not is_loopback(host):
            raise PawlError(f"gateway.host: {host} is open to other machines, so set PAWL_API_KEY and PAWL_ADMIN_KEY")
        return keys

    @property
    def required(self) -> bool:
        return bool(self.client or self.admin)


class Guard:
    """Leaves the key's name, never the key, in `request.state.key`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope["state"]["key"] = self._admit(scope["path"], Headers(scope=scope))
            except ApiError as error:
                return await error_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _admit(self, path: str, headers: Headers) -> str:
        if not self._keys.required:
            refuse_foreign(headers)
            return "anonymous"
        if path == "/health":
            return "anonymous"
        if bears(headers, self._keys.admin):
            return "admin"
        if not bears(headers, self._keys.client):
            error = ApiError(401, "Send a valid key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
            error.headers["www-authenticate"] = "Bearer"
            raise error
        if path.removeprefix("/").partition("/")[0] not in _CLIENT_ROOTS:
            raise ApiError(403, "This route needs the admin key, PAWL_ADMIN_KEY.", code="insufficient_permissions")
        return "client"
