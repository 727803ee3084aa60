"""Renders messages with a model's chat template, the same way for the engine and the learner."""

from inspect import signature
from typing import Any

import orjson

from _pawl_core.formats import ModelFormat, format_of
from _pawl_core.json import Json, loads_exact


def render_prompt(
    tokenizer: Any, messages: list[Json], tools: list[Json], options: Json | None = None, *, for_reply: bool = True
) -> list[int]:
    """Control tokens in a message stay text. `for_reply` ends the prompt where the assistant would begin.

    `options` are the template's own arguments, such as `enable_thinking`.
    """
    if not format_of(tokenizer).arguments_as_text:
        messages = list(map(_with_parsed_arguments, messages))
    # A client sets these, so it must not reach the method's own parameters, one of which is another template.
    reserved = signature(tokenizer.apply_chat_template).parameters
    tokens: list[int] = tokenizer.apply_chat_template(
        messages,
        tools=tools or None,
        add_generation_prompt=for_reply,
        return_dict=False,
        sanitize_control_tokens=True,
        **{name: value for name, value in (options or {}).items() if name not in reserved},
    )
    return tokens


def template_options(sampling: Json) -> Json:
    """The template's arguments under a request's sampling settings, by vLLM's rules."""
    options = dict(sampling.get("chat_template_kwargs") or {})
    if effort := sampling.get("reasoning_effort"):
        options = {"enable_thinking": effort != "none"} | options | {"reasoning_effort": effort}
    return options


def thinking_settings(model_format: ModelFormat, *, thinks: bool) -> Json:
    """The sampling settings that switch thinking on, or off as far as the model allows. Empty if it has no switch."""
    options = model_format.thinking_on if thinks else model_format.thinking_off
    # vLLM refuses `chat_template_kwargs` for Mistral, whose switch is a field of the request too.
    return dict(options) if not options or "reasoning_effort" in options else {"chat_template_kwargs": dict(options)}


def _with_parsed_arguments(message: Json) -> Json:
    def parsed(call: Json) -> Json:
        try:
            arguments = loads_exact(call["function"]["arguments"] or "{}")
        except orjson.JSONDecodeError:
            return call
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(parsed, message["tool_calls"]))} if "tool_calls" in message else message
