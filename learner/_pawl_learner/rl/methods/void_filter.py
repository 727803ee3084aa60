"""SimpleTIR: masks an episode in which a step was neither a tool call nor a finished answer."""

from dataclasses import replace

from _pawl_learner.rl import Recipe, RlState, Trajectory


def apply(recipe: Recipe, state: RlState) -> Recipe:
    return replace(recipe, masks=(*recipe.masks, _mask))


def _mask(episode: Trajectory) -> str | None:
    return "a step was neither a tool call nor an answer" if episode.has_void_step else None
