"""jsonschema, made fit for a client's schema, whose patterns or references could otherwise run for ever."""

from collections.abc import Callable, Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend, validator_for
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from _pawl_core.records import Json

_MAX_REFERENCES = 10_000


class BoundedValidator:
    """A schema that cannot be evaluated says nothing against a value."""

    def __init__(self, schema: Json) -> None:
        try:
            kind = validator_for(schema, default=Draft202012Validator)
            kind.check_schema(schema)
        except Exception:  # noqa: BLE001  Besides its own error, jsonschema passes on those of `re`, `urllib` and more.
            kind, schema = Draft202012Validator, {}
        references = {name: self._counted(rule) for name, rule in kind.VALIDATORS.items() if name.startswith("$")}
        rules = references | {"pattern": _pattern, "properties": self._noted(kind.VALIDATORS["properties"])}
        bounded = extend(kind, rules)  # type: ignore[no-untyped-call]
        # An empty registry, or a `$ref` to a URL would be fetched.
        self._validator = bounded(_disarmed(schema), registry=Registry())
        self._followed = 0
        self._met: list[tuple[Any, Json]] = []

    def errors(self, value: Any) -> list[ValidationError]:
        self._followed, self._met = 0, []
        try:
            return list(self._validator.iter_errors(value))
        except Exception:  # noqa: BLE001  A `$ref` may lead nowhere, in a circle, or to what is not a schema.
            return []

    def properties(self, value: Any, part: Json) -> list[str]:
        """Those that the schema declares for an object within `value`. Of a union, only branches that it fits count."""
        self.errors(value)
        return list(dict.fromkeys(name for met, declared in self._met if met is part for name in declared))

    def _noted(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def check(validator: Any, declared: Json, value: Any, schema: Json) -> Iterator[ValidationError]:
            errors = list(rule(validator, declared, value, schema))
            if not errors and isinstance(value, dict) and all(name in value for name in schema.get("required", ())):
                self._met.append((value, declared))
            return iter(errors)

        return check

    def _counted(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        def follow(*arguments: Any) -> Any:
            self._followed += 1
            if self._followed > _MAX_REFERENCES:
                raise RecursionError
            return rule(*arguments)

        return follow


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Json) -> Iterator[ValidationError]:
    """Pydantic's engine takes linear time. It has no look-around or back-references, so those pass."""
    try:
        matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield ValidationError("it does not match its pattern")


def _disarmed(schema: Any) -> Any:
    """An inner `$schema` would bring the stock rules back, and names are always matched with `re`."""
    if isinstance(schema, list):
        return list(map(_disarmed, schema))
    if not isinstance(schema, dict):
        return schema
    dropped = {"$schema"}
    if "patternProperties" in schema:
        dropped |= {"patternProperties", "additionalProperties", "unevaluatedProperties"}
    return {name: _disarmed(each) for name, each in schema.items() if name not in dropped}
