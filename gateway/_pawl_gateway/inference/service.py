"""Serves one request, whatever its API dialect. `InferenceService.answer` lists the stages in order."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Protocol

from _pawl_agent import Agent, Delta, Event, OnEvent, Runtime, Summaries, Turn, count_prompt
from _pawl_control import ErasureManager, Target, find_target
from _pawl_core import (
    BASE,
    TEACHER,
    ApiError,
    Interaction,
    InteractionIds,
    StoreUnavailableError,
    Version,
    first_line,
    last_user_text,
    logged_interaction,
    without_image_data,
)
from _pawl_core.chat import without_earlier_thoughts
from _pawl_core.concurrency import gather_or_cancel
from _pawl_core.config import Config
from _pawl_gateway.auth.keyring import ANONYMOUS
from _pawl_gateway.auth.middleware import require_agent
from _pawl_gateway.auth.rate_limits import RateLimiter
from _pawl_gateway.inference.answerer import Cascade, admit_images, choose_answerer, note_fallback, teacher_for
from _pawl_gateway.inference.approvals import Approvals, mentions_approval
from _pawl_gateway.inference.choices import fork_choice
from _pawl_gateway.inference.history import History, has_tool_steps, in_call_order
from _pawl_gateway.inference.idempotency import Idempotency
from _pawl_gateway.inference.images import PromptImages
from _pawl_gateway.inference.log_writer import LogWriter
from _pawl_gateway.inference.recorded_results import results_from
from _pawl_gateway.inference.request import InferenceRequest, Relay
from _pawl_gateway.inference.toolset import Toolset, open_toolset
from _pawl_gateway.telemetry.reporter import Telemetry
from _pawl_store import Key, Store

log = logging.getLogger(__name__)


class ReplySink(Protocol):
    """A dialect's receiver of a reply. Choices come one after another, each with at least one event."""

    def begin_choice(self, interaction: Interaction, toolset: Toolset | None) -> None:
        """Names the interaction that the next events belong to. `toolset` is None if it is replayed from the log.

        Send nothing before the first event, so that an early failure can still be an HTTP error.
        """

    async def on_event(self, event: Event) -> None:
        """Receives an event straight from the agent loop, which waits until this returns."""


class InferenceService:
    def __init__(self, config: Config, runtime: Runtime, store: Store) -> None:
        self.config = config
        self.runtime = runtime
        self.store = store
        self.erasure_manager = ErasureManager(config, store)
        self.ids = InteractionIds(store.id_secret)
        self._approvals = Approvals(self.ids, store)
        self._idempotency = Idempotency(store, runtime.router.id)
        self._images = PromptImages(config.images, runtime.pool)
        self.log_writer = LogWriter(store.interactions)
        self.rate_limiter = RateLimiter(store.keys)
        self.telemetry = Telemetry(config.telemetry)

    async def answer(self, request: InferenceRequest, sink: ReplySink) -> None:
        """Sends the reply's events to `sink`. It returns once the log is committed, and the reply may then be ended."""
        self.check_store()
        async with self._idempotency.deduplicate(request.idempotency) as earlier:
            if earlier:
                await self._replay(earlier, sink)
                return
            target = find_target(self.config, request.model)
            agent, version = await self._authorise(request, target)
            async with open_toolset(agent, self.runtime.mcp_hub, self.config.mcp, request.servers) as toolset:
                interaction, history, turn, cascade = await self._prepare(request, target, agent, version, toolset)
                await self._finish_messages(request, interaction, turn, toolset)

                sink.begin_choice(interaction, toolset)
                with self.runtime.router.lease(turn.version):
                    await self._run_and_log(request, interaction, history, turn, sink.on_event, cascade)
                    await self._idempotency.release(interaction)
                    if request.relay and request.relay.has_run:
                        await self._log_relayed_choices(request, interaction, history, turn)
                        return
                    others = await self._extra_choices(request, interaction, history, turn) if request.n > 1 else ()
                for choice, events in others:
                    sink.begin_choice(choice, toolset)
                    for event in events:
                        await sink.on_event(event)

    async def count_tokens(self, request: InferenceRequest) -> tuple[int, bool]:
        """Returns the size of the request's first prompt, and whether it is exact. Nothing is run or logged."""
        target = find_target(self.config, request.model)
        agent, version = await self._authorise(request, target)
        async with open_toolset(agent, self.runtime.mcp_hub, self.config.mcp, request.servers) as toolset:
            _, _, turn, _ = await self._prepare(request, target, agent, version, toolset)
        turn.messages = without_earlier_thoughts(turn.messages)
        return await count_prompt(turn, self.runtime.pool)

    def check_store(self) -> None:
        """Raises while the store is down, so that no tool runs for a reply that could not be logged."""
        if problem := self.log_writer.problem or self.runtime.router.store_problem:
            raise StoreUnavailableError(problem)

    async def resolve(self, target: Target, key: Key) -> tuple[Agent, Version | None]:
        """Looks up `agent`, `agent@v3`, `agent@base` or `agent@teacher`, if the key may use that agent."""
        name, version = target.agent, target.version
        require_agent(key, name)
        if target.is_new:
            return self.runtime.new_agent(target), None
        agent, router = await self.runtime.agent(name), self.runtime.router
        if version == TEACHER and agent.config.teacher:
            return agent, None
        return agent, router.answering(name) if version is None else await router.find(name, version)

    def covers_model(self, key: Key, model: object) -> bool:
        """Whether the key may use a model at the upstream: one that an agent of the key's is served by there."""
        if not key.agents:
            return True
        if not (isinstance(model, str) and model):
            return False
        teacher = teacher_for(self.runtime, target := find_target(self.config, model))
        is_served = teacher and teacher.provider.is_upstream and teacher.model == model
        return bool(is_served and key.covers(target.agent))

    def require_model(self, key: Key, model: object) -> None:
        if not self.covers_model(key, model):
            require_agent(key, None)

    async def _replay(self, earlier: Interaction, sink: ReplySink) -> None:
        """Answers a repeated request from the log."""
        for choice in [earlier, *await asyncio.to_thread(self.store.interactions.other_choices, earlier.id)]:
            sink.begin_choice(choice, None)
            await sink.on_event(Delta(choice.reply["content"] or "", choice.reply.get("reasoning", ""), []))

    async def _authorise(self, request: InferenceRequest, target: Target) -> tuple[Agent, Version | None]:
        """Checks the key's token budget and its right to the agent. `AuthMiddleware` has checked the key itself."""
        self.rate_limiter.check_budget(request.sender.key)
        agent, version = await self.resolve(target, request.sender.key)
        if agent.config.teacher and (others := request.sampling.get("models")):  # OpenRouter falls back on these.
            for model in others if isinstance(others, list) else [others]:
                self.require_model(request.sender.key, model)
        if request.sender.background:  # A front end's own job, such as a chat title, gets no system prompt or tools.
            agent = Agent(agent.name, agent.config.model_copy(update={"system": "", "mcp_servers": []}), {})
        return agent, version

    async def _prepare(
        self, request: InferenceRequest, target: Target, agent: Agent, version: Version | None, toolset: Toolset
    ) -> tuple[Interaction, History, Turn, Cascade | None]:
        """Links the request to its conversation, chooses who answers, and adds its images and lessons."""
        interaction = self._new_interaction(request, agent)
        history = await self._link_history(request, interaction, agent)
        turn = await self._build_turn(request, interaction, history, agent, toolset)
        cascade = choose_answerer(self.runtime, request, target, version, interaction, history, turn)
        cascade = await admit_images(self._images, interaction, turn, cascade)
        await self._add_lessons(interaction, history, turn)
        return interaction, history, turn, cascade

    def _new_interaction(self, request: InferenceRequest, agent: Agent) -> Interaction:
        """Starts the log's record of the request. Each later stage fills in its own fields."""
        sender, stored = request.sender, request.store or agent.config.always_store
        interaction_id = self.ids.new(sender.key.name, request.id_prefix, stored=stored)
        return Interaction(
            id=interaction_id,
            created=time.time(),
            agent=agent.name,
            version=BASE,
            revision=agent.revision,
            key=sender.key.name,
            user=sender.user,
            conversation=sender.conversation or interaction_id,
            metadata=request.metadata,
            opted_out=sender.opts_out or sender.background or not stored,
            stored=stored,
            background=sender.background,
            external_id=None if sender.background else sender.external_id,
        )

    async def _link_history(self, request: InferenceRequest, interaction: Interaction, agent: Agent) -> History:
        """Finds the logged interaction that this request continues, and the tool steps that the client never saw."""
        interaction.caller = self.store.subjects.caller(request.sender.forwarded)
        history = History(interaction.agent, request, interaction.caller)
        await history.link(self.store.conversations, agent.config.screenshots)
        interaction.parent = history.parent.id if history.parent else None
        interaction.conversation = request.sender.conversation or history.conversation or interaction.id
        interaction.messages = history.new_messages
        interaction.opted_out |= history.opted_out  # This prompt may repeat the turn that opted out.
        return history

    async def _build_turn(
        self, request: InferenceRequest, interaction: Interaction, history: History, agent: Agent, toolset: Toolset
    ) -> Turn:
        """Gathers the agent loop's inputs."""
        sender, parent, subjects = request.sender, history.parent, self.store.subjects
        turn = Turn(agent, None, history.messages, request.tools, request.sampling, request.stream, request.logprobs)
        turn.caller, turn.tools, turn.max_calls = sender.caller, toolset.tools, request.max_calls
        turn.trace_of = partial(self.telemetry.context_of_call, interaction.id, sender.trace_headers)
        turn.replica, turn.optional_fields = parent.replica if parent else None, request.optional_fields
        turn.save_progress = self._idempotency.progress_saver(request.idempotency, interaction)
        if (allowed := request.allowed_tools) is not None:
            turn.tools = {n: tool for n, tool in toolset.tools.items() if any(a.matches(n, tool) for a in allowed)}
            turn.client_tools = [t for t in request.tools if any(a.matches(t["function"]["name"]) for a in allowed)]
        if request.summarise and agent.config.summarise:
            limit = (reported := self.runtime.pool.context_tokens) or self.config.engine.context_tokens
            last_turn = (parent.tokens, len(history.new_messages)) if parent else ()
            look_up = self.store.conversations.summaries
            turn.summaries = Summaries(limit, bool(reported), history.owner_key, look_up, *last_turn)
        if any(tool.needs_conversation for tool in toolset.tools.values()):
            hashed = subjects.of("conversation", *history.owner._replace(conversation=interaction.conversation))
            turn.caller = replace(turn.caller, conversation=hashed)
        if sender.results_from:
            turn.recorded_result = await asyncio.to_thread(results_from, self.store, sender.results_from, history.owner)
        if interaction.key != ANONYMOUS.name:
            turn.cache_salt = subjects.of("cache", interaction.key)
        return turn

    async def _add_lessons(self, interaction: Interaction, history: History, turn: Turn) -> None:
        """Gathers the request's lessons and its playbook's items. The loop puts them into each prompt."""
        if not interaction.background:
            retriever = self.runtime.lessons
            turn.lessons = await retriever.for_request(interaction.agent, turn.version, turn.messages, turn.all_tools)
            # A turn with no text, such as an image alone, must note its side too, since the next turn follows it.
            playbook = self.runtime.playbooks.choose(interaction, history.parent)
            if playbook and (request := last_user_text(turn.messages)):
                turn.lessons = playbook.shown_for(request, turn.callable_tools, turn.lessons)

    async def _finish_messages(
        self, request: InferenceRequest, interaction: Interaction, turn: Turn, toolset: Toolset
    ) -> None:
        """Applies the client's answers to approval requests, tidies tool steps, and adds `instructions`."""
        if has_tool_steps(request.messages) and mentions_approval(request.messages):
            await asyncio.to_thread(self._approvals.apply, interaction, request.messages, turn, toolset.tools)
        if has_tool_steps(turn.messages):
            turn.messages = without_earlier_thoughts(in_call_order(turn.messages))
        for text in filter(None, [request.instructions, toolset.instructions]):
            turn.messages = [{"role": "system", "content": text}, *turn.messages]

    async def _run_and_log(
        self,
        request: InferenceRequest,
        interaction: Interaction,
        history: History,
        turn: Turn,
        on_event: OnEvent,
        cascade: Cascade | None = None,
    ) -> None:
        """Runs the agent loop, and logs the interaction however that ends. A hang-up leaves its status `aborted`."""
        interaction.steps, interaction.approved = turn.steps, turn.approved_results
        shared_steps = len(turn.steps)
        logged_interaction.set(interaction.id)

        async def answer() -> None:
            if cascade and turn.teacher:  # It needs the lessons that the student has learned.
                await self._add_lessons(interaction, history, turn)
            if not (request.relay and turn.teacher and await self._relay(request.relay, interaction, turn)):
                await self.runtime.loop.run(turn, on_event)

        with self.log_writer.in_flight:
            try:
                await (cascade.run(request, interaction, turn, answer) if cascade else answer())
                if interaction.agent not in self.config.agents:
                    await self.runtime.admit(interaction.agent, request.model)
                interaction.status = "completed"
            except Exception as error:
                interaction.status, interaction.error = "failed", without_image_data(first_line(error))
                raise _for_client(error, interaction) from error
            finally:
                self.rate_limiter.count_tokens(interaction.key, turn.steps[shared_steps:])
                if request.as_sent_back:
                    turn.client_calls = list(map(request.as_sent_back, turn.client_calls))
                self._record_reply(interaction, history, turn)
                await self._log(request, interaction, turn)

    async def _relay(self, relay: Relay, interaction: Interaction, turn: Turn) -> bool:
        # The loop gave the first choice, since the provider lacks the dialect, or it has begun this one.
        if interaction.choice_of or turn.steps:
            return False
        try:
            return await relay.run(interaction, turn, partial(self.ids.new, interaction.key, stored=interaction.stored))
        finally:
            interaction.opted_out |= not relay.is_whole

    async def _log_relayed_choices(
        self, request: InferenceRequest, first: Interaction, history: History, turn: Turn
    ) -> None:
        assert request.relay
        logging_each = []
        for number, (choice_id, step) in enumerate(request.relay.other_choices, 1):
            forked, choice = fork_choice(turn, first, number, choice_id)
            forked.steps = choice.steps = [step]
            forked.take_reply(step)
            choice.status = "completed"
            self._record_reply(choice, history, forked)
            logging_each.append(self._log(request, choice, forked))
        with self.log_writer.in_flight:
            await gather_or_cancel(logging_each)

    def _record_reply(self, interaction: Interaction, history: History, turn: Turn) -> None:
        if turn.teacher:
            note_fallback(interaction, turn)
            interaction.agent = self.runtime.logged_as(interaction.agent)
        interaction.seconds = time.time() - interaction.created
        interaction.finish_reason = turn.finish_reason
        interaction.reply = {"role": "assistant", "content": turn.content}
        if turn.awaiting_approval or turn.client_calls:
            requests = [self._approvals.request(interaction, call, turn) for call in turn.awaiting_approval]
            interaction.reply |= {"content": turn.content or None, "tool_calls": requests + turn.client_calls}
        if turn.reasoning:
            interaction.reply["reasoning"] = turn.reasoning
        if interaction.status == "completed" and not interaction.background:
            # The hashes by which a later request finds this reply: of its whole history, and of its last messages.
            interaction.fingerprint, interaction.anchor = history.hash_reply(interaction.reply)

    async def _log(self, request: InferenceRequest, interaction: Interaction, turn: Turn) -> None:
        """Commits the interaction to the store, and reports it to the metrics and traces."""
        # A relayed request runs no tool here, and its idempotency key is the provider's to honour.
        if not (interaction.choice_of or (request.relay and request.relay.has_run)):
            self._idempotency.mark(request.idempotency, interaction)
        try:
            await self.log_writer.write((interaction, request.build_items and request.build_items(interaction)))
        except Exception as error:
            raise _for_client(error, interaction) from error
        finally:
            self.telemetry.report(interaction, turn, request.sender.trace_headers)

    async def _extra_choices(
        self, request: InferenceRequest, first: Interaction, history: History, turn: Turn
    ) -> list[tuple[Interaction, list[Event]]]:
        """Runs and logs the choices after the first, concurrently. Returns each with its buffered events."""

        async def run(number: int) -> tuple[Interaction, list[Event]]:
            forked, choice = fork_choice(turn, first, number, self.ids.new(first.key, stored=first.stored))
            events: list[Event] = [Delta(forked.content, forked.reasoning, [])]

            async def buffer(event: Event) -> None:
                events.append(event)

            await self._run_and_log(request, choice, history, forked, buffer)
            return choice, events

        return sorted(await gather_or_cancel(map(run, range(1, request.n))), key=lambda pair: pair[0].id)


def _for_client(cause: Exception, interaction: Interaction) -> ApiError:
    if isinstance(cause, ApiError):
        error = cause
    else:
        log.error("interaction %s failed", interaction.id, exc_info=cause)
        error = ApiError(500, f"The gateway failed: {first_line(cause)}")
    if interaction.ran_tools:
        error.headers["x-should-retry"] = "false"
    return error
