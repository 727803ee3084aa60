"""Searches for a better playbook: tries small edits on rated requests, keeps those that help, and tests the whole.

Requests are replayed one step at a time, from the log, so no tool is ever run.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from _pawl_agent import PairJudge, ProviderError, Runtime, Turn, replay_step
from _pawl_control import OTHER_MODELS
from _pawl_control.playbooks import (
    MAX_TEXT_CHARACTERS,
    Case,
    Edits,
    FittedPlaybook,
    Reply,
    cases_of,
    edits_for,
    gate_playbook,
    helps,
    in_force,
    likeness,
    rules_in,
    with_items,
)
from _pawl_control.release import MIN_PAIRS
from _pawl_core import (
    NO_PLAYBOOK,
    ApiError,
    PawlError,
    PlaybookItem,
    Step,
    VersionState,
    last_user_text,
    transcript,
    with_lessons,
)
from _pawl_core.concurrency import gather_or_cancel
from _pawl_core.config import UPSTREAM_KEY, Config
from _pawl_core.privacy import PrivacyFilter
from _pawl_gateway.auth.keyring import ANONYMOUS
from _pawl_store import GateReport, Store

Found: TypeAlias = tuple[list[PlaybookItem], GateReport]

_AT_ONCE, _HELD_OUT_CASES = 16, 48
# A local model gets this many tokens to write rules in. A hosted one that reasons needs more, and stops by itself.
_LOCAL_TOKENS, _HOSTED_TOKENS = 1024, 2048
# All agents share one daily budget. No judge's name has an `@`.
_BUDGET = "@prompts"


class NothingToLearnError(PawlError):
    """The run cannot make a playbook, and says why."""


class PromptSearch:
    """One run. Whoever serves the agent answers its cases and proposes its rules: the teacher, or the live version."""

    def __init__(self, config: Config, store: Store, runtime: Runtime, agent: str) -> None:
        self._config, self._store, self._runtime, self._agent = config, store, runtime, agent
        self._version = runtime.router.answering(agent)
        self._teacher = None if self._version else runtime.teachers.of(agent)
        budget = _BUDGET, config.prompts.daily_calls
        self._judge = PairJudge(config, store, runtime.teachers, agent, budget, patient=True)
        self._room = asyncio.Semaphore(_AT_ONCE)
        # The playbook that was tried last. One is fitted at a time, so that requests still get the processor.
        self._fitted, self._fitting = FittedPlaybook([]), asyncio.Lock()
        self._replies: dict[tuple[str, ...], Step | None] = {}
        # The model that proposed the rules.
        self.model = ""
        self.metrics = Counter[str]()

    def close(self) -> None:
        self._judge.close()

    async def run(self) -> Found:
        config, store, agent = self._config, self._store, self._agent
        if agent == OTHER_MODELS:
            raise NothingToLearnError(f"{agent} stands for many models, so it learns no prompt")
        if self._teacher and self._teacher.provider.is_upstream and not self._teacher.provider.has_key:
            raise NothingToLearnError(f"Pawl has no key of its own for the provider; set {UPSTREAM_KEY}")
        live = await asyncio.to_thread(store.playbooks.in_state, agent, VersionState.LIVE)
        before = await asyncio.to_thread(in_force, config, store, live)
        cases = await asyncio.to_thread(cases_of, config, store, agent)
        held_out = [each for each in cases if each.is_held_out][:_HELD_OUT_CASES]
        _require_enough(cases, held_out)
        edits = await asyncio.to_thread(
            edits_for, config, store, agent, [c for c in cases if not c.is_held_out], before
        )
        if not edits:
            raise NothingToLearnError(
                f"no fault can be learned from; one must have up to {MAX_TEXT_CHARACTERS} characters, no email "
                "address, long number or secret, and other cases to be tried on"
            )
        self.metrics.update(cases=len(cases), held_out=len(held_out))
        with self._runtime.router.lease(self._version):
            if self._version:
                await self._runtime.pool.prepare(self._version)
            after = before
            for each, rules in zip(edits, await gather_or_cancel(map(self._propose_rules, edits)), strict=True):
                after = await self._edited(after, each, rules)
            if after == before:
                calls, refused = self.metrics["calls"], self.metrics["refused"]
                if refused == calls:
                    raise PawlError("the model refused every call as a bad request; a run needs its chat API")
                raise NothingToLearnError(
                    f"no edit helped, in {calls} calls" + f", {refused} of them refused" * bool(refused)
                )
            gains = await self._gains(held_out, after, before)
        return after, gate_playbook(gains, live.name if live else NO_PLAYBOOK, config.agents[agent].must_pass)

    async def _edited(self, items: list[PlaybookItem], edits: Edits, rules: list[PlaybookItem]) -> list[PlaybookItem]:
        """Tries each edit in turn, on top of those that helped."""
        # Drafts add few tokens, so any gain will do. The others must gain by a standard error.
        tried = [
            ("drafts", edits.tagged, edits.cases, 0),
            ("examples", edits.examples, edits.trials, 1),
            ("rules", rules, edits.trials, 1),
        ]
        for name, new, cases, errors in tried:
            if edited := with_items(items, new):
                is_kept = helps([gain for _, gain in await self._gains(cases, edited, items)], errors)
                self.metrics[f"edits_of_{name}_{'kept' if is_kept else 'dropped'}"] += 1
                items = edited if is_kept else items
        return items

    async def _propose_rules(self, edits: Edits) -> list[PlaybookItem]:
        case, tokens = edits.trials[0], _HOSTED_TOKENS if self._teacher else _LOCAL_TOKENS
        question = [{"role": "user", "content": edits.question}]
        sampling = {"temperature": 0, "max_tokens": tokens}
        asked = replace(case.step, messages=question, tools=[], sampling=sampling, usage={"completion_tokens": tokens})
        if not (answer := await self._ask(case, asked)):
            return []
        self.model = answer.base_model
        return rules_in(answer.content, edits, PrivacyFilter.of(self._config.privacy))

    async def _gains(
        self, cases: Sequence[Case], new: list[PlaybookItem], old: list[PlaybookItem]
    ) -> list[tuple[Case, float]]:
        """Returns the gain on each case that can be scored, from -1 to 1."""
        before = await asyncio.to_thread(FittedPlaybook, old, self._fitted)
        self._fitted = await asyncio.to_thread(FittedPlaybook, new, before)
        gains = await gather_or_cancel(self._gain(case, self._fitted, before) for case in cases)
        return [(case, gain) for case, gain in zip(cases, gains, strict=True) if gain is not None]

    async def _gain(self, case: Case, new: FittedPlaybook, old: FittedPlaybook) -> float | None:
        # The logged reply cannot stand for the old playbook's: it was rated because it was notably good or bad.
        other, own = await self._reply(case, old), await self._reply(case, new)
        if not (own and other):
            return -1 if other else None
        replies, wanted = (Reply.of(own), Reply.of(other)), case.wanted
        if replies[0] == replies[1]:
            return 0
        scores = [likeness(each, wanted) for each in replies] if wanted else []
        if not (wanted and (wanted.calls or 1 in scores)):
            said = f"A good reply is: {wanted.text}" if wanted else f"I disliked a reply. {case.comment or ''}"
            messages = [*case.step.messages, {"role": "reviewer", "content": said}]
            pair = (transcript(each.content, each.tool_calls, [])[0] for each in (own, other))
            async with self._room:
                if (loss := await self._judge.verdict(messages, *pair)) is not None:
                    return -loss
        return scores[0] - scores[1] if scores else None

    async def _reply(self, case: Case, playbook: FittedPlaybook) -> Step | None:
        # What was drawn from this case alone would give its answer away.
        async with self._fitting:
            step, fair = case.step, await asyncio.to_thread(playbook.without, case.rating.serial)
        texts = [each.as_shown for each in fair.shown_for(last_user_text(step.messages), lambda: step.tools)]
        if (key := (case.rating.interaction, *texts)) not in self._replies:
            asked = replace(step, messages=with_lessons(step.messages, texts)) if texts else step
            self._replies[key] = await self._ask(case, asked)
        return self._replies[key]

    async def _ask(self, case: Case, asked: Step) -> Step | None:
        """Returns None if the model refuses this prompt, as when it is too long."""
        runtime, budget = self._runtime, self._config.prompts.daily_calls
        turn = Turn(await runtime.agent(self._agent), None, [], [], {}, stream=False)
        turn.use(self._version, runtime.prompter_for(self._version))
        named = asked.base_model if asked.origin == "teacher" else None
        if self._teacher and (teacher := runtime.teachers.of(self._agent, named)):
            teacher.in_background = True
            turn.hand_to(teacher)
        elif case.key != ANONYMOUS.name:
            turn.cache_salt = self._store.subjects.of("cache", case.key)
        async with self._room:
            if not await asyncio.to_thread(self._store.judgements.spend, _BUDGET, budget):
                raise NothingToLearnError(f"today's {budget} calls are spent (prompts.daily_calls)")
            self.metrics["calls"] += 1
            try:
                return (await replay_step(runtime.loop, turn, asked, None)).step
            except ApiError as error:
                if error.status in (400, 413, 422):
                    self.metrics["refused"] += 1
                    return None
                # A provider's message may quote a user, and would outlive their erasure in the run's record.
                why = f"the provider answered {error.status}" if isinstance(error, ProviderError) else str(error)
                raise PawlError(why) from None


def _require_enough(cases: Sequence[Case], held_out: Sequence[Case]) -> None:
    if not any(each.is_fault for each in cases):
        raise NothingToLearnError(
            "no usable reply has been corrected, disliked or commented on; frozen and opted-out ones are not usable"
        )
    if not any(each.is_fault and each.may_teach for each in cases):
        advice = 'mark one with `pawl raters --trust`, or set prompts.raters = "all"'
        raise NothingToLearnError(f"a prompt is learned only from trusted raters, and none has found a fault; {advice}")
    if len(held_out) < MIN_PAIRS:
        raise NothingToLearnError(
            f"the gate needs {MIN_PAIRS} held-out ratings, and has {len(held_out)} of {len(cases)}; rate more replies"
        )
