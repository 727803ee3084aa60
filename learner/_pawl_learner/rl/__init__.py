"""Practice: reinforcement learning on episodes in environments. It exports what a method in `methods/` works with."""

from _pawl_learner.rl.recipes import Recipe
from _pawl_learner.rl.state import RlState
from _pawl_learner.rl.trajectories import Group, Trajectory

__all__ = ["Group", "Recipe", "RlState", "Trajectory"]
