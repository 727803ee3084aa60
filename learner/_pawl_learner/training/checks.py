"""What a candidate must pass to be published."""

import math

from _pawl_core import Probe
from _pawl_learner.training.trainer import Update

# A candidate must keep this much of its parent's chance of making a valid call.
_VALID_CALLS_KEPT = 0.8
# Well above the rounding by which an engine and the learner differ.
MIN_EFFECT = 1e-3


def refusal(update: Update, probe: Probe, max_kl: float) -> str | None:
    """Why the candidate must not be published, or None."""
    before, after = update.before.valid_calls, update.after.valid_calls
    if not update.steps:
        return "every step had a loss or gradient that was not finite"
    if not all(map(math.isfinite, [update.after.kl, *probe.logprobs])):
        return "the candidate's outputs are not finite"
    if update.after.kl > max_kl:
        return f"the candidate's KL stayed at {update.after.kl:.3g}, and learner.max_kl is {max_kl:g}"
    if before is not None and after is not None and after < _VALID_CALLS_KEPT * before:
        return f"the candidate's chance of making a valid tool call fell from {before:.0%} to {after:.0%}"
    if probe.effect < MIN_EFFECT:
        return "the candidate is too close to the base model for an engine to prove that it serves it"
    return None
