"""Asks a tool's JSON Schema which arguments are valid, and which other values one could have taken."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from jsonschema import ValidationError

from pawl_core._json import is_too_deep
from pawl_core._records import Json
from pawl_core._validation import BoundedValidator

Path: TypeAlias = tuple[str | int, ...]

_IN_NO_ENUM = "\0"


class ArgumentSchema:
    def __init__(self, schema: Json) -> None:
        self._errors = BoundedValidator(schema).errors

    def accepts(self, arguments: Any) -> bool:
        return isinstance(arguments, dict) and not is_too_deep(arguments) and not self._errors(arguments)

    def options(self, arguments: Json, path: Path) -> list[Any] | None:
        """Every value allowed at `path`, or None where the schema does not list them.

        The validator is shown a value that no list holds, and its complaints name the lists. That covers
        references, unions and nesting without walking the schema.
        """
        changed: Any = copy.deepcopy(arguments)
        holder = changed
        for key in path[:-1]:
            holder = holder[key]
        value, holder[path[-1]] = holder[path[-1]], _IN_NO_ENUM

        listed: list[Any] = []
        for error in _flatten(self._errors(changed)):
            rule: Any = error.validator_value
            if tuple(error.absolute_path) != path:
                continue
            if error.validator == "enum":
                listed += rule
            elif error.validator == "const":
                listed.append(rule)
            elif error.validator == "type" and rule == "null":
                listed.append(None)
        if isinstance(value, bool) and value not in listed:
            listed += [True, False]
        return listed if value in listed else None


def _flatten(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    for error in errors:
        yield error
        yield from _flatten(error.context or ())


def leaves(value: Any, path: Path = ()) -> Iterator[Path]:
    """The path of each string, number, boolean and null, in the order written."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    else:
        yield path
