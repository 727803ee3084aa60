"""Derives the syntax of calls from how a template renders a few."""

import re

from msgspec.structs import replace

from _pawl_core.formats.arguments import JSON, LiteralArguments, TaggedArguments
from _pawl_core.formats.calls import CallSyntax
from _pawl_core.formats.markup import MalformedError, common_end, common_start
from _pawl_core.formats.renderer import (
    ANSWER,
    KEY,
    NAME,
    OTHER_KEY,
    OTHER_NAME,
    OTHER_VALUE,
    VALUE,
    Renderer,
    cut,
)

_NUMBER = 271828
_TWO_STRINGS = {KEY: VALUE, OTHER_KEY: OTHER_VALUE}
_LITERAL = re.compile(
    rf"""(?P<open>[{{(])(?P<key_quote>"?){KEY}"?(?P<colon> ?[:=] ?)(?P<quote>["']|<[^<>]+>){VALUE}(?P=quote)"""
    rf"""(?P<comma>, ?)"?{OTHER_KEY}"?(?P=colon)(?P=quote){OTHER_VALUE}(?P=quote)(?P<close>[}})])"""
)
_ENVELOPE = re.compile(rf'\{{\s*"(\w+)":\s*"{NAME}",\s*"(\w+)":\s*\{{.*?\}}\s*\}}', re.DOTALL)


def derive_calls(renderer: Renderer, head: str, end: str) -> CallSyntax:
    """`head` is the markup before any reply, and `end` that after one with calls. Raises MalformedError."""
    one = renderer.call(_TWO_STRINGS).removeprefix(head).rstrip().removesuffix(end)
    syntax, body = _of_one_call(renderer, one)
    before, _, after = one.partition(body)
    syntax = replace(syntax, open=before, close=after, between=None)

    two = renderer.tail(renderer.reply(calls=[(NAME, _TWO_STRINGS), (OTHER_NAME, _TWO_STRINGS)]))
    if parts := cut(two, body, body.replace(NAME, OTHER_NAME)):
        opening = common_end(before, parts[1])
        close = common_start(after, parts[1].removesuffix(opening))
        between = parts[1].removesuffix(opening).removeprefix(close)
        first, last = before.removesuffix(opening), after.removeprefix(close)
        syntax = replace(syntax, first=first, open=opening, close=close, between=between, last=last)

    both = cut(renderer.tail(renderer.reply(ANSWER, [(NAME, _TWO_STRINGS)])), ANSWER, body)
    gap = both[1].removesuffix(before) if both else None
    return replace(syntax, after_text=None if gap is None or gap.strip() else gap)


def _of_one_call(renderer: Renderer, text: str) -> tuple[CallSyntax, str]:
    """Returns the syntax from a call's name to the end of its arguments, and that part of `text`."""
    if not (parts := cut(text, NAME, KEY, VALUE, OTHER_KEY, OTHER_VALUE)):
        raise MalformedError
    start = len(parts[0])
    python_words = "True" in renderer.call({KEY: True})
    if literal := _LITERAL.search(text, start):
        arguments = LiteralArguments(
            brackets=literal["open"] + literal["close"],
            quote=literal["quote"],
            quotes_keys=bool(literal["key_quote"]),
            colon=literal["colon"],
            comma=literal["comma"],
            python_words=python_words,
            sorts_keys=bool(cut(renderer.call({OTHER_KEY: OTHER_VALUE, KEY: VALUE}), KEY, OTHER_KEY)),
        )
        if envelope := _ENVELOPE.search(text):
            return CallSyntax("", "", arguments, envelope=(envelope[1], envelope[2])), envelope[0]
        return CallSyntax("", "", arguments, text[start + len(NAME) : literal.start()]), text[start : literal.end()]

    _, after_name, before_string, between, _, rest = parts
    key_open = common_end(after_name, between)
    value_close = common_start(between.removesuffix(key_open), rest)
    number = cut(renderer.call({KEY: _NUMBER}), KEY, JSON.write_value(_NUMBER))
    if not (number and key_open.strip() and before_string.strip() and value_close.strip()):
        raise MalformedError
    comma = between.removesuffix(key_open).removeprefix(value_close)
    tagged = TaggedArguments(key_open, before_string, number[1], value_close, comma, python_words)
    end = len(text) - len(rest) + len(value_close)
    return CallSyntax("", "", tagged, after_name.removesuffix(key_open)), text[start:end]
