"""Writes JSON Schemas as rules of llguidance's Lark dialect."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from _pawl_core import ApiError, Json

# This allows pretty-printing. It is bounded, since a weak model would otherwise pad until it ran out of tokens.
SPACE = r" |\n\n?[ \t]{0,32}"

_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
# Keywords whose values are schemas or lists of them, and those that map names to schemas.
_NESTING = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_NAMING = ("$defs", "definitions", "patternProperties", "properties")
# llguidance follows `$ref`s by recursion. At a few thousand levels it overflows the stack, which kills the process.
_MAX_DEPTH, _MAX_DEPTH_THROUGH_REFS = 120, 2000


def json_rule(schema: Json, *, lenient: bool = False) -> str:
    """A keyword that llguidance cannot enforce makes the rule fail to compile, or is ignored if `lenient`."""
    if _too_deep(schema):
        raise ApiError(400, "The JSON schema is nested too deeply, or has too many definitions.")
    options = {"whitespace_pattern": SPACE, "coerce_one_of": True, "lenient": lenient}
    plain = _simplified(schema) if schema.get("not") != {} else schema
    return f"%json {json.dumps(plain | {'x-guidance': options})}"


def arguments_rule(parameters: Json | None) -> str:
    """Enforces as much of a tool's schema as it can, so that one unsupported schema does not block other tools."""
    return lenient_rule(object_schema(parameters), {"type": "object"})


def object_schema(parameters: Json | None) -> Json:
    """The schema of a tool's arguments, or of any object if that is too deep to follow."""
    schema = {"additionalProperties": False} if parameters is None else parameters
    return ({} if _too_deep(schema) else schema) | {"type": "object"}


def lenient_rule(schema: Json, fallback: Json) -> str:
    if not _too_deep(schema) and compiles(rule := json_rule(schema, lenient=True)):
        return rule
    return json_rule(fallback)


def compiles(rule: str) -> bool:
    failed, _ = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return not failed


def _too_deep(schema: Json) -> bool:
    """Bounds the depth by the worst case: a path through every `$ref` target, each from its deepest mention."""
    mentions: dict[tuple[int, str], int] = {}
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while pending:
        node, depth, scope = pending.pop()
        if depth > _MAX_DEPTH:
            return True
        if isinstance(node, dict):
            if any(isinstance(node.get(keyword), str) for keyword in ("$id", "id")):
                scope = id(node)  # Under another id, the same `$ref` has another target.
            if isinstance(target := node.get("$ref"), str):
                mentions[scope, target] = max(depth + 1, mentions.get((scope, target), 0))
            node = list(node.values())
        if isinstance(node, list):
            pending += ((child, depth + 1, scope) for child in node)
    return sum(mentions.values()) > _MAX_DEPTH_THROUGH_REFS


def _simplified(schema: Any) -> Any:
    """Removes the idioms of pydantic and zod that llguidance refuses, and that are not needed."""
    if isinstance(schema, list):
        return list(map(_simplified, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:
        return False
    schema = dict(schema)
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)  # In JSON Schema, an unknown format is only an annotation.
    elif _LOOK_AROUND.search(str(schema.get("pattern"))):
        del schema["pattern"]  # zod spells the format out again.
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    for keyword, value in schema.items():
        if keyword in _NESTING:
            schema[keyword] = _simplified(value)
        elif keyword in _NAMING and isinstance(value, dict):
            schema[keyword] = {name: _simplified(each) for name, each in value.items()}
    return schema
