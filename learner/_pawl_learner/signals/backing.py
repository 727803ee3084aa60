"""Whether a comment bears out what a retry changed in a call.

A retry is learned whole, as a correction. Told only that something was wrong, a model changes its call at random.
"""

from typing import Any

from _pawl_core import Json, Step
from _pawl_core.chat import ArgumentSchema, Correction, parsed_call
from _pawl_core.privacy import COMMON_WORDS, words_in
from _pawl_learner.samples.mentions import named_in


def is_backed(retry: Correction, step: Step, comment: str) -> bool:
    """A retry that makes no call always is. Its calls must fit their schemas."""
    before = list(map(parsed_call, step.tool_calls))

    def is_backed_call(name: str, arguments: Json) -> bool:
        if earlier := [own for each, own in before if each == name and isinstance(own, dict)]:
            return any(_backs_changes(comment, step.schemas[name], own, arguments) for own in earlier)
        return name in named_in(comment, step.schemas)

    after = list(map(parsed_call, retry.tool_calls))
    # What the comment objects to would be learned as right, along with the rest of the call.
    is_ignored = (_values_of(key, before) == _values_of(key, after) for key in arguments_named(step, comment))
    if [name for name, _ in before] == [name for name, _ in after] and any(is_ignored):
        return False
    return all(is_backed_call(*each) for each in after)


def arguments_named(step: Step, comment: str) -> list[str]:
    """The arguments that the comment names, among those of the tools that the step called."""
    schemas = (step.schemas.get(call["function"]["name"], {}) for call in step.tool_calls)
    return sorted(named_in(comment, {key for schema in schemas for key in schema.get("properties") or ()}))


def _values_of(key: str, calls: list[tuple[str, Any]]) -> list[Any]:
    return [arguments.get(key) for _, arguments in calls if isinstance(arguments, dict)]


def _backs_changes(comment: str, parameters: Json, before: Json, after: Json) -> bool:
    schema, said = ArgumentSchema(parameters), words_in(comment)
    named = named_in(comment, {*schema.declared_keys(after, ()), *before, *after})

    def is_backed_value(key: str, value: Any) -> bool:
        words = words_in(str(value))
        gained = words - words_in(str(before.get(key, ""))) - COMMON_WORDS
        if gained & said or (words and words <= said):
            return True
        if schema.options(after, (key,)) is not None:
            # Where there is nothing else to change, the comment may describe the option in words of its own.
            return len({*before, *after}) == 1
        # It may say how to write the value, as in "Give the date in ISO format".
        return bool(words) and key in named

    changed = {key: value for key, value in after.items() if key not in before or before[key] != value}
    return before.keys() - after.keys() <= named and all(is_backed_value(*each) for each in changed.items())
