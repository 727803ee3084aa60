"""One engine: whether it answers, which adapters it has proved, and how long it may keep a request waiting."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from pathlib import PurePath
from typing import TypeVar
from weakref import WeakValueDictionary

from _pawl_agent.engines.client import EngineClient, EngineRefusalError, EngineUnreachableError, model_problem
from _pawl_agent.engines.probe import UnservableError, prove
from _pawl_core import ApiError, Json, Version
from _pawl_core.concurrency import GivenUpError, Waits
from _pawl_core.config import Config

log = logging.getLogger(__name__)

T = TypeVar("T")

# An engine that fails its health checks for this long is frozen or gone, and nothing more is awaited from it.
DEAD_SECONDS = 15

_LOAD_SECONDS = 120
_UNCHECKED = "It has not answered yet."
_RETRY_UNSERVABLE_SECONDS = 30


class Replica:
    def __init__(self, url: str, config: Config) -> None:
        self._config = config
        self._client = EngineClient(url)
        self.name = self._client.name
        self.close = self._client.close
        self.answers = False
        self.problem: str | None = _UNCHECKED
        self.requests = 0
        self.context_tokens: int | None = None
        # Pawl's adapters on it, those that this gateway has proved, and those that another one has.
        self.loaded: set[str] = set()
        self.proven: set[str] = set()
        self.vouched: set[str] = set()
        self._answered_at = time.monotonic()
        self._unservable_until: dict[str, float] = {}
        self._changing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._waits = Waits()

    def serves(self, adapter: str) -> bool:
        return adapter in self.proven or adapter in self.vouched

    def lately_failed(self, adapter: str) -> bool:
        return time.monotonic() < self._unservable_until.get(adapter, 0)

    def forget(self, adapter: str) -> None:
        for adapters in (self.loaded, self.proven, self.vouched):
            adapters.discard(adapter)

    async def check(self) -> None:
        proven_before = set(self.proven)
        try:
            await self._client.check_health()
            self.answers, self._answered_at = True, time.monotonic()
            models = await self._client.models()
        except ApiError as error:
            self._report(str(error))
            if time.monotonic() > self._answered_at + DEAD_SECONDS:
                self._waits.end_all()
            self.answers &= not isinstance(error, EngineUnreachableError)
            return
        self._report(model_problem(self.name, models, self._config.engine.model))
        listed = {model["id"] for model in models}
        lengths = [model.get("max_model_len") for model in models if model["id"] == self._config.engine.model]
        self.context_tokens = next((length for length in lengths if isinstance(length, int)), None)
        self.proven -= proven_before - listed
        # By path too, so that what an earlier gateway left behind is found, and nobody else's adapters are.
        folder = self._config.adapter_path_on_engine("")
        by_path = {model["id"] for model in models if PurePath(model.get("root") or "").parent == folder}
        self.loaded = by_path | self.proven

    async def prepare(self, version: Version) -> None:
        """Loads and proves a version, unless that has been done."""
        adapter = version.adapter
        if self.serves(adapter):
            return
        async with self._changing.setdefault(adapter, asyncio.Lock()):
            if self.serves(adapter):
                return
            try:
                proof = prove(self._client, version, self._config.adapter_path_on_engine(adapter))
                await self._within(_LOAD_SECONDS, "loading an adapter", proof)
            except UnservableError:
                now = time.monotonic()
                self._unservable_until = {each: until for each, until in self._unservable_until.items() if until > now}
                self._unservable_until[adapter] = now + _RETRY_UNSERVABLE_SECONDS
                raise
            self.loaded.add(adapter)
            self.proven.add(adapter)

    async def unload(self, adapter: str) -> None:
        """Requests under way finish with it."""
        async with self._changing.setdefault(adapter, asyncio.Lock()):
            self.forget(adapter)
            with suppress(EngineRefusalError):
                await self._client.unload_adapter(adapter)

    def whole(self, body: Json) -> Awaitable[bytes]:
        return self._within(self._config.engine.reply_timeout, "engine.reply_timeout", self._client.whole(body))

    async def stream(self, body: Json) -> AsyncGenerator[bytes]:
        engine, received = self._config.engine, 0
        async with aclosing(self._client.stream(body)) as arrivals:
            while True:
                # The first chunk only names the role. The request may still be queued, or its prompt being read.
                setting = "reply_timeout" if received < 2 else "stall_timeout"
                chunks = await self._within(getattr(engine, setting), f"engine.{setting}", anext(arrivals, None))
                if chunks is None:
                    return
                received += len(chunks)
                for chunk in chunks:
                    yield chunk

    async def _within(self, seconds: float, limit: str, work: Awaitable[T]) -> T:
        try:
            return await self._waits.wait(work, seconds)
        except TimeoutError:
            cause = f"sent nothing for {seconds:g} s ({limit})"
        except GivenUpError:
            cause = "stopped answering"
        except EngineUnreachableError as error:
            self._report(str(error))
            raise
        raise EngineUnreachableError(f"The engine at {self.name} {cause}.", status=504)

    def _report(self, problem: str | None) -> None:
        is_news = (problem is None) != (self.problem is None) or self.problem == _UNCHECKED
        # An engine that Pawl starts itself takes a while, and reports for itself.
        if is_news and self._config.engine.urls:
            log.log(logging.WARNING if problem else logging.INFO, "%s", problem or f"the engine at {self.name} is up")
        self.problem = problem
