"""The methods that can be added to a recipe. The name `a-b` in the config's `MethodName` is the module `a_b` here.

Each module has `apply(recipe, state)`, which is called once in a run, and returns the recipe with its hooks added.
"""

from collections.abc import Collection
from importlib import import_module
from typing import get_args

from _pawl_core.config import MethodName
from _pawl_learner.rl import Recipe, RlState


def with_methods(recipe: Recipe, names: Collection[MethodName], state: RlState) -> Recipe:
    """Applies each named method once, in the order of `MethodName`, whatever the order of `names`."""
    for name in sorted(set(names), key=get_args(MethodName).index):
        recipe = import_module(f"{__name__}.{name.replace('-', '_')}").apply(recipe, state)
    return recipe
