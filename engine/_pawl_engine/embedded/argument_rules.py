"""Writes the grammar of a tool's arguments, in the model's own syntax.

llguidance enforces a schema wherever the syntax is JSON. Elsewhere these rules enforce keys, types, enums, the bounds
of numbers and lists, and the length and pattern of strings.
"""

from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from _pawl_core import Json
from _pawl_core.chat import Function
from _pawl_core.formats import LiteralArguments, TaggedArguments
from _pawl_engine.embedded.lark import ANY_TEXT, Rules, either, literal
from _pawl_engine.embedded.schema_parts import ANY_VALUE, alternatives, bounds, properties, standalone
from _pawl_engine.embedded.schemas import arguments_rule, compiles, lenient_rule, object_schema

_FREE_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
# Models write either spelling, whatever their template shows.
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
# These keep a grammar small. Beyond them, less of a schema is enforced.
_MAX_DEPTH, _MAX_ITEMS, _MAX_LENGTH, _MAX_ORDERED_KEYS = 24, 1000, 100_000, 64


def write_arguments(rules: Rules, syntax: LiteralArguments | TaggedArguments, function: Function) -> str:
    """Returns the name of the rule. Each tool has its own, since a schema's `$ref`s start from its own root."""
    if isinstance(syntax, LiteralArguments) and syntax.is_json:
        return rules.rule(arguments_rule(function.parameters))
    root = object_schema(function.parameters)
    objects = [each for each in alternatives(root, root) if each.get("type") == "object"] or [{"type": "object"}]
    if isinstance(syntax, TaggedArguments):
        return rules.rule(either(map(_TaggedRules(rules, syntax, root).arguments, objects)))
    writer = _LiteralRules(rules, syntax, root)
    return rules.rule(either(writer.object(each, syntax, 0) for each in objects))


class _TaggedRules:
    def __init__(self, rules: Rules, syntax: TaggedArguments, root: Json) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root

    def arguments(self, schema: Json) -> str:
        return _members(self._rules, schema, self._member, self._rules.markup(self._syntax.comma), sorts_keys=False)

    def _member(self, key: str | None, schema: Any) -> str:
        rules, syntax = self._rules, self._syntax
        strings: list[str] = []
        words: list[str] = []
        others: list[Json] = []
        for each in alternatives(schema, self._root):
            if "const" in each:
                is_string = isinstance(each["const"], str)
                (strings if is_string else words).append(literal(syntax.write_value(each["const"])))
            elif each["type"] == "string":
                strings.append(_string(each))
            elif each["type"] in _WORDS:
                words += map(literal, _WORDS[each["type"]])
            else:
                others.append(each)
        if syntax.before_string == syntax.before_other:
            # Only the schema tells the two apart, so where it allows a string, a value is read as one.
            if strings:
                words, others = [word for word in words if word.strip('"') in _WORDS["null"]], []
            strings, words = strings + words, []
        values = [self._text(syntax.before_string, strings), self._text(syntax.before_other, words), self._json(others)]
        name = _FREE_KEY if key is None else literal(key)
        return f"{rules.markup(syntax.key_open)} {name} {either(filter(None, values))}"

    def _text(self, before: str, texts: list[str]) -> str:
        if not texts:
            return ""
        rules, syntax = self._rules, self._syntax
        return f"{rules.exactly(before)} {rules.text_until(syntax.value_close, either(texts), [syntax.key_open])}"

    def _json(self, schemas: list[Json]) -> str:
        if not schemas:
            return ""
        rules, syntax, types = self._rules, self._syntax, sorted({each["type"] for each in schemas})
        value = rules.rule(lenient_rule(standalone({"anyOf": schemas}, self._root), {"type": types}))
        return f"{rules.exactly(syntax.before_other)} {value} {rules.markup(syntax.value_close)}"


class _LiteralRules:
    def __init__(self, rules: Rules, syntax: LiteralArguments, root: Json) -> None:
        self._rules, self._nested, self._root = rules, syntax.nested, root
        self._comma = _punctuation(syntax.comma)
        # The rule for each part of the schema, by its id, so that a recursive schema becomes a recursive rule.
        self._names: dict[int, str] = {}

    def object(self, schema: Json, syntax: LiteralArguments, depth: int) -> str:
        def member(key: str | None, value: Any) -> str:
            if syntax.quotes_keys:
                name = self._string({}) if key is None else self._constant(key)
            else:
                name = _FREE_KEY if key is None else literal(key)
            return f"{name} {_punctuation(syntax.colon)} {self._value(value, depth + 1)}"

        members = _members(self._rules, schema, member, self._comma, sorts_keys=syntax.sorts_keys)
        return f"{literal(syntax.brackets[0])} {members} {literal(syntax.brackets[1])}"

    def _value(self, schema: Any, depth: int) -> str:
        branches = alternatives(schema, self._root) if depth < _MAX_DEPTH else ANY_VALUE
        key = id(ANY_VALUE if branches is ANY_VALUE else schema)
        if key not in self._names:
            name = self._names[key] = self._rules.reserve()
            self._rules.define(name, either(self._branch(each, depth) for each in branches))
        return self._names[key]

    def _branch(self, schema: Json, depth: int) -> str:
        match schema.get("type"):
            case None:
                return self._constant(schema["const"])
            case "string":
                return self._string(schema)
            case "object":
                return self.object(schema, self._nested, depth)
            case "array":
                return self._list(schema, depth)
            case "integer" | "number":
                return self._rules.rule(lenient_rule(schema, {"type": schema["type"]}))
        return either(map(literal, _WORDS[schema["type"]]))

    def _constant(self, value: Any) -> str:
        written = self._rules.exactly(self._nested.write_value(value))
        is_python_string = isinstance(value, str) and len(self._nested.quote) == 1
        return either([written, literal(literal(value))]) if is_python_string else written

    def _string(self, schema: Json) -> str:
        rules, quote = self._rules, self._nested.quote
        if len(quote) > 1:
            return f"{rules.exactly(quote)} {rules.text_until(quote, _string(schema))}"
        quoted = []
        for mark in "'\"":
            plain = rf"[^{mark}\\\x00-\x1f]"
            # A pattern is about the string's value, so with one there are no escapes.
            character = plain if "pattern" in schema else rf"(?:{plain}|\\[{mark}\\nrt])"
            quoted.append(f"{literal(mark)} {_string(schema, character)} {literal(mark)}")
        return rules.terminal(either(quoted))

    def _list(self, schema: Json, depth: int) -> str:
        low, high = bounds(schema, "minItems", "maxItems", _MAX_ITEMS)
        if high == 0:
            return '"[" "]"'
        item = self._value(None if "prefixItems" in schema else schema.get("items"), depth + 1)
        more = "" if high == 1 else f"({self._comma} {item}){{{max(low - 1, 0)},{high - 1 if high else ''}}}"
        return f'"[" ({item} {more}){"" if low else "?"} "]"'


def _members(
    rules: Rules, schema: Json, member: Callable[[str | None, Any], str], comma: str, *, sorts_keys: bool
) -> str:
    """An object's declared members, in order. If it declares none, it may have any, whose key is given as None."""
    if not (declared := properties(schema)):
        if (values := schema.get("additionalProperties")) is False or schema.get("properties") == {}:
            return '""'
        free = rules.rule(member(None, values))
        return f"({free} ({comma} {free})*)?"
    keys = sorted(declared, key=str.lower) if sorts_keys else list(declared)
    names = [rules.rule(member(key, declared[key][0])) for key in keys]
    required = [declared[key][1] for key in keys]
    later = [f"({comma} {name}){'' if must else '?'}" for name, must in zip(names, required, strict=True)]
    if any(required):
        first = required.index(True)
        return " ".join([*(f"({name} {comma})?" for name in names[:first]), names[first], *later[first + 1 :]])
    if len(names) > _MAX_ORDERED_KEYS:
        one = rules.rule(either(names))
        return f"({one} ({comma} {one})*)?"
    return either(" ".join([name, *later[at + 1 :]]) for at, name in enumerate(names)) + "?"


def _string(schema: Json, character: str = "(?s:.)") -> str:
    """The text of a string, without quotes."""
    low, high = bounds(schema, "minLength", "maxLength", _MAX_LENGTH)
    text = f"/{character}{{{low},{'' if high is None else high}}}/"
    if isinstance(pattern := schema.get("pattern"), str):
        body = f"/(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')})/"
        found = f"{'' if pattern.startswith('^') else ANY_TEXT} {body} {'' if pattern.endswith('$') else ANY_TEXT}"
        if compiles(f"TEXT\nTEXT: {found}"):
            return f"({text} & ({found}))"
    return text


def _punctuation(text: str) -> str:
    """A comma or a colon, with or without a space after it."""
    return f'{literal(text.strip())} " "?'
