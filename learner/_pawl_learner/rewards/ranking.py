"""Scores the attempts at a task that has no verifier, by how the agent's rewards rank them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from statistics import fmean

import orjson

from _pawl_agent import Judges
from _pawl_core import Json, PawlError, Step, conversation_steps, first_line, transcript
from _pawl_core.chat import ArgumentSchema
from _pawl_core.config import Config
from _pawl_core.formats import ModelFormat
from _pawl_learner.rewards import watch
from _pawl_learner.rewards.features import confidence_of, features_of
from _pawl_learner.rewards.ratings import rated_turns
from _pawl_learner.rewards.reward_model import RewardModel, fit, held_out_accuracy
from _pawl_learner.rl.trajectories import is_void
from _pawl_learner.samples.builder import TurnReader
from _pawl_learner.samples.select import Selection
from _pawl_store import AgentState, Store
from pawl_environments._rollouts import UNVERIFIED, Rollout, RolloutRunner, calls_of
from pawl_environments._tasks import TaskSet, is_bare_prompt

# Advantages are scaled up however small they are, so the reward model has no say within this much approval.
_MARGIN = 0.05
# The gate tries a version on this many of the first steps that were ranked, and as many of the last.
_STEPS_FOR_THE_GATE = 12


def share_of_wins(opinions: Sequence[tuple[Sequence[float], float]], count: int) -> list[float]:
    """Gives each attempt the share of the others that it beats, with a half for a draw.

    An opinion is a score for each attempt, and the margin within which two count as equal. An attempt beats another
    only if some opinion prefers it and none prefers the other. So no reward teaches what another is against.
    """

    def outcome(one: int, other: int) -> float:
        gaps = [(scores[one] - scores[other], margin) for scores, margin in opinions]
        return (1 + any(gap > margin for gap, margin in gaps) - any(-gap > margin for gap, margin in gaps)) / 2

    return [fmean([outcome(one, other) for other in range(count) if other != one] or [0.5]) for one in range(count)]


class Rewards:
    """The rewards that one run may use."""

    def __init__(
        self, config: Config, store: Store, state: AgentState, reader: TurnReader, selection: Selection, used: set[str]
    ) -> None:
        """`used` gets the interactions whose ratings have shaped a rank, so that erasing one reaches the version."""
        self._used = used
        self._judges: list[str] = []
        self._model: RewardModel | None = None
        self._fitted_to: set[str] = set()
        self._figures: Json = {"setup": watch.setup_of(config, state)}
        self._groups = Counter[str]()
        self._is_needed = False
        self._unused: list[str] = []
        # For each of the first tasks, the steps of one sound attempt.
        self._attempts: list[list[Step]] = []

        wanted = practice.rewards if (practice := config.agents[state.name].practice) else []
        if wanted and (reason := watch.why_stop(config, store, state)):
            self._unused.append(f"the rewards are stopped, since {reason}")
            return
        if "judges" in wanted:
            standings = store.judgements.standings(state.name)
            for each in standings:
                # The other rewards do not go on alone, since this one might have been against what they teach.
                if each.trusted and each.calls_today >= config.judges[each.name].daily_calls:
                    self._unused.append(f"the judge {each.name} has used up its daily_calls")
                    return
            self._judges = [each.name for each in standings if each.trusted]
            self._unused += [
                f"the judge {each.name} disagrees with the users" for each in standings if not each.trusted
            ]
        if "ratings" in wanted:
            rated = rated_turns(config, store, state.name, reader, selection)
            accuracy = held_out_accuracy(rated)
            self._figures["reward_model"] = asdict(accuracy)
            if accuracy.fault:
                self._unused.append(f"the reward model is not used, since {accuracy.fault}")
            else:
                self._model, self._fitted_to = fit(rated), {each.interaction for each in rated}

    def why_none(self) -> str | None:
        """Why no attempt can be ranked, if none can. Ask only where some task has no verifier."""
        self._is_needed = True
        if self._judges or self._model:
            return None
        return "; ".join(self._unused) or "the agent has no judge, and practice.rewards does not list ratings"

    def playable(self, task_sets: Sequence[TaskSet]) -> list[TaskSet]:
        """Leaves out the cases that are bare prompts, if they could not be ranked."""
        kept = []
        for each in task_sets:
            if any(map(is_bare_prompt, each.train.values())) and self.why_none():
                checked = {name: task for name, task in each.train.items() if not is_bare_prompt(task)}
                each = replace(each, train=checked)
            kept += [each] if each.train else []
        return kept

    def metrics(self) -> Json:
        if not self._is_needed:
            return {}
        used = [*(f"judge:{name}" for name in self._judges), *(["ratings"] if self._model else [])]
        counts = {name: self._groups[name] for name in ("ranked", "drawn")}
        return {watch.KEY: self._figures | counts | {"used": used, "unused": self._unused, "why_none": self.why_none()}}

    def steps_for_the_gate(self) -> list[Step]:
        firsts = [steps[0] for steps in self._attempts]
        return firsts + [steps[-1] for steps in self._attempts if len(steps) > 1] if self._groups["ranked"] else []

    async def score(self, group: list[Rollout], runner: RolloutRunner) -> list[Rollout]:
        """Gives a rank to each episode that waits for one. If any reward fails, they all stay missing."""
        if not (waiting := [each for each in group if each.missing == UNVERIFIED]):
            return group
        others = [each for each in group if each.missing != UNVERIFIED]
        if reason := self.why_none():
            return others + [replace(each, missing=f"{UNVERIFIED}, and {reason}") for each in waiting]
        # No reward is asked about an attempt that is empty, broken or cut off, so none can favour it.
        identities = [_identity(each) if _is_sound(each, runner.prompter.format) else None for each in waiting]
        sound = {identity: each for identity, each in zip(identities, waiting, strict=True) if identity}
        try:
            opinions = await self._opinions(list(sound.values()), runner.judges) if len(sound) > 1 else []
        except PawlError as error:
            return others + [replace(each, missing=first_line(error)) for each in waiting]
        shares = share_of_wins(opinions, len(sound))
        if faulty := identities.count(None):
            shares = [(share * (len(sound) - 1) + faulty) / (len(sound) - 1 + faulty) for share in shares]
        by_identity = dict(zip(sound, shares, strict=True))
        rewards = [by_identity[identity] if identity else 0 for identity in identities]

        self._groups["ranked" if len(set(rewards)) > 1 else "drawn"] += 1
        self._used |= self._fitted_to if opinions else set()
        if sound and len(self._attempts) < _STEPS_FOR_THE_GATE:
            self._attempts.append(max(map(_steps, sound.values()), key=_fullness))
        scored = zip(waiting, rewards, strict=True)
        return others + [replace(each, missing=None, reward=reward, ranked=True) for each, reward in scored]

    async def _opinions(self, attempts: list[Rollout], judges: Judges) -> list[tuple[Sequence[float], float]]:
        opinions: list[tuple[Sequence[float], float]] = []
        if self._model:
            features = (features_of(steps[-1]) | confidence_of(steps) for steps in map(_steps, attempts))
            opinions.append((list(map(self._model.score, features)), _MARGIN))
        first, whole = _steps(attempts[0])[0], list(map(_conversation, attempts))
        # A summary may have replaced the start of a long attempt.
        columns = zip(first.messages, *whole, strict=False)
        shared = len(list(takewhile(lambda column: all(each == column[0] for each in column), columns))) or 1
        for name in self._judges:
            scores = await judges.rank(name, first.tools, first.messages, [each[shared:] for each in whole])
            opinions.append((scores, 0))
        return opinions


def _steps(rollout: Rollout) -> list[Step]:
    return conversation_steps(rollout.steps)


def _is_sound(rollout: Rollout, model_format: ModelFormat | None) -> bool:
    assert model_format
    steps = _steps(rollout)
    if rollout.ending != "answer" or any(is_void(step, model_format) for step in steps):
        return False
    # A turn with an invalid call is not learned from when it is rated, so the reward model has never seen one.
    calls = ((step.schemas.get(call.name), call.arguments) for step in steps for call in calls_of([step]))
    return all(schema is not None and ArgumentSchema(schema).accepts(arguments) for schema, arguments in calls)


def _fullness(steps: list[Step]) -> tuple[bool, int]:
    """The gate expects a call where this attempt made one, and gives a reply room by this one's length."""
    return bool(steps[0].tool_calls), len(steps[-1].token_ids)


def _conversation(rollout: Rollout) -> list[Json]:
    last = _steps(rollout)[-1]
    return last.messages + transcript(last.content, last.tool_calls, last.tool_results)


def _identity(rollout: Rollout) -> bytes:
    """Attempts that said and did the same are ranked as one. Thoughts and the ids of calls do not count."""
    return orjson.dumps([[step.content, [call["function"] for call in step.tool_calls]] for step in _steps(rollout)])
