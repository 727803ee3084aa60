"""Parses untrusted JSON with a depth limit, since orjson reads 1,024 levels but can write only 255."""

import json
from hashlib import blake2b
from itertools import chain
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]
# The keys and indexes that lead to a value within another.
JsonPath: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 128


def loads_shallow(text: str) -> Any:
    """JSON that is nested more than `MAX_DEPTH` levels counts as malformed."""
    if is_too_deep(value := orjson.loads(text)):
        raise orjson.JSONDecodeError("nested too deeply", text, 0)
    return value


def loads_exact(text: str) -> Any:
    """Parses a tool's arguments. orjson would round an integer beyond 64 bits, such as a SIM card's number."""
    loads_shallow(text)
    return json.loads(text)


def json_digest(value: Any) -> str:
    """A short hash that does not depend on the order of keys. It is stored, so it must not change."""
    return blake2b(orjson.dumps(value, option=orjson.OPT_SORT_KEYS), digest_size=8).hexdigest()


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, (dict, list))]):
            return False
    return True
