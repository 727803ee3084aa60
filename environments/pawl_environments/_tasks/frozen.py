"""Rated traffic as an evaluation set. Its cases are read from the log each time, so they obey erasure and retention."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from random import Random
from statistics import fmean
from typing import Annotated

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from _pawl_core import Interaction, Json, PawlError, conversation_steps, token_counts
from _pawl_core.chat import correction_of
from _pawl_core.config import FROZEN_PREFIX, Config, Name, parse_time
from _pawl_store import Rating, Store, TimeSpan, why_frozen, why_opted_out
from pawl_environments._tasks.cases import Case, Cases, case_from
from pawl_environments._tasks.task_set import TaskSet, make_task_set
from pawl_environments._types import Task, World
from pawl_sandboxes import Sandboxes

# Cases are drawn from this many of the latest ratings.
_MAX_CANDIDATES = 10_000
_MIN_TOKENS = 1024
# A request is asked again with these, since they change what a right reply is.
_REPLAYED_FIELDS = ("response_format", "tool_choice", "parallel_tool_calls")


class NoCasesError(PawlError):
    """A frozen set does not exist, or none of its cases can be used any more."""


class _UnfitError(Exception):
    """An interaction gives no case. The message is the reason."""


class _FrozenCase(Case):
    sampling: Json
    # The version that answered, how many tokens it took, and whether a rater corrected it.
    version: str
    tokens: int
    corrected: bool


class _FrozenCases(Cases):
    # Each case's history begins with its system prompt.
    system = ""

    @contextmanager
    def world(self, task: Task, sandboxes: Sandboxes) -> Iterator[World]:
        yield replace(self.recorded_world(task.data), sampling=task.data.sampling)


@dataclass(frozen=True)
class FrozenSet:
    task_set: TaskSet
    # How many cases expect each version's liked reply, and how many a "correction".
    references: Counter[str]
    # How many of its cases can no longer be used, by reason.
    left_out: Counter[str]


def load_frozen_set(config: Config, store: Store, agent: str, name: str) -> FrozenSet:
    if not (members := store.frozen_sets.cases(agent, name)):
        known = ", ".join(each["name"] for each in store.frozen_sets.of(agent)) or "none"
        raise NoCasesError(f"{agent} has no frozen set {name!r}, or its cases are erased or expired; it has {known}")
    reader, cases, left_out = CaseReader(store, agent), [], Counter[str]()
    for interaction_id, frozen_at in members.items():
        try:
            cases.append(reader.read(interaction_id, frozen_at)[1])
        except _UnfitError as reason:
            left_out[str(reason)] += 1
    if not cases:
        raise NoCasesError(f"no case of the frozen set {name} can be used: {'; '.join(left_out)}")
    environment = _FrozenCases(cases)
    environment.max_tokens = max(_MIN_TOKENS, *(2 * case.tokens for case in cases))
    # Where the client ran the tools, the agent's own limit did not bound the turn.
    environment.max_steps = max(config.agents[agent].max_steps, *(len(case.calls or []) + 1 for case in cases))
    references = Counter("correction" if case.corrected else case.version for case in cases)
    return FrozenSet(make_task_set(FROZEN_PREFIX + name, environment), references, left_out)


class Freeze(BaseModel):
    """Freezes the interactions in `ids`, or else draws up to `limit` at random. A conversation gives one case."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: Name
    since: Annotated[float, BeforeValidator(parse_time)] = 0
    until: Annotated[float, BeforeValidator(parse_time)] = math.inf
    version: str | None = None
    limit: int = Field(200, ge=1, le=_MAX_CANDIDATES)
    ids: list[str] = []
    # If given, cases are drawn from these interactions only.
    among: list[str] = []

    def execute(self, store: Store, agent: str) -> Json:
        store.frozen_sets.require_free(agent, self.name)
        left_out = Counter[str]()
        chosen = list(islice(self._fit_ones(store, agent, left_out), len(self.ids) or self.limit))
        if not (count := store.frozen_sets.add(agent, self.name, chosen)):
            causes = "".join(f"{times:,} left out: {reason}; " for reason, times in left_out.most_common())
            raise PawlError(
                f"there is nothing to freeze; {causes}it takes liked or corrected replies that no run has learned "
                "from, which gather under `pawl pause`"
            )
        return {"agent": agent, "name": self.name, "cases": count, "left_out": dict(left_out.most_common())}

    def _fit_ones(self, store: Store, agent: str, left_out: Counter[str]) -> Iterator[str]:
        if not (candidates := list(dict.fromkeys(self.ids))):
            span = TimeSpan(self.since, self.until)
            candidates = list(self.among) or store.ratings.rated_by_people(agent, span, self.version, _MAX_CANDIDATES)
            Random(self.name).shuffle(candidates)
        reader, now, taken = CaseReader(store, agent), store.now(), set[str | bytes]()
        for interaction_id in candidates:
            try:
                if other := store.frozen_sets.holding(interaction_id):
                    raise _UnfitError(why_frozen(other))
                interaction, case = reader.read(interaction_id, now)
                request = orjson.dumps([[message.plain() for message in case.history], case.prompt])
                if taken & {interaction.conversation, request}:
                    raise _UnfitError("the set has a case from its conversation, or with the same request")
            except _UnfitError as reason:
                if self.ids:
                    raise PawlError(f"{interaction_id} cannot be frozen: {reason}") from None
                left_out[str(reason)] += 1
            else:
                taken |= {interaction.conversation, request}
                yield interaction_id


class CaseReader:
    """Makes cases of rated interactions, under the agent's present prompt and tools."""

    def __init__(self, store: Store, agent: str) -> None:
        self._store = store
        self._agent = agent
        self._trust = store.raters.trust(agent)
        self._revision_updater = store.registry.revision_updater(store.registry.state(agent))

    def read(self, interaction_id: str, rated_by: float) -> tuple[Interaction, _FrozenCase]:
        """Ratings that were given after `rated_by` are ignored, so that nobody can change a case once it is frozen."""
        if seen := self._store.frozen_sets.why_seen(interaction_id):
            raise _UnfitError(seen)
        logged = self._store.interactions.get(interaction_id, images=False)
        if logged is None or logged.agent != self._agent:
            raise _UnfitError(f"{self._agent} has no such interaction")
        if logged.opted_out:
            raise _UnfitError(why_opted_out(stored=logged.stored, background=logged.background))
        if self._trust.standing(logged.key, logged.user) == "blocked":
            raise _UnfitError("its user is blocked")
        if not (given := [e for e in self._store.ratings.of(interaction_id) if e.is_posted and e.created <= rated_by]):
            raise _UnfitError("it has no person's rating, or that has been changed since it was frozen")
        if not (ratings := self._trust.counted(given)):
            raise _UnfitError(self._trust.why_excluded(given[0]))
        return logged, self._case(logged, ratings)

    def approved(self, logged: Interaction) -> Case | None:
        """Returns the turn as people liked or corrected it, if they did."""
        with suppress(_UnfitError):
            if ratings := self._trust.counted(each for each in self._store.ratings.of(logged.id) if each.is_posted):
                return self._case(logged, ratings).model_copy(update={"split": "train"})
        return None

    def _right_reply(self, logged: Interaction, ratings: list[Rating]) -> tuple[Interaction, bool]:
        """Returns the interaction as it should have gone, and whether that took a correction."""
        by_part = {
            (r.target, r.part): [o for o in ratings if (o.target, o.part) == (r.target, r.part)] for r in ratings
        }
        is_liked = all(self._approval(own) > 0.5 for own in by_part.values())
        feedback = self._store.feedback.by_serial(logged.id)
        correcting = [
            each
            for each in ratings
            if each.serial in feedback and feedback[each.serial].correction and (each.approval > 0.5 or not is_liked)
        ]
        if not correcting:
            if not is_liked or all(each.part for each in ratings):
                raise _UnfitError("it is neither liked as a whole nor corrected, so the right reply is not known")
            return logged, False
        best = max(correcting, key=lambda each: (self._trust.is_trusted(each), self._trust.weight(each), each.serial))
        try:
            correction = correction_of(logged, feedback[best.serial])
        except PawlError as fault:
            raise _UnfitError(str(fault)) from None
        # Only the calls that the correction kept have a recorded result.
        step = logged.steps[correction.step]
        kept = {call["id"] for call in correction.tool_calls if call in step.tool_calls}
        step = replace(correction.applied_to(step), tool_results=[r for r in step.tool_results if r.call_id in kept])
        return replace(logged, steps=[*logged.steps[: correction.step], step], finish_reason="stop"), True

    def _approval(self, ratings: list[Rating]) -> float:
        weights = [self._trust.weight(each) for each in ratings]
        return fmean([each.approval for each in ratings], weights) if any(weights) else 0

    def _case(self, logged: Interaction, ratings: list[Rating]) -> _FrozenCase:
        right, is_corrected = self._right_reply(logged, ratings)
        functions = [call["function"] for step in right.steps for call in step.tool_calls]
        if misfit := self._revision_updater.why_invalid(right.revision, functions):
            raise _UnfitError(misfit)
        right = self._revision_updater.interaction(right)
        if not (steps := conversation_steps(right.steps)) or (case := case_from(right)) is None:
            raise _UnfitError("it is unfinished or empty, or holds an image")
        if any(call.name not in steps[-1].schemas for call in case.calls or [] if not call.optional):
            raise _UnfitError("it calls a tool whose definition was not logged")
        # Otherwise the reply that was corrected would pass, by its calls alone.
        reply = steps[-1].content if is_corrected and not steps[-1].tool_calls else case.reply
        wrong_reply = logged.reply.get("content") if is_corrected and reply else None
        fields: Json = dict(case) | {"reply": reply, "wrong_reply": wrong_reply, "split": "test"}
        return _FrozenCase(
            **fields,
            sampling={name: value for name, value in steps[0].sampling.items() if name in _REPLAYED_FIELDS},
            version=right.version,
            tokens=token_counts(steps)[1],
            corrected=is_corrected,
        )
