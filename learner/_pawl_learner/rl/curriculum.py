"""Which task comes next, how long an episode may be, and where it is worth branching."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean

from _pawl_core import Step

_TARGET_PASS_RATE = 0.5
_MEMORY = 0.9
_CANDIDATES = 2048

_BATCHES_FOR_A_STEP = 8
_RAMP_BATCHES = 32
_OPENING_TOKENS = 20


@dataclass
class Difficulty:
    """MoPPS: a Beta belief about each task's pass rate."""

    beliefs: dict[str, tuple[float, float]] = field(default_factory=dict)

    def observe(self, task: str, passes: int, attempts: int) -> None:
        a, b = self.beliefs.get(task, (1, 1))
        self.beliefs[task] = (_MEMORY * a + 1 - _MEMORY + passes, _MEMORY * b + 1 - _MEMORY + attempts - passes)

    def choose(self, tasks: Sequence[str], rng: Random) -> str:
        """The one whose drawn pass rate is nearest a half, where a group says the most."""
        candidates = rng.sample(tasks, min(len(tasks), _CANDIDATES))
        return min(candidates, key=lambda t: abs(rng.betavariate(*self.beliefs.get(t, (1, 1))) - _TARGET_PASS_RATE))


def growing_cap(max_steps: int, batches: int) -> int:
    """ScalingInter-RL: half of the steps at first, though enough for a call and an answer, then one more in stages."""
    return min(max(math.ceil(max_steps / 2), 2) + batches // _BATCHES_FOR_A_STEP, max_steps)


def ramp(batches: int) -> float:
    """From 0 to 1 on a cosine."""
    return (1 - math.cos(math.pi * min(batches / _RAMP_BATCHES, 1))) / 2


def fork_point(steps: Sequence[Step]) -> int:
    """How many steps to keep: up to the tool result after which the model was least sure. 0 if there is none."""
    after_a_result = [at for at in range(1, len(steps)) if steps[at - 1].tool_results and steps[at].logprobs]
    return min(after_a_result, key=lambda at: fmean(steps[at].logprobs[:_OPENING_TOKENS]), default=0)
