"""ARPO: forks every second episode where the model was least sure, and gives each step its own advantage."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from _pawl_core import Step
from _pawl_learner.rl import Recipe, RlState
from _pawl_learner.rl.advantages import branch_relative, group_relative

_FIRST_TOKENS = 20


def apply(recipe: Recipe, state: RlState) -> Recipe:
    advantage = branch_relative if recipe.advantage is group_relative else recipe.advantage
    return replace(recipe, fork_point=fork_point, advantage=advantage)


def fork_point(steps: Sequence[Step]) -> int:
    """Returns the index of the step that began least surely after a tool's result, or 0 if there is none."""
    after_a_result = [at for at in range(1, len(steps)) if steps[at - 1].tool_results and steps[at].logprobs]
    return min(after_a_result, key=lambda at: fmean(steps[at].logprobs[:_FIRST_TOKENS]), default=0)
