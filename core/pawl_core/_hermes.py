"""The Hermes tool-call format: a JSON object with `name` and `arguments`, between two tags."""

import re

import orjson

from pawl_core._json import loads_exact
from pawl_core._records import Json

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

BLOCK = re.compile(f"{OPEN}(.*?)(?:{CLOSE}|\\Z)", re.DOTALL)


def parse_call(body: str) -> Json | None:
    """The call written between the tags, or None if it is malformed."""
    try:
        call = loads_exact(body)
    except orjson.JSONDecodeError:
        return None
    return call if isinstance(call, dict) and isinstance(call.get("name"), str) else None
