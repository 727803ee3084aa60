"""Ways to average a batch's loss. Each maps lengths in tokens to the weight of one token, both as [group][episode]."""

from collections.abc import Sequence

Lengths = Sequence[Sequence[int]]

# Dr. GRPO's divisor. Any constant will do, so long as it does not depend on the episode.
FIXED_LENGTH = 128


def per_episode(lengths: Lengths) -> list[list[float]]:
    episodes = sum(map(len, lengths))
    return [[1 / (episodes * length) for length in group] for group in lengths]


def per_token(lengths: Lengths) -> list[list[float]]:
    tokens = sum(map(sum, lengths))
    return [[1 / tokens] * len(group) for group in lengths]


def per_task(lengths: Lengths) -> list[list[float]]:
    return [[1 / (len(lengths) * sum(group))] * len(group) for group in lengths]


def fixed_length(lengths: Lengths) -> list[list[float]]:
    episodes = sum(map(len, lengths))
    return [[1 / (episodes * FIXED_LENGTH)] * len(group) for group in lengths]
