"""Bounds the depth of JSON from outside. orjson reads 1,024 levels, but writes only 255, and recursion fails too."""

from itertools import chain
from typing import Any

import orjson

MAX_DEPTH = 128


def loads_shallow(text: str) -> Any:
    """What is too deep counts as malformed."""
    if is_too_deep(value := orjson.loads(text)):
        raise orjson.JSONDecodeError("nested too deeply", text, 0)
    return value


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, (dict, list))]):
            return False
    return True
