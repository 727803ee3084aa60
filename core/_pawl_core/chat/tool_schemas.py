"""Rewrites tools for a chat template that fails on a schema, or shows only part of it.

An engine builds its grammar from the same tools, so a rewritten schema accepts exactly the arguments that it did. What
a template cannot be made to show goes into a description. A fitted tool stays as it is when it is fitted again.
"""

import json
from typing import Any

from _pawl_core.formats import STRICT_RULES, HistoryRules, ModelFormat
from _pawl_core.json import Json

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_SCALARS = ("string", "integer", "number", "boolean")
# Keywords that hold schemas by name, and those that hold one schema or a list. Any other holds data.
_NAMED = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_UNNAMED = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
}
_MAX_DEPTH = 24
# Inlining may copy this many times a schema's own text.
_MAX_GROWTH = 4


class _NotInlinableError(Exception):
    pass


def fit_tools(tools: list[Json], model_format: ModelFormat | None) -> list[Json]:
    rules = model_format.history if model_format else STRICT_RULES
    if not rules.bare_tools:
        tools = list(map(_described, tools))
    if rules.schemas == "whole" and rules.any_default:
        return tools
    return [tool | {"function": _fitted(tool["function"], rules)} for tool in tools]


def _described(tool: Json) -> Json:
    function = tool["function"]
    if function.get("description") is not None and function.get("parameters") is not None:
        return tool
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    filled = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return tool | {"function": filled | function | filled}


def _fitted(function: Json, rules: HistoryRules) -> Json:
    if not (schema := function.get("parameters")):
        return function
    if rules.schemas == "whole":
        return function | {"parameters": _with_fitted_properties(schema, rules, notes=False)}
    try:
        schema = _Inliner(schema).inline(schema)
        is_listed = not any(map(schema.get, (_NAMED | _UNNAMED) - {"properties"}))
    except _NotInlinableError:
        is_listed = False
    schema = _with_fitted_properties(schema, rules, notes=is_listed)
    return (function if is_listed else _noted(function, "Schema", schema)) | {"parameters": schema}


def _with_fitted_properties(schema: Json, rules: HistoryRules, *, notes: bool) -> Json:
    def fitted(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if not rules.any_default and part.keys() & {"enum", "oneOf"} and not isinstance(part.get("default", ""), str):
            part = _noted(_without(part, "default"), "Default", part["default"])
        return _noted(part, "Schema", _without(part, "description")) if notes and not _is_shown(part, rules) else part

    if not isinstance(properties := schema.get("properties"), dict):
        return schema
    return schema | {"properties": {name: fitted(each) for name, each in properties.items()}}


def _is_shown(schema: Any, rules: HistoryRules) -> bool:
    """Whether a template that goes by each `type` shows all of this schema's names, types and choices."""
    if not isinstance(schema, dict):
        return True
    kind, items, properties = schema.get("type"), schema.get("items"), schema.get("properties")
    if any(isinstance(schema.get(key), dict | list) for key in (_NAMED | _UNNAMED) - {"items", "properties"}):
        return False
    if "const" in schema or ("enum" in schema and kind != "string"):
        return False
    if rules.schemas == "flat":
        return not properties and (not items or (kind == "array" and items in ({"type": each} for each in _SCALARS)))
    if properties:
        return (
            kind == "object" and isinstance(properties, dict) and all(_is_shown(p, rules) for p in properties.values())
        )
    return not items or (kind == "array" and isinstance(items, dict) and _is_shown(items, rules))


class _Inliner:
    """Replaces references, and the unions that only wrap one schema. It gives up on a recursive or huge result."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._characters_left = _MAX_GROWTH * len(_text(root))

    def inline(self, schema: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise _NotInlinableError
        if isinstance(schema, list):
            return [self.inline(each, depth + 1) for each in schema]
        if not isinstance(schema, dict):
            return schema
        # These change what a reference points to.
        if schema.keys() & {"$dynamicRef", "$recursiveRef"} or (depth and "$id" in schema):
            raise _NotInlinableError
        inlined = _without(schema, "$ref", "$defs", "definitions")
        for key, value in inlined.items():
            if key in _NAMED and isinstance(value, dict):
                inlined[key] = {name: self.inline(each, depth + 1) for name, each in value.items()}
            elif key in _UNNAMED:
                inlined[key] = self.inline(value, depth + 1)
        if "$ref" not in schema:
            return _unwrapped(inlined)
        if (merged := _merged(self.inline(self._target(schema["$ref"]), depth + 1), inlined)) is None:
            raise _NotInlinableError
        return merged

    def _target(self, reference: Any) -> Json:
        start, *path = str(reference).split("/")
        target: Any = self._root
        for key in path:
            target = target.get(key) if isinstance(target, dict) else None
        self._characters_left -= len(_text(target))
        # A pointer with escapes is rare enough to be left to the engine.
        if start != "#" or {"~", "%"} & {*reference} or not isinstance(target, dict) or self._characters_left < 0:
            raise _NotInlinableError
        return target


def _unwrapped(schema: Json) -> Json:
    match schema:
        case {"allOf": [dict(only)]}:
            return _merged(only, _without(schema, "allOf")) or schema
        case {"anyOf": [{"type": kind, **rest}, {"type": "null", **more}]} if kind in _SCALARS and not (rest or more):
            # OpenAPI's `nullable` would read better, but a grammar would then refuse null.
            return _merged({"type": [kind, "null"]}, _without(schema, "anyOf")) or schema
    return schema


def _merged(inner: Json, outer: Json) -> Json | None:
    """None if `outer` has constraints of its own, which could mean something else beside those of `inner`."""
    is_safe = all(key in _ANNOTATIONS or (key == "type" and inner.get(key) == outer[key]) for key in outer)
    return inner | outer if is_safe else None


def _noted(described: Json, label: str, value: Any) -> Json:
    text, note = str(described.get("description") or ""), f"{label}: {_text(value)}."
    return described if text.endswith(note) else described | {"description": f"{text} {note}".lstrip()}


def _without(schema: Json, *keys: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keys}


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
