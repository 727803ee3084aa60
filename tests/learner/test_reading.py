"""Which tokens a thumb is about."""

import json

import pytest

from pawl_core._schemas import ArgumentSchema
from pawl_learner._samples import Opening, UnlearnableError
from tests.support.samples import read
from tests.support.scripted import Say, call
from tests.support.wire import ROUTE, function


def choices(policy, reply):
    decode = policy.tokenizer.decode
    return {decode(reply.tokens[at]): {decode(token) for token in others} for at, others in reply.choices.items()}


def wording(policy, reply):
    return policy.tokenizer.decode([reply.tokens[at] for at in reply.wording])


def test_an_enum_value_is_the_one_choice_and_all_else_is_form(policy):
    reply = read(policy, call("route_ticket", desk="cards").raw)
    assert choices(policy, reply) == {"cards": {"payments", "fraud", "accounts"}}
    assert (reply.opening, reply.wording) == (Opening(0, called=True), {})
    assert sorted([0, *reply.form, *reply.choices]) == list(range(len(reply.tokens)))


def test_tools_flags_free_text_and_a_further_call(policy):
    tool = function("lookup", urgent={"type": "boolean"}, note={"type": "string"})
    text = Say("Hello é🙂", [("lookup", {"urgent": True, "note": "My card"}), ("route_ticket", {"desk": "fraud"})]).raw
    reply = read(policy, text, [ROUTE, tool])
    found = choices(policy, reply)
    assert found.pop(" true") <= {" ", " f"}
    assert found == {
        "lookup": {"route"},
        "\n": {"<|end|>"},
        "route": {"lookup"},
        "fraud": {"cards", "payments", "accounts"},
    }
    assert wording(policy, reply) == "Hello é🙂My card"


def test_options_that_begin_alike_fork_where_they_part(policy):
    tool = function("route_ticket", desk={"enum": ["cards_fraud", "cards_payments", "accounts"]})
    reply = read(policy, call("route_ticket", desk="cards_fraud").raw, [tool])
    assert choices(policy, reply) == {"cards": {"accounts"}, "fraud": {"payments"}}


def test_r1_the_sampled_tokens_are_kept_even_where_the_text_would_encode_otherwise(policy):
    text = call("route_ticket", desk="cards").raw
    before, after = text.split("cards")
    encode = policy.tokenizer.encode
    tokens = [token for part in (before, *"cards", after) for token in encode(part)]
    reply = read(policy, text, tokens=tokens)
    assert reply.tokens == tokens != encode(text)
    assert choices(policy, reply) == {"c": {"payments", "fraud", "accounts"}}


def test_the_end_of_an_answer_is_form(policy):
    reply = read(policy, "Hello there!", tools=[])
    assert (wording(policy, reply), reply.form, reply.opening) == ("Hello there!", [len(reply.tokens) - 1], None)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ('<tool_call>\n{"name": "route_ticket", "argu', "malformed or cut off"),
        ('<tool_call>{"name": "x", "name": "route_ticket", "arguments": {}}</tool_call>', "malformed"),
        (call("route").raw, "not offered"),
        (call("route_ticket", desk="moon").raw, "broke its schema"),
        (call("route_ticket").raw, "broke its schema"),
    ],
)
def test_a_broken_reply_is_never_learned(policy, text, reason):
    with pytest.raises(UnlearnableError, match=reason):
        read(policy, text)


def test_no_alternative_to_a_word_ends_or_breaks_the_reply(policy):
    def allowed(text):
        return policy.vocabulary.could_replace(policy.tokenizer.encode(text)[0], policy.tokenizer.encode("cards")[0])

    assert [text for text in ("fraud", "cards", "<|end|>", "<tool_call>", '"', "}", "\n") if allowed(text)] == ["fraud"]


TREE = {
    "$ref": "#/$defs/node",
    "$defs": {
        "node": {
            "properties": {
                "colour": {"anyOf": [{"enum": ["red", "blue"]}, {"type": "null"}]},
                "size": {"oneOf": [{"const": 1}, {"const": 2}]},
                "label": {"anyOf": [{"enum": ["a"]}, {"type": "string"}]},
                "children": {"items": {"$ref": "#/$defs/node"}},
            }
        }
    },
}


@pytest.mark.parametrize(("key", "options"), [("colour", ["red", "blue", None]), ("size", [1, 2]), ("label", None)])
def test_options_are_found_through_references_and_unions(key, options):
    arguments = {"children": [{"colour": None, "size": 2, "label": "a"}]}
    assert ArgumentSchema(TREE).options(arguments, ("children", 0, key)) == options


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"$ref": "#"},
        {"$ref": "#/missing"},
        {"$ref": "urn:elsewhere"},
        {"$ref": "#/required", "required": ["a"]},
        {"$schema": []},
        {"$schema": "//["},
        {"pattern": "a{99999999999}"},
    ],
)
def test_a_schema_that_cannot_be_evaluated_lists_nothing(schema):
    assert ArgumentSchema(schema).accepts({"a": 1})
    assert ArgumentSchema(schema).options({"a": 1}, ("a",)) is None


@pytest.mark.parametrize(
    ("pattern", "text", "valid"), [("[0-9]$", "no. 7", True), ("^(a+)+$", "a" * 99 + "!", False), ("(?=b)", "a", True)]
)
def test_patterns_are_matched_without_backtracking(pattern, text, valid):
    inner = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": pattern}
    assert ArgumentSchema({"properties": {"a": inner}}).accepts({"a": text}) is valid
    assert ArgumentSchema({"patternProperties": {pattern: {}}, "additionalProperties": False}).accepts({text: 1})


@pytest.mark.parametrize(("doublings", "evaluated"), [(5, True), (60, False)])
def test_references_that_multiply_are_given_up_on(doublings, evaluated):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(doublings)}
    schema = {"$defs": levels | {f"d{doublings}": {}}, "$ref": "#/$defs/d0", "required": ["b"]}
    assert ArgumentSchema(schema).accepts({"a": 1}) is not evaluated


def test_arguments_too_deep_to_write_are_not_valid():
    assert not ArgumentSchema({}).accepts({"a": json.loads("[" * 300 + "]" * 300)})
