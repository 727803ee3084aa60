"""Turns a wish to think, or not to, into the settings that a model's template and vLLM take."""

from _pawl_core.formats import EFFORTS, THINKING_SWITCHES, ModelFormat
from _pawl_core.json import Json

_EFFORT, _KWARGS = "reasoning_effort", "chat_template_kwargs"


def thinking_settings(model_format: ModelFormat, *, thinks: bool) -> Json:
    """The sampling settings that switch thinking on, or off as far as the model allows. Empty if it has no switch."""
    options = model_format.thinking_on if thinks else model_format.thinking_off
    # vLLM refuses `chat_template_kwargs` for Mistral, whose switch is a field of the request too.
    return dict(options) if not options or _EFFORT in options else {_KWARGS: dict(options)}


def template_settings(sampling: Json) -> Json:
    """The part of a step's sampling settings that reaches the chat template."""
    return {name: sampling[name] for name in (_KWARGS, _EFFORT) if name in sampling}


def fit_thinking(sampling: Json, model_format: ModelFormat | None, default: bool | None = None) -> Json:
    """Returns the sampling settings with thinking switched in this model's way. `default` holds if they do not say.

    Without a format they stay as they are, since every switch is refused for some family.
    """
    if model_format is None or (default is None and _EFFORT not in sampling and _KWARGS not in sampling):
        return sampling
    fitted = dict(sampling)
    effort, kwargs = fitted.pop(_EFFORT, None), dict(fitted.pop(_KWARGS, None) or {})
    # As on vLLM, the template's own switch outranks an effort. Another family's switch comes after both.
    wishes = [kwargs.get(name) for name in model_format.thinking_on if name != _EFFORT]
    wishes += [None if effort is None else effort != "none", *map(kwargs.get, THINKING_SWITCHES), default]
    if model_format.can_think:  # vLLM's parser would obey a switch that the template ignores, and miss the thought.
        kwargs = {name: value for name, value in kwargs.items() if name not in THINKING_SWITCHES}
    if (thinks := next((wish for wish in wishes if wish is not None), None)) is not None:
        switch = thinking_settings(model_format, thinks=bool(thinks))
        kwargs |= switch.pop(_KWARGS, {})
        # Where a model's default is to think, its default effort is the one to think at.
        fitted |= {} if thinks and model_format.thinks_by_default else switch
    if thinks and effort in EFFORTS[1:] and (levels := [each for each in model_format.efforts if each != "none"]):
        # Of two that are equally near, the higher is taken.
        fitted[_EFFORT] = min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
    return fitted | {_KWARGS: kwargs} if kwargs and model_format.takes_template_kwargs else fitted
