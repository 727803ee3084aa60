"""Changes to an episode's reward, and reasons to mask its tokens. A masked episode stays in its group's mean."""

from dataclasses import replace

from _pawl_learner.rl.trajectories import Trajectory

_GATE = 0.5


def gate_step_rewards(attempt: Trajectory) -> Trajectory:
    """G-RA: step rewards count only once the outcome is good enough, so they cannot be farmed in its place."""
    return replace(attempt, reward=attempt.reward + sum(attempt.step_rewards)) if attempt.reward >= _GATE else attempt


def void(attempt: Trajectory) -> str | None:
    """SimpleTIR."""
    return "a step was neither a tool call nor an answer" if attempt.has_void_step else None


def over_turns(attempt: Trajectory) -> str | None:
    return "it met the limit on steps" if attempt.ending == "step_cap" else None


def overlong(attempt: Trajectory) -> str | None:
    return "it met the limit on tokens" if attempt.ending == "token_cap" else None
