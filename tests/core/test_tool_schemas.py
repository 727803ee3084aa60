"""Tools' schemas, as Pydantic and the MCP SDK write them, on each family's real chat template."""

import json
from itertools import count
from random import Random

import pytest
from jsonschema import Draft202012Validator

from _pawl_core.chat import Prompter
from tests.core.test_histories import ASK, as_vllm, rendered
from tests.support.families import EVERY_FAMILY
from tests.support.tokenizers import format_named

SHOW_PART = ("gemma4", "gpt-oss")
NULL = {"type": "null"}
LEAVES = [
    ({"type": "string"}, "a"),
    ({"type": "number", "default": 1.5, "description": "Grams."}, 2.5),
    ({"type": "string", "enum": ["a", "b"], "default": "a"}, "b"),
    ({"type": "integer", "enum": [1, 2, 3], "default": 2}, 3),
    ({"oneOf": [{"type": "integer"}, {"type": "string"}], "default": 3}, 7),
    ({"const": {"$ref": "data"}}, {"$ref": "data"}),
    (True, 0),
]


class RandomSchema:
    """A schema, the names of all its properties, and arguments that fit it."""

    def __init__(self, seed):
        self._random, self._numbers, self._definitions, self.names = Random(seed), count(), {}, []
        schema, self.arguments = self._object(3)
        self.schema = schema | {"$defs": self._definitions}

    def _object(self, depth):
        names = [f"p{next(self._numbers)}p" for _ in range(self._random.randint(1, 3))]
        self.names += names
        schemas, values = zip(*(self._any(depth - 1) for _ in names), strict=True)
        schema = {"type": "object", "properties": dict(zip(names, schemas, strict=True)), "required": names[:1]}
        return schema, dict(zip(names, values, strict=True))

    def _any(self, depth):
        if depth <= 0 or self._random.random() < 0.2:
            return self._random.choice(LEAVES)
        schema, value = self._random.choice([self._object, self._any])(depth)
        reference = {"$ref": f"#/$defs/D{(number := next(self._numbers))}"}
        kind = self._random.choice(["plain", "array", "optional", "map", "tuple", "ref", "ref", "allOf", "recursive"])
        if kind in ("ref", "allOf", "recursive"):
            looped = {"anyOf": [schema, {"type": "array", "items": reference}]}
            self._definitions[f"D{number}"] = looped if kind == "recursive" else schema
        return {
            "plain": (schema, value),
            "array": ({"type": "array", "items": schema}, [value]),
            "optional": ({"anyOf": [schema, NULL], "default": None}, value),
            "map": ({"type": "object", "additionalProperties": schema}, {"key": value}),
            "tuple": ({"type": "array", "prefixItems": [schema]}, [value]),
            "ref": (reference | {"description": "One."}, value),
            "allOf": ({"allOf": [reference]}, value),
            "recursive": (reference, [[value]]),
        }[kind]


def variants(value):
    """The value with one part replaced or left out, in every way."""
    yield from (None, "z", 9, [], {})
    if isinstance(value, dict):
        for key in value:
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: each} for each in variants(value[key]))
    elif isinstance(value, list):
        yield from ([each] for each in variants(value[0]))


def tools_with(schema):
    return [{"type": "function", "function": {"name": "order", "description": "Orders.", "parameters": schema}}]


def fitted(name, schema):
    return Prompter(format_named(name)).fit([ASK], tools_with(schema))[1]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_propertys_name_reaches_the_prompt_and_a_schema_that_is_shown_whole_is_left_alone(name):
    for seed in range(60):
        given = RandomSchema(seed)
        tools = fitted(name, given.schema)
        prompt = as_vllm(name, [ASK], tools)
        # DeepSeek's template renders calls, and lists no tools.
        assert [each for each in given.names if each not in prompt] == given.names * (name == "deepseek"), seed
        assert name in SHOW_PART or tools == tools_with(RandomSchema(seed).schema)
        # The embedded engine fits them again.
        assert rendered(name, [ASK], tools) == prompt, seed


@pytest.mark.parametrize("name", SHOW_PART)
def test_a_fitted_schema_accepts_the_same_arguments(name):
    for seed in range(60):
        given = RandomSchema(seed)
        before = Draft202012Validator(RandomSchema(seed).schema)
        after = Draft202012Validator(fitted(name, given.schema)[0]["function"]["parameters"])
        assert (given.schema, after.is_valid(given.arguments)) == (before.schema, True), seed
        assert [each for each in variants(given.arguments) if before.is_valid(each) != after.is_valid(each)] == [], seed


def test_only_what_a_template_cannot_show_goes_into_a_description():
    item = {"type": "object", "properties": {"dish": {"type": "string"}}}
    properties = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "note": {"anyOf": [{"type": "string"}, NULL]},
        "shelf": {"type": "integer", "enum": [1, 2], "default": 2},
    }
    gemma, gpt_oss = (
        rendered(name, [ASK], tools_with({"type": "object", "properties": properties, "$defs": {"Item": item}}))
        for name in SHOW_PART
    )
    assert ("dish:{type:" in gemma, gemma.count("Schema:"), "$ref" in gemma + gpt_oss) == (True, 1, False)
    assert "\nnote?: string | null,\n" in gpt_oss
    assert '// Default: 2. Schema: {"type":"integer","enum":[1,2]}.\nshelf?: number' in gpt_oss


DOUBLING = {f"D{at}": {"properties": {key: {"$ref": f"#/$defs/D{at + 1}"} for key in "ab"}} for at in range(10)}


@pytest.mark.parametrize(
    "argument",
    [
        {"$ref": "#/$defs/D0"},
        {"$ref": "#"},
        {"$ref": "#/$defs/Absent"},
        {"$ref": "other.json#/$defs/D10"},
        {"$ref": 3},
        {"$ref": "#/$defs/D10", "maxLength": 9},
    ],
)
def test_a_reference_that_cannot_be_inlined_stays_and_the_schema_is_shown_once(argument):
    schema = {"type": "object", "properties": {"a": argument}, "$defs": DOUBLING | {"D10": {"maxLength": 3}}}
    function = fitted("gemma4", schema)[0]["function"]
    assert function["parameters"] == schema
    assert json.loads(function["description"].removeprefix("Orders. Schema: ")[:-1]) == schema
