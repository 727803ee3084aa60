"""Keeps a request that is sent again from running its tools twice."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property
from hashlib import blake2b
from weakref import WeakValueDictionary

import orjson

from _pawl_core import ApiError, Interaction, Json
from _pawl_store import Store

# How long after it broke off a request is recognised without an idempotency key. OpenAI's SDKs retry within 2 minutes.
_MEMORY_SECONDS = 150
# One that was answered is sent again only by a client that has just given up, and later ones are someone else's.
_ANSWERED_SECONDS = 15
# How long after its last tool call, while it has not ended. They wait 10 minutes, and try three times.
_UNDER_WAY_SECONDS = 2000


class IdempotencyKey:
    def __init__(self, key: str, headers: Mapping[str, str], body: Callable[[], Json]) -> None:
        self._key, self._idempotency_key, self._body = key, headers.get("idempotency-key"), body
        self.has_key = bool(self._idempotency_key)
        self.is_sdk_retry = headers.get("x-stainless-retry-count", "0") != "0"
        self.may_be_resent = self.has_key or "x-stainless-retry-count" in headers

    @cached_property
    def digest(self) -> str:
        """Names the request, such that sending it again gives the same name. Few requests need one."""
        return blake2b(orjson.dumps([self._key, self._idempotency_key, self._body()]), digest_size=16).hexdigest()


class Idempotency:
    def __init__(self, store: Store, gateway_id: str) -> None:
        self._log, self._claims, self._gateway_id = store.interactions, store.claims, gateway_id
        self._under_way: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def once(self, attempt: IdempotencyKey) -> AbstractAsyncContextManager[Interaction | None]:
        """Gives the interaction that has already answered this request, if there is one."""
        return self._once(attempt) if attempt.has_key or attempt.is_sdk_retry else nullcontext()

    @asynccontextmanager
    async def _once(self, attempt: IdempotencyKey) -> AsyncIterator[Interaction | None]:
        if not attempt.has_key:
            earlier = await self._find(attempt)
            memory = _ANSWERED_SECONDS if earlier and earlier.status == "completed" else _MEMORY_SECONDS
            if earlier and time.time() < earlier.created + earlier.seconds + memory:
                raise _already_ran(earlier.id, "ended")
            yield None
            return
        async with self._under_way.setdefault(attempt.digest, asyncio.Lock()):
            earlier = await self._find(attempt)
            if earlier and earlier.status != "completed":
                raise _already_ran(earlier.id)
            if earlier and not earlier.stored:
                raise _already_ran(earlier.id, "had store: false, and its reply was not kept")
            yield earlier

    async def claim(self, attempt: IdempotencyKey, interaction: Interaction) -> None:
        """Call it before and after each tool. A proxy can hide that the client has hung up, and a gateway can die."""
        await asyncio.to_thread(self._claims.put, attempt.digest, self._gateway_id, interaction)

    async def release(self, interaction: Interaction) -> None:
        """Call it once the answer is stored, and the log speaks for it."""
        await asyncio.to_thread(self._claims.release, interaction.id)

    def note(self, attempt: IdempotencyKey, interaction: Interaction) -> None:
        """Call it before the interaction is stored. One that failed and ran no tool may simply be tried again."""
        if interaction.status == "completed":
            must_not_repeat = attempt.may_be_resent and (
                interaction.ran_tools or (attempt.has_key and interaction.stored)
            )
        else:
            must_not_repeat = interaction.ran_tools
        if must_not_repeat:
            interaction.idempotency_key = attempt.digest

    async def _find(self, attempt: IdempotencyKey) -> Interaction | None:
        # The claim first, since it is released only after the log has the interaction.
        claim = await asyncio.to_thread(self._claims.latest, attempt.digest)
        logged = await asyncio.to_thread(self._log.by_idempotency_key, attempt.digest)
        is_open = claim and not (logged and logged.id == claim["interaction"])
        if claim and is_open and (attempt.has_key or time.time() < claim["created"] + _UNDER_WAY_SECONDS):
            raise _already_ran(claim["interaction"], "is still under way, or broke off,")
        return logged


def _already_ran(interaction_id: str, how: str = "broke off") -> ApiError:
    message = f"This request {how} after its tools had run (as {interaction_id}), so it was not run again."
    error = ApiError(409, message, code="tools_already_ran")
    error.headers["x-should-retry"] = "false"
    return error
