"""Takes a tool's JSON Schema apart, for a syntax that is not JSON. A part that makes no sense allows any value."""

from typing import Any

from _pawl_core import Json

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_ROOT = "#/$defs/root"

# One of each type, with no conditions.
ANY_VALUE: list[Json] = [{"type": kind} for kind in _TYPES if kind != "integer"]


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The branches of a schema, through unions and local references. Each has a `const` or a single `type`."""
    found: list[Json] = []
    pending, seen = [schema], set()
    while pending:
        if (node := pending.pop()) is False or id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            return ANY_VALUE
        named = node.get("type", "object" if "properties" in node else None)
        types = [kind for kind in _TYPES if kind == named or kind in _listed(node, "type")]
        branches = _listed(node, "anyOf") or _listed(node, "oneOf") or _listed(node, "allOf")[:1]
        if values := [node["const"]] if "const" in node else _listed(node, "enum"):
            found += ({"const": value} for value in values)
        elif isinstance(reference := node.get("$ref"), str):
            pending.append(_target(reference, root))
        elif branches and "properties" not in node and named in (None, "object"):
            pending += reversed(branches)
        elif types:
            found += (node if kind == node.get("type") else node | {"type": kind} for kind in types)
        else:
            return ANY_VALUE
    return found or ANY_VALUE


def properties(schema: Json) -> dict[str, tuple[Any, bool]]:
    """Each key that an object declares or requires, with its schema and whether it is required."""
    declared = found if isinstance(found := schema.get("properties"), dict) else {}
    required = dict.fromkeys(key for key in _listed(schema, "required") if isinstance(key, str))
    return {key: (declared.get(key), key in required) for key in declared | required if declared.get(key) is not False}


def bounds(schema: Json, least: str, most: str, limit: int) -> tuple[int, int | None]:
    """The values of two keywords such as `minItems` and `maxItems`. One above `limit` is left out."""
    low, high = (each if type(each) is int and 0 <= each <= limit else None for each in map(schema.get, (least, most)))
    return low or 0, None if high is None else max(high, low or 0)


def standalone(part: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own, in which references still lead where they did."""
    moved = _moved(part)
    return part if moved == part else moved | {"$defs": {"root": _moved(root)}}


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_moved, node))
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = _ROOT + reference[1:]
    return moved


def _target(reference: str, root: Json) -> Any:
    start, *path = reference.split("/")
    node: Any = root if start == "#" else None
    for key in path:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _listed(schema: Json, keyword: str) -> list[Any]:
    return values if isinstance(values := schema.get(keyword), list) else []
