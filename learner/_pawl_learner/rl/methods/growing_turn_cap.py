"""ScalingInter-RL: episodes get half of their steps at first, and one more every few batches."""

import math
from dataclasses import replace

from _pawl_learner.rl import Recipe, RlState

_BATCHES_PER_STEP = 8


def apply(recipe: Recipe, state: RlState) -> Recipe:
    def step_limit(max_steps: int) -> int:
        # It starts at two or more, for a call and an answer.
        return min(max(math.ceil(max_steps / 2), 2) + state.batches // _BATCHES_PER_STEP, max_steps)

    return replace(recipe, step_limit=step_limit)
