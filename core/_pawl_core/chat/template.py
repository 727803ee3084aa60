"""Renders messages with a model's chat template, the same way for the engine and the learner."""

from typing import Any

import orjson

from _pawl_core.json import Json, loads_exact


def render_prompt(tokenizer: Any, messages: list[Json], tools: list[Json], *, for_reply: bool = True) -> list[int]:
    """Control tokens in a message stay text. `for_reply` ends the prompt where the assistant would begin."""
    tokens: list[int] = tokenizer.apply_chat_template(
        list(map(_with_parsed_arguments, messages)),
        tools=tools or None,
        add_generation_prompt=for_reply,
        return_dict=False,
        sanitize_control_tokens=True,
    )
    return tokens


def _with_parsed_arguments(message: Json) -> Json:
    """Templates expect a call's arguments as an object."""

    def parsed(call: Json) -> Json:
        try:
            arguments = loads_exact(call["function"]["arguments"] or "{}")
        except orjson.JSONDecodeError:
            return call
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(parsed, message["tool_calls"]))} if "tool_calls" in message else message
