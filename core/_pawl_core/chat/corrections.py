"""Works out what a step should have been, from a rater's correction or the model's retry given a comment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from _pawl_core.chat.json_schema import ArgumentSchema, leaves, value_at, with_value
from _pawl_core.chat.replies import fit_reply, parsed_call
from _pawl_core.chat.request import as_assistant_message, tool_call
from _pawl_core.errors import PawlError
from _pawl_core.formats import ModelFormat
from _pawl_core.records import Feedback, Interaction, Json, Step
from _pawl_core.words import plain_words

# The keywords with which a schema says whether an object may have keys that it does not declare.
_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}


@dataclass(frozen=True)
class Correction:
    # The index of the corrected step in its interaction.
    step: int
    content: str
    tool_calls: list[Json]

    def applied_to(self, step: Step) -> Step:
        return replace(step, content=self.content, tool_calls=self.tool_calls, reasoning="", finish_reason="stop")


@dataclass(frozen=True)
class Variation:
    """A step's only tool call, with one enum argument changed from `was` to `value`."""

    was: Any
    value: Any
    call: Json


def correction_of(interaction: Interaction, feedback: Feedback) -> Correction:
    """Finds the step that the feedback corrects, and its new output. Raises PawlError if there can be none.

    Tool calls replace the first step that called one of those tools. Text replaces the last step, unless it is that
    step's arguments in JSON or names another value of an enum argument, in which case it corrects that call.
    """
    if not feedback.correction:
        return Correction(**(feedback.retry or {}))
    steps = interaction.steps_targeted(feedback.target, feedback.part)
    message = as_assistant_message(feedback.correction)
    if not isinstance(text := message["content"], str):
        raise _unusable("it is not text")
    if not steps:
        raise _unusable("the reply has no step to correct")
    if not (text.strip() or message.get("tool_calls")):
        raise _unusable('it has neither text nor "tool_calls"')
    last = steps[max(steps)]
    if calls := message.get("tool_calls"):
        matching = (number for number, step in steps.items() if _names(step.tool_calls) & _names(calls))
        number = next(matching, min(steps))
        for call in calls:
            _check_call(call["function"], steps[number])
        if feedback.target == "call":  # The step's other calls are kept.
            made = steps[number].tool_calls
            calls = [each for call in made for each in (calls if call["id"] == feedback.part else [call])]
        return Correction(number, text, calls)
    if calls := _calls_from_arguments(text, last):
        _check_call(calls[0]["function"], last)
        return Correction(max(steps), last.content, calls)
    renamed = [
        Correction(number, step.content, [each.call])
        for number, step in steps.items()
        for each in variations(step)
        if has_word(text, each.value) and not (has_word(text, each.was) or has_word(last.content, each.value))
    ]
    # Of a call that is written out, one listed value may not be all that has changed.
    if _is_written_call(text, last) and (len(renamed) != 1 or len(parsed_call(renamed[0].tool_calls[0])[1]) > 1):
        raise _unusable('it has a tool call written as text, which belongs under "tool_calls"')
    return renamed[0] if len(renamed) == 1 else Correction(max(steps), text, [])


def corrected_step(step: Step, correction: Correction, model_format: ModelFormat | None) -> Step:
    """The step with its new output, as far as this model can write that. Raises PawlError if it cannot."""
    try:
        return fit_reply(correction.applied_to(step), model_format)
    except PawlError as fault:
        raise _unusable(str(fault)) from None


def why_correction_unusable(
    interaction: Interaction, feedback: Feedback, model_format: ModelFormat | None
) -> str | None:
    try:
        if feedback.correction:
            correction = correction_of(interaction, feedback)
            corrected_step(interaction.steps[correction.step], correction, model_format)
    except PawlError as fault:
        return str(fault)
    return None


def _check_call(function: Json, step: Step) -> None:
    """The messages quote no user data, since they are stored with the run, which outlives an erasure."""
    if step.origin == "imported" and not step.tools:
        return
    if (schema := step.schemas.get(function["name"])) is None:
        raise _unusable("it calls a tool that the model was not offered")
    rules, arguments = ArgumentSchema(schema), parsed_call({"function": function})[1]
    declared = set(properties) if isinstance(properties := schema.get("properties"), dict) else set()
    if not rules.accepts(arguments):
        named = sorted(declared & rules.at_fault(arguments)) if isinstance(arguments, dict) else []
        raise _unusable(f"a tool call's arguments broke its schema{': see ' * bool(named)}{', '.join(named)}")
    # Most schemas allow other keys only by their silence, and a misspelt one would be learned.
    if declared and not schema.keys() & _OTHER_KEYS:
        given = (own for _, own in map(parsed_call, step.tool_calls) if isinstance(own, dict))
        if arguments.keys() - declared.union(rules.declared_keys(arguments, ()), *given):
            raise _unusable(f"it has an argument that is none of its tool's: {', '.join(sorted(declared))}")


def _calls_from_arguments(text: str, step: Step) -> list[Json]:
    """The step's only call with other arguments, if the text is a JSON object that has one of that call's keys."""
    if len(step.tool_calls) != 1:
        return []
    name, given = parsed_call(step.tool_calls[0])
    call = tool_call(step.tool_calls[0]["id"], name, text.strip())
    written = parsed_call(call)[1]
    return [call] if isinstance(written, dict) and isinstance(given, dict) and written.keys() & given.keys() else []


def _is_written_call(text: str, step: Step) -> bool:
    """Whether text that would replace a step's calls is like `tool(...)`, and so not words for the user."""
    name, bracket, rest = text.strip().partition("(")
    return bool(step.tool_calls and bracket) and name.strip() in step.schemas and rest.endswith(")")


def _unusable(cause: str) -> PawlError:
    return PawlError(f"its correction cannot be used: {cause}")


def variations(step: Step) -> Iterator[Variation]:
    if len(step.tool_calls) != 1:
        return
    (call,) = step.tool_calls
    name = call["function"]["name"]
    schema = ArgumentSchema(step.schemas.get(name, {}))
    try:
        arguments = orjson.loads(call["function"]["arguments"])
    except orjson.JSONDecodeError:
        return
    for path in leaves(arguments) if schema.accepts(arguments) else ():
        was = value_at(arguments, path)
        for option in schema.options(arguments, path) or ():
            if option != was:
                changed = orjson.dumps(with_value(arguments, path, option)).decode()
                yield Variation(was, option, tool_call(call["id"], name, changed))


def same_output(step: Step, other: Step) -> bool:
    """Whether two steps make the same tool calls or, if neither makes any, give the same text."""
    if step.tool_calls or other.tool_calls:
        return list(map(parsed_call, step.tool_calls)) == list(map(parsed_call, other.tool_calls))
    return step.content.strip() == other.content.strip()


def _names(calls: Sequence[Json]) -> set[str]:
    return {call["function"]["name"] for call in calls}


def has_word(text: str, value: Any) -> bool:
    """Whether the text mentions the value, ignoring case and punctuation: `card_arrival` is in "Card arrival."."""
    words, wanted = (" ".join(plain_words(str(each))) for each in (text, value))
    return isinstance(value, str) and bool(wanted) and f" {wanted} " in f" {words} "
