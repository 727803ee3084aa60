"""Asks an untrusted JSON Schema, within bounds, which arguments are valid and which other values one could take."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend, validator_for
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from _pawl_core.json import Json, JsonPath, is_too_deep

_IN_NO_ENUM = "\0"
_MAX_REFERENCES = 10_000


class ArgumentSchema:
    """If the schema is invalid or cannot be evaluated, every value passes."""

    def __init__(self, schema: Json) -> None:
        try:
            kind = validator_for(schema, default=Draft202012Validator)
            kind.check_schema(schema)
        except Exception:  # noqa: BLE001  Besides its own error, jsonschema passes on those of `re`, `urllib` and more.
            kind, schema = Draft202012Validator, {}
        references = {name: self._counted(rule) for name, rule in kind.VALIDATORS.items() if name.startswith("$")}
        rules = references | {"pattern": _pattern, "properties": self._recording_matches(kind.VALIDATORS["properties"])}
        bounded = extend(kind, rules)  # type: ignore[no-untyped-call]
        # The registry is empty so that a `$ref` to a URL is not fetched.
        self._validator = bounded(_without_unbounded_keywords(schema), registry=Registry())
        self._followed = 0
        self._matches: list[tuple[Any, Json]] = []

    def accepts(self, arguments: Any) -> bool:
        return isinstance(arguments, dict) and not is_too_deep(arguments) and not self._errors(arguments)

    def missing(self, arguments: Json) -> list[tuple[JsonPath, str]]:
        """Each required key that is absent, after the path of the object that lacks it."""
        lacking: list[Any] = [error for error in self._errors(arguments) if error.validator == "required"]
        # In draft 3, `required` is a boolean.
        lacking = [error for error in lacking if isinstance(error.validator_value, list)]
        found = ((tuple(e.absolute_path), key) for e in lacking for key in e.validator_value if key not in e.instance)
        return list(dict.fromkeys(found))

    def at_fault(self, arguments: Json) -> set[str]:
        """The arguments that are invalid or missing."""
        invalid = {str(error.absolute_path[0]) for error in self._errors(arguments) if error.absolute_path}
        return invalid | {key for path, key in self.missing(arguments) if not path}

    def options(self, arguments: Json, path: JsonPath) -> list[Any] | None:
        """Every value allowed at `path`, or None if the schema does not enumerate them."""
        value, listed = value_at(arguments, path), self.listed(arguments, path)
        if isinstance(value, bool) and value not in listed:
            listed += [True, False]
        return listed if value in listed else None

    def listed(self, arguments: Json, path: JsonPath) -> list[Any]:
        """The values that the schema names for `path`, which may be an absent key.

        This validates a value that no enum holds, and reads the enums from the errors. That covers references, unions
        and nesting without walking the schema.
        """
        changed = with_value(arguments, path, _IN_NO_ENUM)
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
        return listed

    def declared_keys(self, arguments: Json, path: JsonPath) -> list[str]:
        """The properties declared for the object at `path`. Only union branches that it fits count."""
        part = value_at(arguments, path)
        self._errors(arguments)
        return list(dict.fromkeys(name for matched, declared in self._matches if matched is part for name in declared))

    def _errors(self, value: Any) -> list[ValidationError]:
        self._followed, self._matches = 0, []
        try:
            return list(self._validator.iter_errors(value))
        except Exception:  # noqa: BLE001  A `$ref` may lead nowhere, in a circle, or to what is not a schema.
            return []

    def _recording_matches(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def check(validator: Any, declared: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
            errors = list(rule(validator, declared, value, schema))
            if not errors and isinstance(value, dict) and all(name in value for name in schema.get("required", ())):
                self._matches.append((value, declared))
            return iter(errors)

        return check

    def _counted(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def follow(*arguments: Any) -> Any:
            self._followed += 1
            if self._followed > _MAX_REFERENCES:
                raise RecursionError
            return rule(*arguments)

        return follow


def value_at(value: Any, path: JsonPath) -> Any:
    return reduce(getitem, path, value)


def with_value(container: Any, path: JsonPath, value: Any) -> Any:
    """A copy with `value` at `path`. Whatever is not on the path is shared with the original."""
    if not path:
        return value
    changed = copy.copy(container)
    changed[path[0]] = with_value(container[path[0]], path[1:], value) if path[1:] else value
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


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Json) -> Iterator[ValidationError]:
    """Matches with Pydantic's linear-time engine. A pattern with look-around or back-references always passes."""
    try:
        matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield ValidationError("it does not match its pattern")


def _without_unbounded_keywords(schema: Any) -> Any:
    """Drops `$schema`, which would restore the default validator, and `patternProperties`, which uses `re`."""
    if isinstance(schema, list):
        return list(map(_without_unbounded_keywords, schema))
    if not isinstance(schema, dict):
        return schema
    dropped = {"$schema"}
    if "patternProperties" in schema:
        dropped |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {name: _without_unbounded_keywords(each) for name, each in schema.items() if name not in dropped}
