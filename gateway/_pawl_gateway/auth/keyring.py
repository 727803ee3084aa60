"""Finds the key behind a request: one from the environment, a stored one, or a feedback token's."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from _pawl_core import ApiError, InteractionIds, PawlError, local_key, local_key_path
from _pawl_core.http import bearer, bears, is_loopback
from _pawl_gateway.auth.tokens import FeedbackToken
from _pawl_store import CACHE_SECONDS, SECRET, Key, Keys

T = TypeVar("T")

# Where no key is set: anyone on this machine, and whoever has the local admin key. Their data is one tenant's.
ANONYMOUS, LOCAL_ADMIN = Key("anonymous", "admin"), Key("anonymous", "admin")
_CLIENT, _ADMIN = Key("client"), Key("admin", "admin")


@dataclass(frozen=True)
class GivenKeys:
    client: str = field(repr=False)
    admin: str = field(repr=False)
    # Other machines can reach the gateway.
    exposed: bool = False
    # It opens the admin routes for as long as no key is set.
    local: str = field(default="", repr=False)

    @staticmethod
    def require_for(host: str, stored: Keys) -> None:
        if not (any(_in_environment()) or is_loopback(host) or stored.exist()):
            advice = "set PAWL_API_KEY and PAWL_ADMIN_KEY, or run `pawl keys create`"
            raise PawlError(f"gateway.host: {host} is open to other machines, so {advice}")

    @classmethod
    def from_environment(cls, host: str, port: int, stored: Keys) -> Self:
        cls.require_for(host, stored)
        client, admin = _in_environment()
        if not (client or admin or stored.exist()):
            return cls(client, admin, local=local_key(port))
        with suppress(OSError):  # Or clients would offer it in place of their own.
            local_key_path(port).unlink()
        return cls(client, admin, not is_loopback(host))


class Keyring:
    def __init__(self, given: GivenKeys, stored: Keys, ids: InteractionIds) -> None:
        self._given = given
        self._stored = stored
        self._ids = ids
        self._is_required = bool(given.client or given.admin or given.exposed)
        self._recent: dict[object, asyncio.Future[Any]] = {}
        self._stale_at = 0.0

    async def is_required(self) -> bool:
        self._is_required = self._is_required or await self._read(self._stored.exist) or self._is_required
        return self._is_required

    async def identify(self, headers: Mapping[str, str]) -> tuple[Key, FeedbackToken | None]:
        """Without a key, where none is required, the caller is `ANONYMOUS`."""
        offered = bearer(headers)
        if offered and (token := FeedbackToken.read(offered, self._ids)):
            return _valid(await self._issuer(token)), token
        for key, secret in ((_ADMIN, self._given.admin), (_CLIENT, self._given.client)):
            if secret and bears(headers, secret):
                return key, None
        if SECRET.fullmatch(offered) and (stored := await self._read(self._stored.with_secret, offered)):
            return _valid(stored), None
        if await self.is_required():
            return _valid(None), None
        return LOCAL_ADMIN if bears(headers, self._given.local) else ANONYMOUS, None

    async def _issuer(self, token: FeedbackToken) -> Key | None:
        if token.expires <= time.time():
            raise unauthorised("This feedback token has expired.")
        if token.key == ANONYMOUS.name:
            return None if await self.is_required() else ANONYMOUS
        for key, secret in ((_ADMIN, self._given.admin), (_CLIENT, self._given.client)):
            if token.key == key.name:
                return key if secret else None
        stored = await self._read(self._stored.named, token.key)
        return stored if stored and stored.rotated == token.rotated else None

    async def _read(self, read: Callable[..., T], *arguments: str) -> T:
        """Requests that come close together share one look at the store."""
        if (now := time.monotonic()) > self._stale_at:
            self._recent, self._stale_at = {}, now + CACHE_SECONDS
        if (reading := self._recent.get((read, arguments))) is None:
            reading = self._recent[read, arguments] = asyncio.ensure_future(asyncio.to_thread(read, *arguments))
        found: T = reading.result() if reading.done() else await asyncio.shield(reading)
        return found


def _in_environment() -> list[str]:
    return [os.environ.get(name, "").strip() for name in ("PAWL_API_KEY", "PAWL_ADMIN_KEY")]


def _valid(key: Key | None) -> Key:
    if key is None:
        raise unauthorised("Send a valid key, as `Authorization: Bearer KEY`.")
    if key.state != "active":
        raise unauthorised(f"The key {key.name} is {key.state}.")
    return key


def unauthorised(message: str) -> ApiError:
    error = ApiError(401, message, code="invalid_api_key")
    error.headers["www-authenticate"] = "Bearer"
    return error
