"""Asks a tool's JSON Schema which arguments are valid, and which other values one could have taken."""

import copy
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

from jsonschema import ValidationError

from _pawl_core.chat.validation import BoundedValidator
from _pawl_core.json import Json, JsonPath, is_too_deep

_IN_NO_ENUM = "\0"


class ArgumentSchema:
    def __init__(self, schema: Json) -> None:
        self._validator = BoundedValidator(schema)
        self._errors = self._validator.errors

    def accepts(self, arguments: Any) -> bool:
        return isinstance(arguments, dict) and not is_too_deep(arguments) and not self._errors(arguments)

    def options(self, arguments: Json, path: JsonPath) -> list[Any] | None:
        """Every value allowed at `path`, or None if the schema does not enumerate them.

        This validates a value that no enum holds, and reads the enums from the errors. That covers references, unions
        and nesting without walking the schema.
        """
        value, changed = value_at(arguments, path), with_value(arguments, path, _IN_NO_ENUM)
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

    def absent_keys(self, arguments: Json, path: JsonPath) -> list[str]:
        """The properties that the schema declares for the object at `path`, and that the object lacks."""
        container = value_at(arguments, path)
        return [key for key in self._validator.properties(arguments, container) if key not in container]


def value_at(value: Any, path: JsonPath) -> Any:
    return reduce(getitem, path, value)


def with_value(container: Any, path: JsonPath, value: Any) -> Any:
    """A copy with `value` at `path`. Whatever is not on the path is shared with the original."""
    if not path:
        return value
    changed = copy.copy(container)
    changed[path[0]] = with_value(container[path[0]], path[1:], value)
    return changed


def _flatten(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    for error in errors:
        yield error
        yield from _flatten(error.context or ())


def leaves(value: Any, path: JsonPath = ()) -> Iterator[JsonPath]:
    """The path of each string, number, boolean and null, in the order written."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, (*path, key))
    else:
        yield path
