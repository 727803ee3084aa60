"""Serves one interaction, in no particular API dialect: links it, runs the agent and logs it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from pawl_agent._agents import Agent
from pawl_agent._assembly import Delta
from pawl_agent._loop import Turn
from pawl_agent._runtime import Runtime
from pawl_core._custody import Custodian
from pawl_core._errors import ApiError, first_line
from pawl_core._records import Interaction, Json, Version
from pawl_core._store import Store
from pawl_gateway._history import History
from pawl_gateway._ids import Ids
from pawl_gateway._retries import Attempt, Retries

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ask:
    model: str
    key: str
    user: str | None
    messages: list[Json]
    tools: list[Json]
    sampling: Json
    metadata: Json
    stream: bool
    attempt: Attempt
    opts_out: bool


class Service:
    def __init__(self, runtime: Runtime, store: Store, custodian: Custodian) -> None:
        self.runtime = runtime
        self.store = store
        self.custodian = custodian
        self.ids = Ids(store.id_secret)
        self._retries = Retries(store.interactions)
        self._unlogged: set[asyncio.Future[None]] = set()

    async def answer(self, ask: Ask) -> AsyncGenerator[tuple[Interaction, Delta]]:
        """Yields at least once. When it ends without an error, the interaction is complete and stored."""
        async with self._retries.once(ask.attempt) as earlier:
            if earlier:
                yield earlier, Delta(earlier.reply["content"] or "", "", [])
                return
            turn, interaction, history = await self._begin(ask)
            logged = asyncio.get_running_loop().create_future()
            self._unlogged.add(logged)
            try:
                with self.runtime.router.lease(turn.version):
                    async with aclosing(self.runtime.loop.run(turn)) as deltas:
                        async for delta in deltas:
                            yield interaction, delta
                interaction.status = "completed"
            except Exception as error:
                interaction.status, interaction.error = "failed", first_line(error)
                raise _for_client(error, interaction) from error
            finally:
                _conclude(interaction, turn, history)
                self._retries.note(ask.attempt, interaction)
                await asyncio.shield(self._log(interaction, logged))

    async def resolve(self, model: str) -> tuple[Agent, Version | None]:
        """`model` is `agent`, `agent@v3` or `agent@base`."""
        name, pinned, version = model.partition("@")
        agent, router = await self.runtime.agent(name), self.runtime.router
        return agent, await router.find(name, version) if pinned else router.live.get(name)

    async def drain(self) -> None:
        """Waits until every interaction that began is in the log."""
        await asyncio.gather(*self._unlogged)

    async def _begin(self, ask: Ask) -> tuple[Turn, Interaction, History]:
        created = time.time()
        agent, version = await self.resolve(ask.model)
        history = History(agent.name, ask.key, ask.user, ask.messages)
        linked = await history.link(self.store.interactions)
        parent, interaction_id, canary = linked.parent, self.ids.new(), None
        if not (pinned := "@" in ask.model):
            version, canary = self.runtime.router.draw(agent.name, (ask.key, ask.user or interaction_id), parent)
        replica = parent.replica if parent else None
        turn = Turn(agent, version, linked.messages, ask.tools, ask.sampling, ask.stream, replica)
        interaction = Interaction(
            id=interaction_id,
            created=created,
            agent=agent.name,
            version=turn.version_name,
            revision=agent.revision,
            key=ask.key,
            user=ask.user,
            conversation=parent.conversation if parent else interaction_id,
            parent=parent.id if parent else None,
            messages=linked.new_messages,
            metadata=ask.metadata,
            pinned=pinned,
            canary=canary,
            # Its prompt holds the earlier turns.
            opted_out=ask.opts_out or bool(parent and parent.opted_out),
            steps=turn.steps,
        )
        return turn, interaction, history

    async def _log(self, interaction: Interaction, logged: asyncio.Future[None]) -> None:
        try:
            await asyncio.to_thread(self.store.interactions.add, interaction)
        except Exception as error:
            raise _for_client(error, interaction) from error
        finally:
            self._unlogged.discard(logged)
            logged.set_result(None)


def _conclude(interaction: Interaction, turn: Turn, history: History) -> None:
    interaction.seconds = time.time() - interaction.created
    interaction.finish_reason = turn.finish_reason
    interaction.reply = {"role": "assistant", "content": turn.content}
    if turn.client_calls:
        interaction.reply |= {"content": turn.content or None, "tool_calls": turn.client_calls}
    if reasoning := "".join(step.reasoning for step in turn.steps):
        interaction.reply["reasoning"] = reasoning
    if interaction.status == "completed":
        interaction.fingerprint = history.fingerprint(interaction.reply)


def _for_client(cause: Exception, interaction: Interaction) -> ApiError:
    if isinstance(cause, ApiError):
        error = cause
    else:
        log.error("interaction %s failed", interaction.id, exc_info=cause)
        error = ApiError(500, f"The gateway failed: {first_line(cause)}")
    if interaction.ran_tools:
        error.headers["x-should-retry"] = "false"
    return error
