"""Says what went wrong in one turn, in terms that others can share: how it failed, or what a correction changed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from _pawl_core import UNSPACED, Json, quoted
from _pawl_core.chat import ArgumentSchema, as_assistant_message, has_word, parsed_call
from _pawl_core.privacy import PrivacyFilter, mask_words, words_in
from _pawl_store import Outline

_ERROR_CHARACTERS = 120
# What differs between two errors of one kind: a quoted value, or a word that has a digit.
_VARYING = re.compile(r"""(?<!\w)(["'`]).*?\1(?!\w)|[\w.-]*\d[\w-]*""")


@dataclass(frozen=True)
class Trait:
    kind: str
    # Names the group of the turns that have it.
    title: str
    # The draft of a lesson against it, if one can be written without knowing the task.
    advice: str = ""
    # Whether the advice is right for any request, or only for those like the group's.
    is_general: bool = True
    # What the turn counts under if too few others share this trait.
    wider: "Trait | None" = None


def fault_traits(turn: Outline, privacy: PrivacyFilter) -> Iterator[Trait]:
    if turn.status == "failed":
        wider = Trait("failed", "The request failed")
        yield Trait("failed", f"The request failed: {_pattern(turn.error or '', set(), privacy)}", wider=wider)
    elif turn.finish_reason == "length" and turn.ends_in_calls:
        advice = "Answer as soon as you can, and do not repeat a call that has failed."
        yield Trait("out_of_steps", "The agent was still calling tools at its limit", advice)
    elif turn.finish_reason == "length":
        yield Trait("cut_off", "The reply was cut off at its limit", "Keep your reply short, so that you finish it.")
    elif not turn.failures:
        yield Trait("empty", "The reply was empty", "Always end your turn with an answer to the user.")
    for result in turn.failures:
        if result.outage:
            yield Trait("tool_error", f"The server of {result.name} was down or too slow")
            continue
        given = [parsed_call(call)[1] for call in turn.calls if call.get("id") == result.call_id]
        values = words_in(" ".join(str(list(each.values()) if isinstance(each, dict) else each) for each in given))
        error = _pattern(result.content.removeprefix("Error: "), values, privacy)
        wider = Trait("tool_error", f"The tool {result.name} failed")
        yield Trait("tool_error", f"The tool {result.name} failed: {error}", wider=wider)


def _pattern(error: str, values: set[str], privacy: PrivacyFilter) -> str:
    """Returns the start of an error without its particulars, such as the values that the call was given."""
    start = privacy.redacted(" ".join(error[: 4 * _ERROR_CHARACTERS].split()))
    for value in sorted(values, key=len, reverse=True):
        if re.match(f"[{UNSPACED}]", value):  # No space sets it apart from the error's own words.
            start = start.replace(value, "…")
    return mask_words(_VARYING.sub("…", start), values.__contains__, "…")[:_ERROR_CHARACTERS]


class Corrections:
    """Compares replies with their corrections. It keeps what schemas have told it, since asking one is slow."""

    def __init__(self) -> None:
        self._schemas: dict[bytes, ArgumentSchema] = {}
        self._listed: dict[tuple[bytes, str, bytes], list[Any]] = {}

    def traits(self, turn: Outline, correction: str | Json) -> list[Trait]:
        message, made = as_assistant_message(correction), list(map(parsed_call, turn.calls))
        if not (wanted := list(map(parsed_call, message.get("tool_calls", ())))):
            return self._of_text(turn, made, str(message["content"]))
        traits, needed = list[Trait](), {name for name, _ in wanted}
        for name, right in (call for call in wanted if call not in made):
            if given := [each for other, each in made if other == name and (other, each) not in wanted]:
                traits += self._of_arguments(turn, name, given[0], right)
            elif wrong := next((other for other, _ in made if other not in needed), None):
                title = f"Corrections call {name}, where the agent called {wrong}"
                traits.append(Trait("tool", title, f"Call {name}, not {wrong}.", is_general=False))
            else:
                traits.append(Trait("tool", f"Corrections add a call of {name}", f"Call {name}.", is_general=False))
        return traits

    def _of_text(self, turn: Outline, made: list[tuple[str, Any]], text: str) -> list[Trait]:
        """As in learning, a text that names another value from an argument's list corrects that argument."""
        named = [
            _swapped(name, argument, was, option)
            for name, given in made
            if isinstance(given, dict)
            for argument, was in given.items()
            if not has_word(text, was)
            for option in self._options(turn, name, given, argument)
            if has_word(text, option) and not has_word(turn.answer, option)
        ]
        if len(named) == 1:
            return named
        if made and not turn.answer.strip():
            title = f"Corrections answer in words, where the agent called {made[0][0]}"
            return [Trait("tool", title, f"Answer without calling {made[0][0]}.", is_general=False)]
        return [Trait("wording", "Corrections reword the answer")]

    def _of_arguments(self, turn: Outline, tool: str, given: Any, right: Any) -> Iterator[Trait]:
        if not (isinstance(given, dict) and isinstance(right, dict)):
            yield Trait("argument", f"Corrections rewrite all the arguments of {tool}")
            return
        for name in given | right:
            if name not in right:
                advice = f"When you call {tool}, leave out {name} unless the request gives it."
                yield Trait("argument", f"Corrections remove the argument {name} from {tool}", advice)
            elif name not in given:
                advice = f"When you call {tool}, include {name} if the request gives it."
                yield Trait("argument", f"Corrections add the argument {name} to {tool}", advice)
            elif given[name] != right[name]:
                is_listed = right[name] in self._options(turn, tool, given, name)
                yield _swapped(tool, name, given[name], right[name]) if is_listed else _changed(tool, name)

    def _options(self, turn: Outline, tool: str, arguments: Json, name: str) -> list[Any]:
        """Returns the values that the tool's schema lists for the argument. No other value is ever named."""
        offered = (each["function"].get("parameters") for each in turn.tools if each["function"]["name"] == tool)
        schema, value = next(offered, None) or {}, arguments[name]
        text, written = orjson.dumps(schema), orjson.dumps(value)
        if not (written in text or isinstance(value, bool)):
            return []
        if text not in self._schemas:
            self._schemas[text] = ArgumentSchema(schema)
        if (text, name, written) not in self._listed:
            self._listed[text, name, written] = self._schemas[text].options(arguments, (name,)) or []
        return self._listed[text, name, written]


def _changed(tool: str, name: str) -> Trait:
    advice = f"When you call {tool}, check {name} against what the request says."
    return Trait("argument", f"Corrections change the argument {name} of {tool}", advice)


def _swapped(tool: str, name: str, was: Any, right: Any) -> Trait:
    title = f"Corrections change the argument {name} of {tool} from {quoted(was)} to {quoted(right)}"
    advice = f"When you call {tool}, set {name} to {quoted(right)}, not {quoted(was)}."
    return Trait("argument", title, advice, is_general=False, wider=_changed(tool, name))
