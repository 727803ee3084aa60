"""Breaks up text that an engine would read as a chat template's control tokens, with which it could forge a turn.

vLLM tokenises a rendered prompt as one string, and the gateway has no tokenizer, so this goes by the shapes that the
common families use. The embedded engine also keeps its own model's control tokens out, whatever they look like.
"""

import re
from typing import Any

from _pawl_core.records import Json

_TURNS = (
    r"[|\uff5c][^\s|\uff5c<>]{1,40}[|\uff5c]?>"
    r"|(?:start|end)_of_\w{1,20}>|(?:turn|channel)\|>|[be]os>|/s>|</?SYS>>|seed:[be]os>"
)
_MISTRAL = r"\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
_ANY = re.compile(rf"<(?={_TURNS}|/?tool_(?:call|response)>)|{_MISTRAL}")
# The operator's prompt may teach the tags of a call, and the assistant's text may hold them.
_OF_TURNS = re.compile(rf"<(?={_TURNS})|{_MISTRAL}")
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


def escape_control_tokens(text: str) -> str:
    return _defuse(text, _ANY)  # type: ignore[no-any-return]


def escape_messages(messages: list[Json]) -> list[Json]:
    return list(map(_defused_message, messages))


def escape_tools(tools: list[Json]) -> list[Json]:
    return [_defuse(each, _ANY) for each in tools]


def _defused_message(message: Json) -> Json:
    # Most are a role and a text in which no token can begin.
    if len(message) == 2 and isinstance(text := message.get("content"), str) and not ("<" in text or "[" in text):
        return dict(message)
    copy: Json = _defuse(message, _OF_TURNS if message["role"] in ("system", "assistant") else _ANY)
    for call in copy.get("tool_calls") or ():
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                function["arguments"] = _defuse_arguments(arguments)
    return copy


def _defuse(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(r"\g<0> ", value) if "<" in value or "[" in value else value
    if isinstance(value, dict):
        return {_defuse(name, pattern): _defuse(each, pattern) for name, each in value.items()}
    return [_defuse(each, pattern) for each in value] if isinstance(value, list) else value


def _defuse_arguments(arguments: str) -> str:
    """An engine decodes these before the template sees them, so an escape could hide a token."""
    plain = _JSON_ESCAPE.sub(_unescape, arguments)
    safe: str = _defuse(plain, _OF_TURNS)
    return arguments if safe == plain else safe


def _unescape(escape: re.Match[str]) -> str:
    """Only where the JSON means the same without it."""
    if not escape[1]:
        return "/" if escape[2] == "/" else escape[0]
    character = chr(int(escape[1], 16))
    return character if character.isprintable() and character not in '"\\' else escape[0]
