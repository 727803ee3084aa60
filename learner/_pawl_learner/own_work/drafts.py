"""How a task is written: first a valid call, then a request for it, which must state the call's values.

A small model cannot be trusted to make up a request and label it. It can put given values into a sentence.
"""

import json
import re
from calendar import month_abbr, month_name
from dataclasses import dataclass, field
from random import Random
from typing import Any

from _pawl_core import Json, JsonPath, mentions
from _pawl_core.chat import ArgumentSchema, leaves, value_at, with_value
from _pawl_core.privacy import MASK, words_in
from _pawl_learner.own_work.values import Variation, is_unguessable
from pawl_environments._tasks import Setting, properties_of, required_of

# The chance that a call has one of its tool's optional arguments.
_OPTIONAL_SHARE = 0.35
_MAX_CHARACTERS = 400
_ISO_DATE = re.compile(r"(\d{4})-(0[1-9]|1[0-2])-0?(\d\d?)(?:[T ]0?(\d\d?:\d\d)(?::00)?Z?)?")
# A request's first words are drawn, and the grammar holds to them. Otherwise a small model writes the assistant's part.
_OPENINGS = ("Please", "Could you", "Can you", "Hi, can you", "I need you to", "I'd like to", "I want to", "Help me")

_INVENT = "Make up one realistic use of the tool. Give its arguments as JSON, with short and specific values."
_INVENTED = (
    (
        "Tool: book_table. Reserve a table.\nArguments:\n- restaurant: string\n- guests: integer",
        {"restaurant": "Golden Lotus", "guests": 4},
    ),
    ("Tool: track_parcel. Say where a parcel is.\nArguments:\n- parcel_id: string", {"parcel_id": "PX-4821"}),
)
_ASK = (
    "Write the message in which a user asks an assistant to do this. It must contain every value exactly as given, "
    "and no other facts. Answer with JSON."
)
_BOOK, _TRACK = "Task: book table. Reserve a table.", "Task: track parcel. Say where a parcel is."
_ASKED = (
    (
        f'{_BOOK}\nBegin with: Could you\nIt must contain: "Golden Lotus" (restaurant), "4" (guests)',
        {"message": "Could you reserve a table for 4 at Golden Lotus?"},
    ),
    (
        f'{_TRACK}\nBegin with: I need you to\nIt must contain: "PX-4821" (parcel id)',
        {"message": "I need you to find out where parcel PX-4821 is."},
    ),
    (
        'Task: set alarm. Set an alarm.\nBegin with: Please\nIt must contain: "06:30" (time), "yes" (repeat)',
        {"message": "Please wake me at 06:30, and repeat it."},
    ),
)
_ASKED_WITHOUT_VALUES = (
    (f"{_BOOK}\nBegin with: Could you", {"message": "Could you reserve a table for me?"}),
    (f"{_TRACK}\nBegin with: I need you to", {"message": "I need you to find out where my parcel is."}),
)
# An agent that has practised only polite and explicit requests learns to ask back whenever one is put in another way.
_TERSE_SHARE = 0.5
_BRIEFLY = "Use as few words as you can."
_ASKED_TERSELY = tuple(
    (f"Task: {task}\n{_BRIEFLY}\nIt must contain: {values}", {"message": message})
    for task, values, message in (
        ("book table", '"Golden Lotus" (restaurant), "4" (guests)', "table for 4, Golden Lotus"),
        ("track parcel", '"PX-4821" (parcel id)', "where's PX-4821"),
        ("pay bill", '"B-7731" (bill number)', "ok to pay B-7731"),
        ("set alarm", '"06:30" (time), "yes" (repeat)', "wake me 06:30, repeat"),
    )
)

# Each is what the writer is asked, and its answer.
_Examples = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Prompt:
    messages: list[Json]
    # Of the JSON object that answers it.
    schema: Json


@dataclass(frozen=True)
class Seed:
    """What kind of task to write."""

    setting: Setting
    function: Json
    # The arguments that the call has. With None, they are the required ones and a draw of the others.
    names: list[str] | None = None
    # Values that stay as they are. Those in `implied` need not be stated, since a rater approved them for `like`.
    kept: Json = field(default_factory=dict)
    implied: list[str] = field(default_factory=list)
    # A request to model the new one on, and the arguments that it got, with personal details masked.
    like: str = ""
    like_arguments: str = ""
    free_tools: list[str] = field(default_factory=list)
    # The request is to leave out a value that its call needs, if it has one that could not be guessed.
    incomplete: bool = False

    @property
    def parameters(self) -> Json:
        return self.function.get("parameters") or {}

    @property
    def required(self) -> list[str]:
        return required_of(self.parameters)


def call_prompt(seed: Seed, rng: Random) -> Prompt | None:
    """Asks for the values that the schema does not list. It is None if the call has no other arguments."""
    declared = properties_of(seed.parameters)
    wanted = seed.names if seed.names is not None else [each for each in declared if rng.random() < _OPTIONAL_SHARE]
    names = [name for name in declared if name in (*wanted, *seed.required) and name not in seed.kept]
    if not (chosen := {name: _without_null(declared[name]) for name in names}):
        return None
    lines = [f"Tool: {_about(seed.function, seed.function['name'])}", "Arguments:"]
    lines += [f"- {name}: {_described(each)}" for name, each in chosen.items()]
    lines += [f"An earlier use, with other values: {seed.like_arguments}"] * bool(seed.like_arguments)
    definitions: Json = {key: seed.parameters[key] for key in ("$defs", "definitions") if key in seed.parameters}
    return _prompt(_INVENT, _INVENTED, lines, {"type": "object", "properties": chosen, **definitions})


def varied_call(seed: Seed, invented: Json, rng: Random) -> Json | None:
    """Draws listed values, ids, quantities and dates afresh. Returns None if the call is invalid."""
    schema, arguments, variation = ArgumentSchema(seed.parameters), invented | seed.kept, Variation.draw(rng)
    if not schema.accepts(arguments):
        return None
    for path in (each for each in leaves(invented) if each[0] not in seed.kept):
        options = [each for each in schema.options(arguments, path) or () if each is not None]
        values = [rng.choice(options)] if options else variation.of(value_at(arguments, path), _spoken(_key(path)))
        arguments = next(filter(schema.accepts, [with_value(arguments, path, each) for each in values]), arguments)
    # A request does not mention what is as it would be anyway.
    declared = properties_of(seed.parameters)
    return {
        name: value
        for name, value in arguments.items()
        if name in seed.required or value not in (None, "", [], {}, declared.get(name, {}).get("default"))
    }


def with_a_gap(seed: Seed, arguments: Json, rng: Random) -> Json:
    """Leaves out a required id or date, and half of the time every other value too. With none, it changes nothing."""
    schema = ArgumentSchema(seed.parameters)
    needed = (name for name in arguments if name in seed.required and not schema.options(arguments, (name,)))
    if not (unguessable := [name for name in needed if is_unguessable(arguments[name], _spoken(name))]):
        return arguments
    gap = rng.choice(unguessable)
    return {name: value for name, value in arguments.items() if name != gap} if rng.random() < 0.5 else {}


def has_a_gap(seed: Seed, arguments: Json) -> bool:
    return any(name not in arguments for name in seed.required)


def request_prompt(seed: Seed, arguments: Json, rng: Random) -> Prompt:
    name = _spoken(seed.function["name"])
    stated = [(value_at(arguments, at), _spoken(_key(at))) for at in _stated_paths(seed, arguments)]
    values = [f'"{_shown(value if seed.like else _spelled(value, rng))}" ({key})' for value, key in stated]
    lines = [f"Task: {_about(seed.function, name)}"]
    examples: _Examples = _ASKED if values else _ASKED_WITHOUT_VALUES
    message: Json = {"type": "string", "maxLength": _MAX_CHARACTERS}
    if seed.like:
        lines.append(f"In other words than this one, but on the same matter: {seed.like}")
    elif values and rng.random() < _TERSE_SHARE:
        lines, examples = [f"Task: {name}", _BRIEFLY], _ASKED_TERSELY
    else:
        lines.append(f"Begin with: {(opening := rng.choice(_OPENINGS))}")
        message["pattern"] = f"^{opening} .*$"
    # Values come last, or a small model forgets them and only repeats the tool's description.
    lines += [f"It must contain: {', '.join(values)}"] * bool(values)
    return _prompt(_ASK, examples, lines, {"type": "object", "properties": {"message": message}})


def why_unfit(seed: Seed, arguments: Json, request: str) -> str | None:
    name = seed.function["name"]
    if not (words_in(request) and request.isprintable()) or len(request) >= _MAX_CHARACTERS or MASK in request:
        return "its request is empty, too long or garbled"
    if name != _spoken(name) and name in request:
        return "its request names the tool"
    if "YYYY" in request:
        return "its request copies a date's format from the tool"
    if words_in(request) == words_in(seed.like):
        return "its request is the one that it was modelled on"
    if not all(_states(request, value_at(arguments, path), path) for path in _stated_paths(seed, arguments)):
        return "its request lacks a value of its call"
    if has_a_gap(seed, arguments) and not _numbers(request) <= _numbers(json.dumps(arguments, ensure_ascii=False)):
        return "its request has a value that it was to leave out"
    return None


def listed_values(function: Json, arguments: Json) -> Json:
    """Returns the arguments whose values the schema lists. Those say nothing about who asked."""
    schema = ArgumentSchema(function.get("parameters") or {})
    return {name: value for name, value in arguments.items() if schema.options(arguments, (name,))}


def unstated(request: str, arguments: Json) -> list[str]:
    return [name for name, value in arguments.items() if not _states(request, value, (name,))]


def _states(request: str, value: Any, path: JsonPath) -> bool:
    if value is None or isinstance(value, bool):
        return bool(words_in(_spoken(_key(path))) - {"is", "has"} & words_in(request))
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    is_copied = bool(text.strip()) and (mentions(request, text) or mentions(request, text.replace("_", " ")))
    return is_copied or _states_date(request, text)


def _states_date(request: str, value: str) -> bool:
    """Writers, like users, put 2031-05-04 as "May 4th, 2031" or "4 May 2031". 05/04/2031 could be either month."""
    if not (date := _ISO_DATE.fullmatch(value)):
        return False
    year, month, day, time = date[1], rf"{month_abbr[int(date[2])]}[a-z]*\.?", rf"0?{date[3]}(st|nd|rd|th)?", date[4]
    in_words = rf"\b({month} {day}|{day} (of )?{month}),? {year}\b"
    has_time = not time or re.search(rf"\b0?{time}\b(?! ?p\.?m)", request, re.IGNORECASE)
    return bool(has_time and re.search(in_words, request, re.IGNORECASE))


def _numbers(text: str) -> set[int]:
    return set(map(int, re.findall(r"\d{1,18}", text)))


def _spelled(value: Any, rng: Random) -> Any:
    """Two dates in three are put in words. An agent that had only copied dates would forget how to convert them."""
    if not (isinstance(value, str) and (date := _ISO_DATE.fullmatch(value))) or date[4]:
        return value
    year, month, day = date[1], month_name[int(date[2])], date[3]
    return rng.choice([value, f"{day} {month} {year}", f"{month} {day}, {year}"])


def _shown(value: Any) -> Any:
    return ("no", "yes")[value] if isinstance(value, bool) else value


def _stated_paths(seed: Seed, arguments: Json) -> list[JsonPath]:
    return [path for path in leaves(arguments) if path[0] not in seed.implied]


def _prompt(task: str, examples: _Examples, lines: list[str], schema: Json) -> Prompt:
    messages = [{"role": "system", "content": task}]
    for asked, answer in examples:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": json.dumps(answer)}]
    closed = schema | {"required": list(schema["properties"]), "additionalProperties": False}
    return Prompt([*messages, {"role": "user", "content": "\n".join(lines)}], closed)


def _without_null(schema: Json) -> Json:
    """An optional argument that has been chosen should get a value."""
    match schema:
        case {"anyOf": list(options)} if others := [each for each in options if each != {"type": "null"}]:
            rest = {key: each for key, each in schema.items() if key != "anyOf"}
            return rest | (others[0] if len(others) == 1 and isinstance(others[0], dict) else {"anyOf": others})
    return schema


def _described(schema: Json) -> str:
    rest = {key: each for key, each in schema.items() if key not in ("type", "title", "description", "default")}
    parts = (schema.get("type"), schema.get("description"), rest and json.dumps(rest, ensure_ascii=False))
    return ". ".join(map(str, filter(None, parts)))[:_MAX_CHARACTERS]


def _about(function: Json, name: str) -> str:
    return f"{name}. {' '.join((function.get('description') or '').split())[:_MAX_CHARACTERS]}".strip()


def _key(path: JsonPath) -> str:
    return next(each for each in reversed(path) if isinstance(each, str))


def _spoken(name: str) -> str:
    return re.sub(r"[_.-]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
