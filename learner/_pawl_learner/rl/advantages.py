"""How much better each step of an episode was than what it is compared with, and on what scale."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from _pawl_learner.rl.trajectories import Group, Trajectory, rewards_of

_EPSILON = 1e-4


def against_group(group: Group) -> list[list[float]]:
    mean = fmean(rewards_of(group))
    return [[attempt.reward - mean] * len(attempt.completions) for attempt in group]


def along_branches(group: Group) -> list[list[float]]:
    """A step gets the change in mean reward across it, among the episodes that had come the same way.

    Past the point where an episode parted from all the others, its steps share the credit of that one.
    """
    before: defaultdict[tuple[int, ...], list[float]] = defaultdict(list)
    after: defaultdict[tuple[int, ...], list[float]] = defaultdict(list)
    for attempt in group:
        for reply in attempt.completions:
            before[tuple(reply.prompt)].append(attempt.reward)
            after[tuple(reply.sequence)].append(attempt.reward)
    advantages = []
    for attempt, (credit, *_) in zip(group, against_group(group), strict=True):
        steps = []
        for reply in attempt.completions:
            if len(alike := before[tuple(reply.prompt)]) > 1:
                credit = fmean(after[tuple(reply.sequence)]) - fmean(alike)
            steps.append(credit)
        advantages.append(steps)
    return advantages


def by_step(group: Group) -> list[list[float]]:
    """As `along_branches`, but a closing answer earns only by comparison with other replies to the same prompt.

    It has far more doubtful tokens than the calls that decided the outcome, so their credit would drown in its noise.
    """
    advantages = along_branches(group)
    for attempt, steps in zip(group, advantages, strict=True):
        if attempt.ending == "answer" and len(steps) > 1 and _parted_earlier(attempt, group):
            steps[-1] = 0
    return advantages


def _parted_earlier(attempt: Trajectory, group: Group) -> bool:
    last = attempt.completions[-1].prompt
    return not any(reply.prompt == last for other in group if other is not attempt for reply in other.completions)


def by_outcome(group: Group, *, success: float) -> list[list[float]]:
    return [[success if attempt.passed else -1] * len(attempt.completions) for attempt in group]


def group_spread(group: Group, batch: Sequence[Group]) -> float:
    return stdev(rewards_of(group)) + _EPSILON


def batch_spread(group: Group, batch: Sequence[Group]) -> float:
    return stdev(reward for each in batch for reward in rewards_of(each)) + _EPSILON


def unscaled(group: Group, batch: Sequence[Group]) -> float:
    return 1
