"""The leading gateway's background jobs: it judges canaries, compares students in shadow, learns prompts,
enforces erasure deadlines, posts decisions to the webhook, and logs the requests that a killed gateway had in flight.

They are here and not in the learner, so that a bad version is rolled back even while no learner runs.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from _pawl_control.playbooks import review_playbooks
from _pawl_control.release import ReleaseController
from _pawl_core.concurrency import in_background, repeat
from _pawl_gateway.inference.service import InferenceService
from _pawl_gateway.prompt_runs import PromptRuns
from _pawl_gateway.shadow import Shadow
from _pawl_gateway.webhook import announce

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 0.5
_EXPIRY_INTERVAL_SECONDS = 3600
# A job sleeps this many times as long as it used the CPU, so that a large store does not slow serving.
_SLEEP_FACTOR = 20
# After an outage of the store, a gateway that is still at work needs a moment to be seen again.
_ABSENT_SECONDS = 30


class LeaderTasks:
    def __init__(self, service: InferenceService) -> None:
        self._config = service.config
        self._service = service
        self._controller = ReleaseController(service.config, service.store)
        self._absent_since: dict[str, float] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        jobs = {f"judging {agent}": partial(self._judge, agent) for agent in self._config.agents}
        if self._config.upstream.students:
            jobs["judging the upstream's students"] = partial(self._judge_all_but, set(self._config.agents))
        jobs["comparing in shadow"] = partial(Shadow(self._service).compare_latest)
        prompt_runs = PromptRuns(self._service)
        jobs["learning a prompt"] = partial(prompt_runs.run_next)
        if self._config.prompts.learn:
            jobs["scheduling prompts"] = partial(self._in_thread, prompt_runs.schedule)
        jobs["judging prompts"] = partial(self._in_thread, self._judge_playbooks)
        jobs["erasing"] = partial(self._in_thread, self._service.erasure_manager.enforce_deadlines)
        jobs["logging abandoned requests"] = partial(self._in_thread, self._log_abandoned)
        jobs["announcing a decision"] = partial(announce, self._config.gate.webhook, self._service.store.decisions)
        loops = [repeat(name, partial(self._if_leading, job), _INTERVAL_SECONDS) for name, job in jobs.items()]
        # Every gateway does this, since the first turn comes before a leader is chosen.
        expire = partial(self._in_thread, self._service.store.claims.expire)
        loops.append(repeat("expiring claims", expire, _EXPIRY_INTERVAL_SECONDS))
        async with in_background([*loops, self._check_guardrails()]):
            yield

    async def _if_leading(self, job: Callable[[], Awaitable[None]]) -> None:
        if self._service.runtime.router.is_leader:
            await job()

    async def _judge(self, agent: str) -> None:
        await self._service.runtime.agent(agent)  # So that its revision is on record.
        await self._in_thread(partial(self._controller.review, agent))

    async def _judge_all_but(self, judged: set[str]) -> None:
        """Covers the agents that are discovered after the gateway has started."""
        for agent in self._config.agents.keys() - judged:
            await self._judge(agent)

    def _judge_playbooks(self) -> None:
        store = self._service.store
        store.playbooks.erase_unfounded_items()
        for agent in {each.agent for each in store.playbooks.active()} & self._config.agents.keys():
            review_playbooks(self._config, store, agent)

    def _log_abandoned(self) -> None:
        store, now = self._service.store, time.monotonic()
        if absent := store.claims.gateways():
            store.claims.drop_needless_drafts()
            absent -= {each.id for each in store.gateways.present()}
        self._absent_since = {gateway: self._absent_since.get(gateway, now) for gateway in absent}
        for gateway, since in self._absent_since.items():
            if now >= since + _ABSENT_SECONDS:
                store.claims.log_abandoned(gateway)

    async def _in_thread(self, work: Callable[[], None]) -> None:
        def timed() -> float:
            started = time.thread_time()
            work()
            return time.thread_time() - started

        working = asyncio.create_task(asyncio.to_thread(timed))
        try:
            await asyncio.sleep(_SLEEP_FACTOR * await asyncio.shield(working))
        finally:
            await asyncio.wait([working])  # The store must not be closed under it.

    async def _check_guardrails(self) -> None:
        """Warns of guardrails on unknown tools, since a misspelt name would never match a call."""
        for name, settings in self._config.agents.items():
            tools, limits = (await self._service.runtime.agent(name)).tools, settings.guardrails
            for tool in sorted({*limits.max_call_rate, *limits.min_call_rate} - tools.keys()):
                log.warning("agents.%s.guardrails: its servers have no tool %r; is it one of the clients'?", name, tool)
