"""Mini-o3: masks an episode that met the limit on steps, so that taking many steps is not penalised."""

from dataclasses import replace

from _pawl_learner.rl import Recipe, RlState, Trajectory


def apply(recipe: Recipe, state: RlState) -> Recipe:
    return replace(recipe, masks=(*recipe.masks, _mask))


def _mask(episode: Trajectory) -> str | None:
    return "it met the limit on steps" if episode.ending == "step_cap" else None
