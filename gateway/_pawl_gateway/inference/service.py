"""Serves one request, in no particular API dialect: links it, runs the agent and logs it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeAlias

from _pawl_agent import Agent, Delta, Event, OnEvent, Runtime, Summaries, ToolFinished, ToolStarted, Turn
from _pawl_control import ErasureManager
from _pawl_core import (
    BASE,
    TEACHER,
    ApiError,
    Interaction,
    InteractionIds,
    ResponseItems,
    StoreUnavailableError,
    Version,
    first_line,
    logged_interaction,
)
from _pawl_core.concurrency import together
from _pawl_core.config import Config
from _pawl_gateway.auth.keyring import ANONYMOUS
from _pawl_gateway.auth.middleware import require_agent
from _pawl_gateway.auth.rate_limits import RateLimiter
from _pawl_gateway.inference.approvals import Approvals, is_involved
from _pawl_gateway.inference.choices import another_choice
from _pawl_gateway.inference.history import History, Linked, has_tool_steps, in_call_order
from _pawl_gateway.inference.idempotency import Idempotency
from _pawl_gateway.inference.log_writer import LogWriter
from _pawl_gateway.inference.recorded_results import results_from
from _pawl_gateway.inference.request import InferenceRequest, Origin
from _pawl_gateway.inference.toolset import Toolset, opened_toolset
from _pawl_gateway.telemetry.reporter import Telemetry
from _pawl_store import Key, Store

log = logging.getLogger(__name__)

Listener: TypeAlias = Callable[[Interaction, Event | Toolset], Awaitable[None]]


class InferenceService:
    def __init__(self, config: Config, runtime: Runtime, store: Store) -> None:
        self.config = config
        self.runtime = runtime
        self.store = store
        self.erasure_manager = ErasureManager(config, store)
        self.ids = InteractionIds(store.id_secret)
        self._approvals = Approvals(self.ids, store)
        self._retries = Idempotency(store, runtime.router.id)
        self.log_writer = LogWriter(store.interactions)
        self.rate_limiter = RateLimiter(store.keys)
        self.telemetry = Telemetry(config.telemetry)

    async def answer(self, ask: InferenceRequest, listener: Listener) -> None:
        """The listener hears of each choice at least once. When this returns, all are complete and stored.

        The first event is the toolset, unless the request has been answered before.
        """
        self.check_store()
        async with self._retries.once(ask.attempt) as earlier:
            if earlier:
                for choice in [earlier, *await asyncio.to_thread(self.store.interactions.other_choices, earlier.id)]:
                    await listener(choice, Delta(choice.reply["content"] or "", choice.reply.get("reasoning", ""), []))
                return
            self.rate_limiter.check_budget(ask.origin.key)
            agent, version = await self.resolve(ask.model, ask.origin.key)
            if ask.origin.background:
                agent = Agent(agent.name, agent.config.model_copy(update={"system": "", "mcp_servers": []}), {})
            async with opened_toolset(agent, self.runtime.hub, self.config.mcp, ask.servers) as toolset:
                history = History(agent.name, ask, self._caller(ask.origin))
                turn, first = await self._begin(ask, agent, version, history, toolset)
                has_begun = has_claimed = False

                async def tell(event: Event) -> None:
                    nonlocal has_begun, has_claimed
                    if isinstance(event, ToolStarted | ToolFinished) and ask.attempt.may_be_resent:
                        has_claimed = True
                        await self._retries.claim(ask.attempt, first)
                    if not has_begun:
                        has_begun = True
                        await listener(first, toolset)
                    await listener(first, event)

                with self.runtime.router.lease(turn.version):
                    await self._run(ask, turn, first, history, tell)
                    if has_claimed:
                        await self._retries.release(first)
                    others = await self._other_choices(ask, turn, first, history) if ask.choices > 1 else []
                for choice, events in others:
                    for event in events:
                        await listener(choice, event)

    def check_store(self) -> None:
        """So that no tool is run for a reply that could not be logged."""
        if problem := self.log_writer.problem or self.runtime.router.store_problem:
            raise StoreUnavailableError(problem)

    async def resolve(self, model: str, key: Key) -> tuple[Agent, Version | None]:
        """`model` is `agent`, `agent@v3`, `agent@base` or `agent@teacher`."""
        name, pinned, version = model.partition("@")
        require_agent(key, name)
        agent, router = await self.runtime.agent(name), self.runtime.router
        if version == TEACHER and name in self.runtime.teachers:
            return agent, None
        return agent, await router.find(name, version) if pinned else router.live.get(name)

    def _caller(self, origin: Origin) -> str | None:
        """Two callers may differ in nothing but the token that their tools are given."""
        return self.store.subjects.of("caller", *chain(*sorted(origin.forwarded.items()))) if origin.forwarded else None

    async def _begin(
        self, ask: InferenceRequest, agent: Agent, version: Version | None, history: History, toolset: Toolset
    ) -> tuple[Turn, Interaction]:
        origin, key, stored = ask.origin, ask.origin.key.name, ask.store or agent.config.always_store
        created, linked = time.time(), await history.link(self.store.conversations)
        parent, interaction_id, canary = linked.parent, self.ids.new(key, ask.id_prefix, stored=stored), None
        conversation = origin.conversation or linked.conversation or interaction_id
        if not (pinned := "@" in ask.model) and not origin.background:
            version, canary = self.runtime.router.draw(agent.name, (key, origin.user or conversation), parent)
        turn = self._new_turn(ask, agent, version, linked, toolset, history.owner)
        if any(tool.needs_conversation for tool in toolset.tools.values()):
            hidden = self.store.subjects.of("conversation", *history.asker._replace(conversation=conversation))
            turn.caller = replace(turn.caller, conversation=hidden)
        if origin.results_from:
            turn.recorded = await asyncio.to_thread(results_from, self.store, origin.results_from, history.asker)
        if key != ANONYMOUS.name:
            turn.cache_salt = self.store.subjects.of("cache", key)
        if version is None and not ask.model.endswith(f"@{BASE}"):
            turn.teacher = self.runtime.teachers.get(agent.name)
        if not origin.background:
            turn.lessons = await self.runtime.lessons.for_request(agent.name, version, turn.messages, turn.all_tools)
        interaction = Interaction(
            id=interaction_id,
            created=created,
            agent=agent.name,
            version=turn.version_name,
            revision=agent.revision,
            key=key,
            user=origin.user,
            conversation=conversation,
            parent=parent.id if parent else None,
            messages=linked.new_messages,
            metadata=ask.metadata,
            caller=history.asker.caller,
            pinned=pinned,
            canary=canary,
            # An earlier turn's choice holds too, since this prompt may repeat it.
            opted_out=origin.opts_out or origin.background or not stored or linked.opted_out,
            stored=stored,
            background=origin.background,
            external_id=None if origin.background else origin.external_id,
        )
        if has_tool_steps(ask.messages) and is_involved(ask.messages):
            settle = partial(self._approvals.settle, interaction, ask.messages, turn.messages, toolset.tools)
            settled = await asyncio.to_thread(settle)
            turn.messages, turn.approved, turn.approved_results = settled.messages, settled.to_run, settled.results
        if has_tool_steps(turn.messages):
            turn.messages = in_call_order(turn.messages)
        if ask.instructions:
            turn.messages = [{"role": "system", "content": ask.instructions}, *turn.messages]
        return turn, interaction

    def _new_turn(
        self,
        ask: InferenceRequest,
        agent: Agent,
        version: Version | None,
        linked: Linked,
        toolset: Toolset,
        owner: bytes,
    ) -> Turn:
        tools, own, parent = toolset.tools, ask.tools, linked.parent
        if (picks := ask.picks) is not None:
            tools = {name: tool for name, tool in tools.items() if any(pick.takes(name, tool) for pick in picks)}
            own = [tool for tool in own if any(pick.takes(tool["function"]["name"]) for pick in picks)]
        turn = Turn(agent, version, linked.messages, own, ask.sampling, ask.stream, ask.logprobs)
        turn.replica = parent.replica if parent else None
        turn.caller, turn.tools, turn.max_calls = ask.origin.caller, tools, ask.max_calls
        if ask.summarise and agent.config.summarise:
            known = (parent.tokens, len(linked.new_messages)) if parent else ()
            said = self.runtime.pool.context_tokens
            turn.memory = Summaries(said or self.config.engine.context_tokens, bool(said), owner, self._recall, *known)
        return turn

    async def _recall(self, digests: list[str]) -> dict[str, str]:
        return await asyncio.to_thread(self.store.conversations.summaries, digests)

    async def _run(
        self, ask: InferenceRequest, turn: Turn, interaction: Interaction, history: History, tell: OnEvent
    ) -> None:
        interaction.steps, interaction.approved = turn.steps, turn.approved_results
        shared_steps = len(turn.steps)
        logged_interaction.set(interaction.id)
        with self.log_writer.expecting:
            try:
                await self.runtime.loop.run(turn, tell)
                interaction.status = "completed"
            except Exception as error:
                interaction.status, interaction.error = "failed", first_line(error)
                raise _for_client(error, interaction) from error
            finally:
                self.rate_limiter.count_tokens(interaction.key, turn.steps[shared_steps:])
                self._conclude(interaction, turn, history)
                if not interaction.choice_of:
                    self._retries.note(ask.attempt, interaction)
                try:
                    await self._log(interaction, ask.items and ask.items(interaction))
                finally:
                    self.telemetry.note(interaction, turn, ask.origin.trace_headers)

    async def _other_choices(
        self, ask: InferenceRequest, turn: Turn, first: Interaction, history: History
    ) -> list[tuple[Interaction, list[Event]]]:
        async def choose(number: int) -> tuple[Interaction, list[Event]]:
            other, choice = another_choice(turn, first, number, self.ids.new(first.key, stored=first.stored))
            events: list[Event] = [Delta(other.content, "", [])]

            async def keep(event: Event) -> None:
                events.append(event)

            await self._run(ask, other, choice, history, keep)
            return choice, events

        return sorted(await together(map(choose, range(1, ask.choices))), key=lambda pair: pair[0].id)

    def _conclude(self, interaction: Interaction, turn: Turn, history: History) -> None:
        interaction.seconds = time.time() - interaction.created
        interaction.finish_reason = turn.finish_reason
        interaction.reply = {"role": "assistant", "content": turn.content}
        if turn.awaiting_approval or turn.client_calls:
            requests = [
                self._approvals.request(interaction, call, turn.server_tools[call["function"]["name"]])
                for call in turn.awaiting_approval
            ]
            interaction.reply |= {"content": turn.content or None, "tool_calls": requests + turn.client_calls}
        for step in turn.steps:
            if step.reasoning and step.purpose == "act":
                interaction.reply["reasoning"] = interaction.reply.get("reasoning", "") + step.reasoning
        if interaction.status == "completed" and not interaction.background:
            interaction.fingerprint, interaction.anchor = history.claim(interaction.reply)

    async def _log(self, interaction: Interaction, items: ResponseItems | None) -> None:
        try:
            await self.log_writer.write((interaction, items))
        except Exception as error:
            raise _for_client(error, interaction) from error


def _for_client(cause: Exception, interaction: Interaction) -> ApiError:
    if isinstance(cause, ApiError):
        error = cause
    else:
        log.error("interaction %s failed", interaction.id, exc_info=cause)
        error = ApiError(500, f"The gateway failed: {first_line(cause)}")
    if interaction.ran_tools:
        error.headers["x-should-retry"] = "false"
    return error
