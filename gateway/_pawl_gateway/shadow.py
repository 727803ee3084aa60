"""Has a student answer its teacher's latest requests, which no user sees, and stores how the replies compare."""

import asyncio
import random

from _pawl_agent import PairJudge, Turn, kind_of, replay_step
from _pawl_control.release import MAX_OWN_PAIRS, RANDOM_SLICE
from _pawl_core import TEACHER, ApiError, Interaction, Step, Version, conversation_steps
from _pawl_core.concurrency import gather_or_cancel
from _pawl_gateway.auth.keyring import ANONYMOUS
from _pawl_gateway.inference.service import InferenceService
from _pawl_store import Pair

# This many requests are replayed at once.
_BATCH = 8


class Shadow:
    def __init__(self, service: InferenceService) -> None:
        self._config, self._runtime, self._store = service.config, service.runtime, service.store

    async def compare_latest(self) -> None:
        """Gives each agent's student a turn. One agent's failure does not hold up the others."""
        failure = None
        for version in [] if self._runtime.pool.is_down else list(self._runtime.router.students.values()):
            try:
                await self._compare_latest(version)
            except ApiError as error:
                failure = error
        if failure:
            raise failure

    async def _compare_latest(self, version: Version) -> None:
        if not (served := await asyncio.to_thread(self._unpaired, version)):
            return
        runtime, judge = self._runtime, PairJudge(self._config, self._store, self._runtime.teachers, version.agent)
        try:
            with runtime.router.lease(version):
                await self._prepare(version)
                await gather_or_cancel(self._compare(version, each, judge) for each in served)
        finally:
            judge.close()

    async def _prepare(self, version: Version) -> None:
        try:
            await self._runtime.pool.prepare(version)
        except ApiError as error:
            if error.code == "unservable":
                await asyncio.to_thread(self._store.registry.record_probe_failed, version, str(error))
            raise

    def _unpaired(self, version: Version) -> list[Interaction]:
        pairs, outgoing = self._store.shadow_pairs, self._runtime.router.outgoing.get(version.agent)
        served_by = outgoing.name if outgoing else TEACHER
        ids = pairs.unpaired(version, MAX_OWN_PAIRS, served_by) if pairs.count(version) < MAX_OWN_PAIRS else []
        # At random, or a version could pass on a burst of like requests while unlike ones were still waiting.
        random.shuffle(ids)
        return list(filter(None, map(self._store.interactions.get, ids[:_BATCH])))

    async def _compare(self, version: Version, served: Interaction, judge: PairJudge) -> None:
        steps = enumerate(conversation_steps(served.steps))
        pairs = [await self._pair(version, served, number, step, judge) for number, step in steps]
        await asyncio.to_thread(self._store.shadow_pairs.add, version.agent, pairs)

    async def _pair(self, version: Version, served: Interaction, number: int, step: Step, judge: PairJudge) -> Pair:
        turn = Turn(await self._runtime.agent(version.agent), None, [], [], {}, stream=False)
        turn.use(version, self._runtime.prompter)
        if served.key != ANONYMOUS.name:
            turn.cache_salt = self._store.subjects.of("cache", served.key)
        kind, confidence, agrees, verdict = kind_of(step), 0.0, False, None
        try:
            found = await replay_step(self._runtime.loop, turn, step, judge)
            kind, confidence, agrees, verdict = kind_of(found.step), found.confidence, found.agrees, found.verdict
        except ApiError as error:
            # A request that its engine fails on, such as one that is too long, is one that it cannot answer.
            if error.status == 429 or error.code in ("engine_unavailable", "unservable"):
                raise
        weight = 1 / RANDOM_SLICE if served.canary and served.version == TEACHER else 1
        return Pair(served.id, number, version.name, kind, confidence, agrees, bool(step.tool_calls), verdict, weight)
