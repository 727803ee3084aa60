"""One run's practice: turns groups of episodes into batches for the trainer, while the next groups are played."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from _pawl_core import Step
from _pawl_core.privacy import PrivacyFilter
from _pawl_learner.model.packing import tree_size
from _pawl_learner.model.policy import Policy
from _pawl_learner.rl import recipes
from _pawl_learner.rl.anchoring import AnchorReplay
from _pawl_learner.rl.early_stopping import Trend
from _pawl_learner.rl.hinting import without_hint
from _pawl_learner.rl.recorded_steps import by_step
from _pawl_learner.rl.rollouts import PendingGroup, RolloutQueue
from _pawl_learner.rl.snapshots import Snapshots
from _pawl_learner.rl.trajectories import Group, Trajectory, all_equal, trajectory_from
from _pawl_learner.samples.credit import without_prose
from _pawl_learner.samples.images import with_images
from _pawl_learner.samples.token_roles import read_step, read_thought
from _pawl_learner.types import Batch, Completion, Example, Sample, UnlearnableError
from pawl_environments._rollouts import Rollout
from pawl_environments._tasks import FROM_USERS, WRITTEN

log = logging.getLogger(__name__)

# KL and valid calls are measured on this many episodes, spread over the first batch.
_WATCHED_EPISODES = 4
# An anchored recipe trains on each new group's own verdict, and on an earlier one.
_ANCHORS_PER_GROUP = 2


class RlLoop:
    def __init__(
        self, queue: RolloutQueue, policy: Policy, snapshots: Snapshots, max_tokens: int, privacy: PrivacyFilter
    ) -> None:
        self._queue = queue
        self._policy = policy
        self._snapshots = snapshots
        self._max_tokens = max_tokens
        self._privacy = privacy
        self._recipe = replace(queue.recipe, masks=(*queue.recipe.masks, self._too_long, _drawn))
        self._anchors = AnchorReplay()
        self.state, self.stats = queue.state, queue.state.stats
        self.monitored: list[Completion] = []
        self._episodes_watched = 0
        # Of the rewards of each task's first round, in environments.
        self.trend = Trend()

    def batches(self, *, stops_early: bool = False) -> Iterator[Batch]:
        """Yields the samples of each gradient step. The trainer takes that step before it asks for the next."""
        queue, snapshot = self._queue, self._snapshots.take()
        held: list[Group] = []
        while queue.taken < queue.total and not (stops_early and self.trend.why_stop):
            progress = queue.taken / queue.total
            queue.fill(snapshot)
            batch = queue.next_batch()
            if not (groups := [group for each in batch if (group := self._collect(each))]):
                # What lost a whole batch, such as no sandbox or a spent judge, would lose the tasks like these too.
                queue.give_up(batch)
                if queue.has_other_tasks:
                    continue
                return
            held += groups
            if self._needs_more_groups(held):
                continue
            samples, held = self._samples(held), []
            passed = fmean(episode.passed for group in groups for episode in group)
            log.info("practice: %d of %d groups; %.0f%% passed", queue.taken, queue.total, 100 * passed)
            if samples:
                yield from self._minibatches(samples, progress)
                self.state.batches += 1
                self.stats.batches += 1
                if queue.taken + len(queue.pending) < queue.total:
                    self._snapshots.keep_only([each.version for each in queue.pending])
                    snapshot = self._snapshots.take()

    def _collect(self, pending: PendingGroup) -> Group:
        """Waits for a group, and returns its scored episodes, as the recipe's hooks leave them."""
        played = pending.played.result()
        first, more, hinted = (self._scored(pending, each) for each in (played.first, played.more, played.hinted))
        if not first:
            return []
        # Failures with a hint say nothing that those without one have not.
        helped = list(filter(None, (without_hint(rollout, first[0]) for rollout in hinted if rollout.passed)))
        scored, model_format = first + more + helped, self._policy.vocabulary.format
        passes = [rollout.passed for rollout in first]
        self.stats.passes[pending.task_set] += passes
        self.stats.task_passes[pending.task] += passes
        self.stats.retried += len(more) + len(hinted)
        self.stats.hinted += len(hinted)
        self.stats.hinted_passes += len(helped)
        self.stats.staleness = max(self.stats.staleness, self.state.batches - pending.batches)
        group: Group = [
            *(trajectory_from(rollout, model_format) for rollout in first + more),
            *(trajectory_from(rollout, model_format, hinted=True) for rollout in helped),
        ]
        fitting = [rollout for rollout, episode in zip(scored, group, strict=True) if not self._too_long(episode)]
        share = math.ceil(_WATCHED_EPISODES / self._queue.settings.groups_per_batch)
        for rollout in fitting[: min(share, _WATCHED_EPISODES - self._episodes_watched)]:
            self.monitored += [each for step in rollout.steps for each in self._watched(step)]
            self._episodes_watched += 1

        for reward in self._recipe.reward_hooks:
            group = [replace(episode, reward=reward(episode)) for episode in group]
        if is_ranked := first[0].ranked:
            group = [replace(episode, drawn=all_equal(group)) for episode in group]
        if pending.task_set in FROM_USERS:
            return group
        self.trend = self.trend.after(rollout.reward for rollout in first)
        if is_ranked:  # A rank is no verdict to replay, and says nothing outside its group.
            return group
        if self._recipe.anchored:
            usable = [each for each, episode in zip(scored, group, strict=True) if not self._recipe.why_masked(episode)]
            examples = list(filter(None, map(self._as_example, usable)))
            if pending.task_set == WRITTEN:
                # Their check hardly reads the words, and one wording that is reinforced spreads to every reply.
                examples = [each for each in map(without_prose, examples) if each.completions]
            self._anchors.add(pending.task_set, examples)
        for hook in self._recipe.group_hooks:
            group = hook(pending.task, group)
        return group

    def _scored(self, pending: PendingGroup, rollouts: Sequence[Rollout]) -> list[Rollout]:
        scored = []
        for rollout in map(self._with_images, rollouts):
            if reason := rollout.missing or self._unusable(pending, rollout):
                self.stats.missing[reason] += 1
            else:
                scored.append(rollout)
        return scored

    def _with_images(self, rollout: Rollout) -> Rollout:
        try:
            return replace(rollout, steps=[with_images(step, self._policy) for step in rollout.steps])
        except UnlearnableError as fault:
            return replace(rollout, missing=rollout.missing or str(fault))

    def _needs_more_groups(self, held: Sequence[Group]) -> bool:
        short = sum(not all_equal(group) for group in held) < self._queue.settings.groups_per_batch
        return self._recipe.equal_groups == "refill" and short and self._queue.taken < self._queue.total

    def _samples(self, groups: Sequence[Group]) -> list[Sample]:
        parts = [part for group in groups for part in by_step(group)]
        samples = list(map(recipes.without_idle_steps, recipes.samples_of(self._recipe, parts, self.stats.left_out)))
        if not self._recipe.anchored:
            return samples
        anchors = self._anchors.draw(_ANCHORS_PER_GROUP * len(groups), self.state.rng)
        self.stats.replayed += len(anchors)
        # One task's samples share most of their tokens, so they belong in one pack.
        return sorted(samples + anchors, key=lambda sample: sample.completions[0].prompt)

    def _minibatches(self, samples: list[Sample], progress: float) -> Iterator[Batch]:
        steps = min(self._queue.settings.updates_per_batch, len(samples))
        if steps > 1:
            samples = recipes.with_old_logprobs(self._policy, samples)
        for step in range(steps):
            yield Batch(samples[step * len(samples) // steps : (step + 1) * len(samples) // steps], progress)

    def _unusable(self, pending: PendingGroup, rollout: Rollout) -> str | None:
        if not all(step.tokens_are_complete() and step.token_ids for step in rollout.steps):
            return "the engine's token ids or logprobs do not match its own token counts"
        if not all(self._policy.vocabulary.knows(step.prompt_token_ids + step.token_ids) for step in rollout.steps):
            return "its token ids are not in this model's vocabulary"
        # An episode's loss covers all of its tokens, and real requests can hold real people's details.
        texts = (self._policy.tokenizer.decode(step.token_ids) for step in rollout.steps)
        is_private = pending.task_set in FROM_USERS and any(any(self._privacy.spans(text)) for text in texts)
        return "it holds a secret or a personal detail" if is_private else None

    def _too_long(self, episode: Trajectory) -> str | None:
        too_long = tree_size(step.sequence for step in episode.completions) > self._max_tokens
        return f"it has over {self._max_tokens} tokens (learner.max_sample_tokens, or memory)" if too_long else None

    def _as_example(self, rollout: Rollout) -> Example | None:
        """Returns None for an episode with a malformed step, since the loss for thumbs would reinforce its form."""
        # A pass may have mended a call that failed, and only the mended one is worth making again.
        sound = [step for step in rollout.steps if not (rollout.passed and any(e.failed for e in step.tool_results))]
        steps = list(filter(None, map(self._read, sound)))
        return Example((), steps, rollout.reward) if steps and len(steps) == len(sound) else None

    def _watched(self, step: Step) -> list[Completion]:
        """The policy gradient moves a step's thought too, so the bound on KL must see that."""
        if (reply := self._read(step)) is None:
            return [Completion(step.prompt_token_ids, step.token_ids)]
        thought = reply.prompt[len(step.prompt_token_ids) :]
        return [
            reply,
            *(read_thought(step.prompt_token_ids, thought, self._policy.vocabulary, self._privacy) if thought else ()),
        ]

    def _read(self, step: Step) -> Completion | None:
        with suppress(UnlearnableError):
            return read_step(step, self._policy.vocabulary)
        return None


def _drawn(episode: Trajectory) -> str | None:
    return "the rewards ranked no attempt at a task above another" if episode.drawn else None
