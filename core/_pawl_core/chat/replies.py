"""What a model can be taught of a reply that it did not write. The gateway, the learner and exports share this."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from _pawl_core.errors import PawlError
from _pawl_core.formats import ModelFormat
from _pawl_core.json import Json, json_digest
from _pawl_core.records import Step

# A template's instructions may mention one of these, which makes it a control token. In a reply it is ordinary text.
_HTML_TAG = re.compile(r"</?(?:code|pre|p|b|i|em|strong|ul|ol|li|table|tr|th|td|h[1-6])>")


def fit_reply(step: Step, model_format: ModelFormat | None) -> Step:
    """Keeps the calls that the model can make at once. If it cannot be taught, raises PawlError without quoting it."""
    if model_format is None or model_format.unreadable:
        return step
    if has_too_many_calls(step.tool_calls, model_format):
        step = replace(step, tool_calls=step.tool_calls[:1])
    if step.tool_calls and not model_format.calls:
        raise PawlError("the base model has no syntax for tool calls")
    if step.tools and step.sampling.get("tool_choice") != "none":
        written = model_format.read(model_format.answer_open + step.content, step.schemas)
        if written.calls or written.has_malformed_call:
            raise PawlError('it has a tool call written as text, and not in "tool_calls"')
    texts = _texts(step.content, *map(parsed_call, step.tool_calls))
    spelled = {token for text in texts for token in model_format.control_tokens if token in text}
    if not all(map(_HTML_TAG.fullmatch, spelled)):
        raise PawlError("its text spells one of the base model's control tokens")
    return step


def has_too_many_calls(calls: list[Json], model_format: ModelFormat | None) -> bool:
    """Whether there are several, and the model makes one at a time."""
    return bool(calls[1:] and model_format and model_format.calls and model_format.calls[0].between is None)


def reply_hash(step: Step, base_model: str) -> str:
    """Names a reply in its conversation, whatever the system prompt, so that a thought stored for it can be found."""
    said = [each for each in step.own_messages if each["role"] != "system"]
    reply = [each["function"] for each in step.tool_calls] or step.content.strip()
    return json_digest([base_model, said, reply])


def parsed_call(call: Json) -> tuple[str, Any]:
    """Its name and its arguments, which stay text if they are not JSON."""
    try:
        return call["function"]["name"], orjson.loads(call["function"]["arguments"] or "{}")
    except orjson.JSONDecodeError:
        return call["function"]["name"], call["function"]["arguments"]


def _texts(*values: Any) -> Iterator[str]:
    """Every string and key within. It does not recurse, since a client chooses how deep arguments go."""
    waiting = list(values)
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
