"""How a batch's loss is averaged: from each group's lengths in tokens, to what one token of each episode weighs."""

from collections.abc import Sequence
from typing import TypeAlias

Lengths: TypeAlias = Sequence[Sequence[int]]

# Dr. GRPO's divisor. Any constant will do, since only its not depending on the episode matters.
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
