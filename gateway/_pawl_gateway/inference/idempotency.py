"""Keeps a request that is sent again from running its tools twice."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property
from hashlib import blake2b
from weakref import WeakValueDictionary

import orjson

from _pawl_core import ApiError, Interaction, Json
from _pawl_store import Store

# Without an idempotency key, a retry is recognised for this long after a request broke off. SDKs retry in 2 minutes.
_BROKEN_OFF_SECONDS = 150
# An answered request is resent only by a client that has just timed out. A later copy is taken to be a new request.
_ANSWERED_SECONDS = 15
# An unfinished request is recognised for this long after its last tool call. SDKs wait 10 minutes, three times.
_IN_FLIGHT_SECONDS = 2000


class IdempotencyKey:
    def __init__(self, api_key: str, headers: Mapping[str, str], body: Callable[[], Json]) -> None:
        self._api_key, self._idempotency_key, self._body = api_key, headers.get("idempotency-key"), body
        self.has_key = bool(self._idempotency_key)
        self.is_sdk_retry = headers.get("x-stainless-retry-count", "0") != "0"
        self.may_be_resent = self.has_key or "x-stainless-retry-count" in headers

    @cached_property
    def digest(self) -> str:
        """A hash that is the same whenever this request is sent. It is lazy, since few requests need it."""
        return blake2b(orjson.dumps([self._api_key, self._idempotency_key, self._body()]), digest_size=16).hexdigest()


class Idempotency:
    def __init__(self, store: Store, gateway_id: str) -> None:
        self._log, self._claims, self._gateway_id = store.interactions, store.claims, gateway_id
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._claimed_by_id: WeakValueDictionary[str, Interaction] = WeakValueDictionary()

    def deduplicate(self, key: IdempotencyKey) -> AbstractAsyncContextManager[Interaction | None]:
        """Yields the interaction that has already answered this request, if any. Raises 409 if a retry is unsafe."""
        return self._deduplicate(key) if key.has_key or key.is_sdk_retry else nullcontext()

    @asynccontextmanager
    async def _deduplicate(self, key: IdempotencyKey) -> AsyncIterator[Interaction | None]:
        if not key.has_key:
            earlier = await self._find(key)
            window = _ANSWERED_SECONDS if earlier and earlier.status == "completed" else _BROKEN_OFF_SECONDS
            if earlier and time.time() < earlier.created + earlier.seconds + window:
                raise _already_ran(earlier.id, "ended")
            yield None
            return
        async with self._locks.setdefault(key.digest, asyncio.Lock()):
            earlier = await self._find(key)
            if earlier and earlier.status != "completed":
                raise _already_ran(earlier.id)
            if earlier and not earlier.stored:
                raise _already_ran(earlier.id, "had store: false, and its reply was not kept")
            yield earlier

    def progress_saver(self, key: IdempotencyKey, interaction: Interaction) -> Callable[[], Awaitable[None]] | None:
        """Returns `Turn.save_progress`, which stores a claim on the request with a draft of the interaction.

        A retry then finds the claim, even if a proxy has hidden the client's hang-up or this gateway has died.
        """

        async def save() -> None:
            self._claimed_by_id[interaction.id] = interaction
            await asyncio.to_thread(self._claims.put, key.digest, self._gateway_id, interaction)

        return save if key.may_be_resent else None

    async def release(self, interaction: Interaction) -> None:
        """Drops the interaction's claim, if it has one. Call it once the interaction is in the log."""
        if interaction.id in self._claimed_by_id:
            await asyncio.to_thread(self._claims.release, interaction.id)

    def mark(self, key: IdempotencyKey, interaction: Interaction) -> None:
        """Puts the digest on an interaction that must not be repeated. One that failed and ran no tool may be."""
        if interaction.status == "completed":
            must_not_repeat = key.may_be_resent and (interaction.ran_tools or (key.has_key and interaction.stored))
        else:
            must_not_repeat = interaction.ran_tools
        if must_not_repeat:
            interaction.idempotency_key = key.digest

    async def _find(self, key: IdempotencyKey) -> Interaction | None:
        # The claim is read first, since it is released only after the log has the interaction.
        claim = await asyncio.to_thread(self._claims.latest, key.digest)
        logged = await asyncio.to_thread(self._log.by_idempotency_key, key.digest)
        is_open = claim and not (logged and logged.id == claim["interaction"])
        if claim and is_open and (key.has_key or time.time() < claim["created"] + _IN_FLIGHT_SECONDS):
            raise _already_ran(claim["interaction"], "is still under way, or broke off,")
        return logged


def _already_ran(interaction_id: str, how: str = "broke off") -> ApiError:
    message = f"This request {how} after its tools had run (as {interaction_id}), so it was not run again."
    error = ApiError(409, message, code="tools_already_ran")
    error.headers["x-should-retry"] = "false"
    return error
