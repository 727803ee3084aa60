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
        # Requests that broke off after a tool ran, oldest first: when, and as which interaction.
        self._broken: dict[str, tuple[float, str]] = {}

    @asynccontextmanager
    async def once(self, attempt: Attempt) -> AsyncIterator[Interaction | None]:
        """Gives the interaction that has already answered this request, if there is one."""
        if not attempt.has_key:
            self._forget_old()
            if attempt.is_sdk_retry and attempt.digest in self._broken:
                raise _already_ran(self._broken[attempt.digest][1])
            yield None
            return
        async with self._under_way.setdefault(attempt.digest, asyncio.Lock()):
            earlier = await asyncio.to_thread(self._log.by_idempotency_key, attempt.digest)
            if earlier and earlier.status != "completed":
                raise _already_ran(earlier.id)
            yield earlier

    def note(self, attempt: Attempt, interaction: Interaction) -> None:
        """Call it before the interaction is stored. One that failed and ran no tool may simply be tried again."""
        broken = interaction.status != "completed"
        if attempt.has_key and (interaction.ran_tools or not broken):
            interaction.idempotency_key = attempt.digest
        elif broken and interaction.ran_tools:
            self._broken.pop(attempt.digest, None)
            self._broken[attempt.digest] = (time.monotonic(), interaction.id)

    def _forget_old(self) -> None:
        cutoff = time.monotonic() - _MEMORY_SECONDS
        while self._broken and self._broken[oldest := next(iter(self._broken))][0] < cutoff:
            del self._broken[oldest]


def _already_ran(interaction_id: str) -> ApiError:
    message = f"This request broke off after its tools had run (as {interaction_id}), so it was not run again."
    error = ApiError(409, message, code="tools_already_ran")
    error.headers["x-should-retry"] = "false"
    return error
