"""Escapes text that an engine would read as a chat template's control tokens, by putting a space inside it.

Otherwise a message could forge a turn, since vLLM tokenises a rendered prompt as one string. The gateway has no
tokenizer, so this matches the common families' tokens. The embedded engine also keeps out its own model's.
"""

import re
from typing import Any

from _pawl_core.json import Json

_TURNS = (
    r"[|\uff5c][^\s|\uff5c<>]{1,40}[|\uff5c]?>"
    r"|(?:start|end)_of_\w{1,20}>|(?:turn|channel)\|>|[be]os>|/s>|</?SYS>>|seed:[be]os>"
)
_MISTRAL = r"\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
_ALL_TOKENS = re.compile(rf"<(?={_TURNS}|/?tool_(?:call|response)>)|{_MISTRAL}")
# This spares the tool-call tags, which system and assistant messages may rightly hold.
_TURN_TOKENS = re.compile(rf"<(?={_TURNS})|{_MISTRAL}")
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


def escape_control_tokens(text: str) -> str:
    return _escape(text, _ALL_TOKENS)  # type: ignore[no-any-return]


def escape_messages(messages: list[Json]) -> list[Json]:
    return list(map(_escape_message, messages))


def escape_tools(tools: list[Json]) -> list[Json]:
    return [_escape(each, _ALL_TOKENS) for each in tools]


def _escape_message(message: Json) -> Json:
    # A fast path: most messages are just a role and a text in which no control token can begin.
    if len(message) == 2 and isinstance(text := message.get("content"), str) and not ("<" in text or "[" in text):
        return dict(message)
    copy: Json = _escape(message, _TURN_TOKENS if message["role"] in ("system", "assistant") else _ALL_TOKENS)
    for call in copy.get("tool_calls") or ():
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                function["arguments"] = _escape_arguments(arguments)
    return copy


def _escape(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(r"\g<0> ", value) if "<" in value or "[" in value else value
    if isinstance(value, dict):
        return {_escape(name, pattern): _escape(each, pattern) for name, each in value.items()}
    return [_escape(each, pattern) for each in value] if isinstance(value, list) else value


def _escape_arguments(arguments: str) -> str:
    """An engine decodes the arguments before the template sees them, so a JSON escape could hide a token."""
    plain = _JSON_ESCAPE.sub(_unescape, arguments)
    safe: str = _escape(plain, _TURN_TOKENS)
    return arguments if safe == plain else safe


def _unescape(escape: re.Match[str]) -> str:
    """Decodes a JSON escape, unless the character needs one."""
    if not escape[1]:
        return "/" if escape[2] == "/" else escape[0]
    character = chr(int(escape[1], 16))
    return character if character.isprintable() and character not in '"\\' else escape[0]
