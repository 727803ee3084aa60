"""Decides, from the logprobs that an engine gave for a probe, whether it serves that adapter.

Rounding in bf16 moves a logprob by more than a young adapter does, and quantised weights move it further. So each
side's base model is subtracted, which leaves the adapter's effect, and the two effects must rise and fall together.
"""

from math import hypot, inf
from statistics import fmean

from _pawl_core import Probe, logprob_distance

# How far the engine may be from the learner, as a share of how far the adapter is from the base model.
_TOLERANCE = 0.25
# In nats. An engine whose base model is further than this from the learner's has other weights, not coarser ones.
_MAX_ROUNDING = 1.0
# In nats. Where the engine's effect is larger than this, it is some adapter's, and not the noise of rounding.
_MAX_NOISE = 0.2
# In standard errors: how clearly the engine's effect must follow the learner's, or else fall short of it.
_SIGNIFICANT = 3.5
# The least slope expected of the right adapter. It is below 1, since bf16 rounds part of a small change away.
_MIN_SLOPE = 0.6
# The same from a 4-bit learner. Part of the effect that it sees is particular to its own rounding.
_MIN_FOUR_BIT_SLOPE = 0.4
# Rounded weights err alike with an adapter and without, so all but this share of their error cancels in its effect.
_UNCANCELLED_SHARE = 0.1


def is_close(probe: Probe, served: list[float]) -> bool:
    """Whether the engine's first logprobs are so near the learner's that no rounding has to be allowed for."""
    expected, base = probe.logprobs[: len(served)], probe.base_logprobs[: len(served)]
    return logprob_distance(served, expected) < _TOLERANCE * logprob_distance(expected, base)


def disagreement(
    probe: Probe, served: list[float], served_base: list[float], *, rounds_weights_only: bool = False
) -> str | None:
    """Returns why the engine fails the probe, if it does. It allows for the rounding error seen on the base model."""
    rounding, moved = logprob_distance(served_base, probe.base_logprobs), logprob_distance(served, served_base)
    if moved <= _TOLERANCE * probe.effect:
        return "it loaded the adapter, but answers as the base model does"
    # A 4-bit learner can be that far from the right weights, so only the slope can tell.
    if rounding > _MAX_ROUNDING and not probe.four_bit:
        return f"its base model's logprobs are {rounding:.3g} from the learner's; it must serve engine.model's weights"
    expected, effect = _subtract(probe.logprobs, probe.base_logprobs), _subtract(served, served_base)
    # Format 1's sorted logprobs may be those of other tokens with the adapter than without.
    error = logprob_distance(effect, expected) if probe.prompts else logprob_distance(served, probe.logprobs)
    noise = 2 * rounding
    if rounds_weights_only and probe.prompts:
        # Other weights also respond to the adapter a little otherwise, in proportion to its effect.
        noise = rounding * min(2 * _UNCANCELLED_SHARE + probe.effect, 2)
    if error > (allowed := _TOLERANCE * probe.effect + noise):
        return f"its logprobs on the probe are {error:.3g} from the learner's, where {allowed:.3g} is allowed"
    if not probe.prompts:
        return None
    slope, standard_error = _regress(effect, expected, len(probe.token_ids[0]))
    slope, margin = max(slope, 0), _SIGNIFICANT * standard_error
    # An adapter that bf16 all but rounds away has no slope to show. Nor is the engine further from it than rounding.
    least = _MIN_FOUR_BIT_SLOPE if probe.four_bit else _MIN_SLOPE
    if slope + margin >= least and (slope > margin or moved <= _MAX_NOISE):
        return None
    return f"it shows {slope:.0%} of the adapter's effect, so it applies another adapter or none"


def _regress(effect: list[float], expected: list[float], width: int) -> tuple[float, float]:
    """Returns the slope of `effect` on `expected`, and its standard error.

    The `width` logprobs after a prompt share their normaliser's error, so each prompt gets an intercept of its own,
    and counts as one observation.
    """
    products, squares = [], []
    for start in range(0, len(expected), width):
        row = expected[start : start + width]
        centred = [value - fmean(row) for value in row]
        products.append(sum(x * y for x, y in zip(centred, effect[start : start + width], strict=True)))
        squares.append(sum(x * x for x in centred))
    if not (total := sum(squares)):
        return 0, inf
    slope = sum(products) / total
    return slope, hypot(*(product - slope * square for product, square in zip(products, squares, strict=True))) / total


def _subtract(values: list[float], others: list[float]) -> list[float]:
    return [value - other for value, other in zip(values, others, strict=True)]
