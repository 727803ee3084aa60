"""One run's practice: turns groups of episodes into batches for the trainer, while the next groups are played."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean

from _pawl_core import Json, Step
from _pawl_core.config import PracticeConfig
from _pawl_core.privacy import PrivacyFilter
from _pawl_learner.model.packing import tree_size
from _pawl_learner.model.policy import Policy
from _pawl_learner.rl import recipes
from _pawl_learner.rl.anchoring import AnchorReplay
from _pawl_learner.rl.curriculum import ramp
from _pawl_learner.rl.replay import Imitation
from _pawl_learner.rl.rollouts import REQUESTS, Rollouts, Underway
from _pawl_learner.rl.shaping import gate_step_rewards
from _pawl_learner.rl.snapshots import Snapshots
from _pawl_learner.rl.state import RlState
from _pawl_learner.rl.trajectories import Group, Trajectory, all_equal, trajectory_from
from _pawl_learner.samples.token_roles import read_step
from _pawl_learner.types import Batch, Completion, Example, Sample, UnlearnableError
from pawl_environments._rollouts import Rollout

log = logging.getLogger(__name__)

# KL and valid calls are measured on this many episodes, each of another task.
_WATCHED = 4
# At most one episode is imitated for this many new ones.
_NEW_FOR_EACH_IMITATED = 4
# Its own, and an earlier one.
_VERDICTS_FOR_A_GROUP = 2
# Episodes behind each point of a run's curve.
_STRETCH = 32


@dataclass
class RlStats:
    passes: defaultdict[str, list[bool]] = field(default_factory=lambda: defaultdict(list))
    missing: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    batches: int = 0
    replayed: int = 0
    staleness: int = 0

    def metrics(self) -> Json:
        return {
            "episodes": sum(map(len, self.passes.values())),
            "passed": {task_set: fmean(passes) for task_set, passes in self.passes.items()},
            "passed_over_time": {task_set: _in_stretches(passes) for task_set, passes in self.passes.items()},
            "batches": self.batches,
            "replayed": self.replayed,
            "staleness": self.staleness,
            "missing": dict(self.missing),
            "left_out": dict(self.left_out),
        }


def _in_stretches(passes: list[bool]) -> list[float]:
    return [fmean(passes[start : start + _STRETCH]) for start in range(0, len(passes), _STRETCH)]


class RlLoop:
    def __init__(
        self,
        settings: PracticeConfig,
        policy: Policy,
        rollouts: Rollouts,
        snapshots: Snapshots,
        memory: RlState,
        max_tokens: int,
        rng: Random,
        privacy: PrivacyFilter,
    ) -> None:
        self._privacy = privacy
        self._settings = settings
        self._policy = policy
        self._rollouts = rollouts
        self._snapshots = snapshots
        self._max_tokens = max_tokens
        self._rng = rng
        self._imitation = Imitation()
        self._verdicts = AnchorReplay()
        recipe = recipes.compose(settings.recipe, settings.methods)
        self._recipe = replace(recipe, masks=(*recipe.masks, self._too_long))
        self.memory = memory
        self.tally = RlStats()
        self.watched: list[Completion] = []
        self._episodes_watched = 0

    def batches(self) -> Iterator[Batch]:
        """The trainer takes its steps between one of these and the next."""
        rollouts, weights = self._rollouts, self._snapshots.take()
        held: list[Group] = []
        while rollouts.taken < rollouts.total:
            progress = rollouts.taken / rollouts.total
            rollouts.start_more(weights)
            groups = [group for each in rollouts.next_batch() if (group := self._collect(each))]
            if not groups:
                return  # Whatever cost a whole batch, such as there being no sandbox, would cost the rest too.
            held += groups
            if self._waits_for_more(held):
                continue
            samples, held = self._samples(held), []
            log.info("practice: %d of %d groups; %s", rollouts.taken, rollouts.total, _passes(groups))
            if samples:
                yield from self._in_steps(samples, progress)
                self.memory.batches += 1
                self.tally.batches += 1
                if rollouts.taken + len(rollouts.underway) < rollouts.total:
                    self._snapshots.keep_only([each.version for each in rollouts.underway])
                    weights = self._snapshots.take()

    def _collect(self, underway: Underway) -> Group:
        methods, tally = self._settings.methods, self.tally
        scored = []
        for rollout in underway.rollouts.result():
            if reason := rollout.missing or self._unusable(rollout) or self._private(underway, rollout):
                tally.missing[reason] += 1
            else:
                scored.append(rollout)
        if not scored:
            return []
        tally.passes[underway.task_set.name] += [rollout.passed for rollout in scored]
        tally.staleness = max(tally.staleness, self.memory.batches - underway.batches)
        group: Group = [trajectory_from(rollout) for rollout in scored]
        fitting = [rollout for rollout, attempt in zip(scored, group, strict=True) if not self._too_long(attempt)]
        if fitting and self._episodes_watched < _WATCHED:
            self._watch(fitting[0])

        if "gated-steps" in methods:
            group = [gate_step_rewards(attempt) for attempt in group]
        if underway.task_set.name == REQUESTS:
            return group
        if self._recipe.replays_verdicts:
            self._verdicts.remember(underway.task_set.name, list(filter(None, map(self._as_turn, fitting))))
        if "task-choice" in methods:
            self.memory.difficulty.observe(underway.task, sum(each.passed for each in group), len(group))
        if "success-replay" in methods:
            self.memory.successes.remember(underway.task, group)
            rescued = self.memory.successes.rescue(underway.task, group, self._rng)
            tally.replayed += rescued is not group
            return rescued
        return group

    def _waits_for_more(self, held: Sequence[Group]) -> bool:
        short = sum(not all_equal(group) for group in held) < self._settings.groups_per_batch
        return self._recipe.equal_groups == "refill" and short and self._rollouts.taken < self._rollouts.total

    def _samples(self, groups: Sequence[Group]) -> list[Sample]:
        methods, batches = self._settings.methods, self.memory.batches
        samples = recipes.samples_of(self._recipe, groups, self.tally.left_out)
        attempts = [attempt for group in groups for attempt in group]
        if "self-imitation" in methods:
            drawn = self._imitation.draw(batches, len(attempts) // _NEW_FOR_EACH_IMITATED, self._rng)
            drawn = [(each, gain) for each, gain in drawn if not any(mask(each) for mask in self._recipe.masks)]
            samples += [recipes.imitation_sample(attempt, advantage, ramp(batches + 1)) for attempt, advantage in drawn]
            self.tally.replayed += len(drawn)
            self._imitation.remember(batches, groups)
        if "entropy-control" in methods:
            # At temperature 1, the mean surprise of sampled tokens estimates the entropy.
            average = self.memory.observe_entropy(fmean(-fmean(attempt.behaviour) for attempt in attempts))
            samples = [recipes.with_entropy_control(sample, average, 1 + ramp(batches)) for sample in samples]
        samples = list(map(recipes.without_idle_steps, samples))
        if self._recipe.replays_verdicts:
            verdicts = self._verdicts.draw(_VERDICTS_FOR_A_GROUP * len(groups), self._rng)
            self.tally.replayed += len(verdicts)
            # One task's samples share most of their tokens, so they belong in one pack.
            samples = sorted(samples + verdicts, key=lambda sample: sample.completions[0].prompt)
        return samples

    def _in_steps(self, samples: list[Sample], progress: float) -> Iterator[Batch]:
        steps = min(self._settings.updates_per_batch, len(samples))
        if steps > 1:
            samples = recipes.with_old_logprobs(self._policy, samples)
        for step in range(steps):
            yield Batch(samples[step * len(samples) // steps : (step + 1) * len(samples) // steps], progress)

    def _unusable(self, rollout: Rollout) -> str | None:
        if not all(step.tokens_are_complete() and step.token_ids for step in rollout.steps):
            return "the engine's token ids or logprobs do not match its own token counts"
        if not all(self._policy.vocabulary.knows(step.prompt_token_ids + step.token_ids) for step in rollout.steps):
            return "its token ids are not in this model's vocabulary"
        return None

    def _private(self, underway: Underway, rollout: Rollout) -> str | None:
        """An episode's loss covers all of its tokens. Only real requests can hold real people's details."""
        texts = (self._policy.tokenizer.decode(step.token_ids) for step in rollout.steps)
        found = underway.task_set.name == REQUESTS and any(any(self._privacy.spans(text)) for text in texts)
        return "it holds a secret or a personal detail" if found else None

    def _too_long(self, attempt: Trajectory) -> str | None:
        too_long = tree_size(reply.sequence for reply in attempt.completions) > self._max_tokens
        return f"it has over {self._max_tokens} tokens (learner.max_sample_tokens, or memory)" if too_long else None

    def _as_turn(self, rollout: Rollout) -> Example | None:
        """None for one that is broken, since a thumb reinforces form."""
        with suppress(UnlearnableError):
            return Example((), [read_step(step, self._policy.vocabulary) for step in rollout.steps], rollout.reward)
        return None

    def _watch(self, rollout: Rollout) -> None:
        def read(step: Step) -> Completion:
            with suppress(UnlearnableError):
                return read_step(step, self._policy.vocabulary)
            return Completion(step.prompt_token_ids, step.token_ids)

        self.watched += map(read, rollout.steps)
        self._episodes_watched += 1


def _passes(groups: Sequence[Group]) -> str:
    return f"{fmean(attempt.passed for group in groups for attempt in group):.0%} passed"
