"""G-RA: step rewards count only once the outcome is good enough, so that they cannot be farmed in its place."""

from dataclasses import replace

from _pawl_learner.rl import Recipe, RlState, Trajectory

_MIN_OUTCOME = 0.5


def apply(recipe: Recipe, state: RlState) -> Recipe:
    return replace(recipe, reward_hooks=(*recipe.reward_hooks, gated_reward))


def gated_reward(episode: Trajectory) -> float:
    return episode.reward + sum(episode.step_rewards) if episode.reward >= _MIN_OUTCOME else episode.reward
