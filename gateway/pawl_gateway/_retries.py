"""Keeps a request that is sent again from running its tools twice."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self
from weakref import WeakValueDictionary

import orjson
from starlette.datastructures import Headers

from pawl_core._errors import ApiError
from pawl_core._records import Interaction, Json
from pawl_core._store.interactions import InteractionLog

# How long after it broke off a request is recognised without an idempotency key. OpenAI's SDKs retry within 2 minutes.
_MEMORY_SECONDS = 150


@dataclass(frozen=True)
class Attempt:
    """Names a request, such that sending it again gives the same name."""

    digest: str
    has_key: bool
    is_sdk_retry: bool

    @classmethod
    def of(cls, key: str, headers: Headers, body: Json) -> Self:
        idempotency_key = headers.get("idempotency-key")
        digest = blake2b(orjson.dumps([key, idempotency_key, body]), digest_size=16).hexdigest()
        return cls(digest, bool(idempotency_key), headers.get("x-stainless-retry-count", "0") != "0")


class Retries:
    def __init__(self, log: InteractionLog) -> None:
        self._log = log
        self._under_way: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def once(self, attempt: Attempt) -> AsyncIterator[Interaction | None]:
        """Gives the interaction that has already answered this request, if there is one."""
        if not attempt.has_key:
            earlier = await self._find(attempt) if attempt.is_sdk_retry else None
            if earlier and time.time() < earlier.created + earlier.seconds + _MEMORY_SECONDS:
                raise _already_ran(earlier.id)
            yield None
            return
        async with self._under_way.setdefault(attempt.digest, asyncio.Lock()):
            earlier = await self._find(attempt)
            if earlier and earlier.status != "completed":
                raise _already_ran(earlier.id)
            if earlier and not earlier.stored:
                raise _already_ran(earlier.id, "had store: false, and its reply was not kept")
            yield earlier

    def note(self, attempt: Attempt, interaction: Interaction) -> None:
        """Call it before the interaction is stored. One that failed and ran no tool may simply be tried again."""
        if interaction.status == "completed":
            must_not_repeat = attempt.has_key and (interaction.stored or interaction.ran_tools)
        else:
            must_not_repeat = interaction.ran_tools
        if must_not_repeat:
            interaction.idempotency_key = attempt.digest

    async def _find(self, attempt: Attempt) -> Interaction | None:
        return await asyncio.to_thread(self._log.by_idempotency_key, attempt.digest)


def _already_ran(interaction_id: str, how: str = "broke off") -> ApiError:
    message = f"This request {how} after its tools had run (as {interaction_id}), so it was not run again."
    error = ApiError(409, message, code="tools_already_ran")
    error.headers["x-should-retry"] = "false"
    return error
