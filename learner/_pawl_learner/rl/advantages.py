"""Advantages, as [episode][step] for one group, and the scales that they are divided by."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from _pawl_learner.rl.trajectories import Group, rewards_of

_EPSILON = 1e-4


def group_relative(group: Group) -> list[list[float]]:
    mean = fmean(rewards_of(group))
    return [[episode.reward - mean] * len(episode.completions) for episode in group]


def branch_relative(group: Group) -> list[list[float]]:
    """Gives a step the change in mean reward across it, among the episodes that share its prompt.

    Once an episode has diverged from all the others, its later steps get the advantage of the step that diverged.
    """
    before: defaultdict[tuple[int, ...], list[float]] = defaultdict(list)
    after: defaultdict[tuple[int, ...], list[float]] = defaultdict(list)
    for episode in group:
        for step in episode.completions:
            before[tuple(step.prompt)].append(episode.reward)
            after[tuple(step.sequence)].append(episode.reward)
    advantages = []
    for episode, (advantage, *_) in zip(group, group_relative(group), strict=True):
        steps = []
        for step in episode.completions:
            if len(alike := before[tuple(step.prompt)]) > 1:
                advantage = fmean(after[tuple(step.sequence)]) - fmean(alike)
            steps.append(advantage)
        advantages.append(steps)
    return advantages


def stepwise(group: Group) -> list[list[float]]:
    """Works like `branch_relative`, but a final answer has an advantage only over other replies to the same prompt.

    It has far more uncertain tokens than the calls that decided the outcome, so its noise would drown their gradient.
    """
    advantages = branch_relative(group)
    for episode, steps in zip(group, advantages, strict=True):
        others = (step.prompt for other in group if other is not episode for step in other.completions)
        if episode.ending == "answer" and len(steps) > 1 and episode.completions[-1].prompt not in others:
            steps[-1] = 0
    return advantages


def pass_or_fail(group: Group, *, success: float) -> list[list[float]]:
    return [[success if episode.passed else -1] * len(episode.completions) for episode in group]


def group_std(group: Group, batch: Sequence[Group]) -> float:
    return stdev(rewards_of(group)) + _EPSILON


def batch_std(group: Group, batch: Sequence[Group]) -> float:
    return stdev(reward for each in batch for reward in rewards_of(each)) + _EPSILON


def unscaled(group: Group, batch: Sequence[Group]) -> float:
    return 1
