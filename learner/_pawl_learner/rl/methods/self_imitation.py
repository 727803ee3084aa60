"""SPEAR: trains again on recent episodes that beat their groups, while they still beat the median group's mean."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from _pawl_learner.objectives.policy_losses import clipped
from _pawl_learner.rl import Group, Recipe, RlState, Trajectory
from _pawl_learner.rl.recipes import EPISODE_WEIGHT, policy_gradient
from _pawl_learner.types import Sample

_MAX_EPISODES = 2048
_MAX_AGE_IN_BATCHES = 10
_RECENT_GROUPS = 256
_NEW_EPISODES_PER_REPLAY = 4


def apply(recipe: Recipe, state: RlState) -> Recipe:
    # Each episode is kept with the number of its batch.
    buffer: deque[tuple[int, Trajectory]] = deque(maxlen=_MAX_EPISODES)
    means: deque[float] = deque(maxlen=_RECENT_GROUPS)

    def imitate(samples: list[Sample], groups: Sequence[Group], final: Recipe) -> list[Sample]:
        baseline, oldest = median(means or [0]), state.batches - _MAX_AGE_IN_BATCHES
        better = [episode for batch, episode in buffer if batch > oldest and episode.reward > baseline]
        drawn = state.rng.sample(better, min(sum(map(len, groups)) // _NEW_EPISODES_PER_REPLAY, len(better)))
        replayed = [as_sample(each, each.reward - baseline) for each in drawn if not final.why_masked(each)]
        state.stats.replayed += len(replayed)
        for group in groups:
            means.append(mean := fmean(each.reward for each in group))
            buffer.extend((state.batches, each) for each in group if each.reward > mean + 1e-6)
        return samples + replayed

    def as_sample(episode: Trajectory, advantage: float) -> Sample:
        objective = policy_gradient(episode, [advantage] * len(episode.completions), clipped)
        weight = state.ramp(ahead=1) * EPISODE_WEIGHT / len(episode.behaviour_logprobs)
        return Sample(episode.completions, objective, weight)

    return replace(recipe, batch_hooks=(*recipe.batch_hooks, imitate))
