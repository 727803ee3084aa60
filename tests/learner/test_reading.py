"""Which tokens a thumb is about."""

import json
from random import Random

import pytest

from _pawl_core.chat import ArgumentSchema
from _pawl_learner.types import Mismatch, Opening, Slot, UnlearnableError
from tests.support.samples import read
from tests.support.scripted import Say, call
from tests.support.wire import ROUTE, function, user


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
    # Each text is followed by the token that ends it.
    assert wording(policy, reply) == 'Hello é🙂<tool_call>My card"}}'


def test_an_empty_value_is_a_choice_so_that_a_thumbs_down_does_not_reinforce_it(policy):
    tool = function("lookup", note={"type": "string"})
    reply = read(policy, call("lookup", note="").raw, [tool])
    assert (len(reply.choices), reply.wording) == (1, {})


def lookup(required, **more):
    properties = {name: {"type": "string"} for name in ("desk", "note", "urgent")} | more
    parameters = {"properties": properties, "required": required}
    return {"type": "function", "function": {"name": "lookup", "parameters": parameters}}


@pytest.mark.parametrize(
    ("required", "given", "expected"),
    [
        (["desk", "note", "urgent"], ["desk", "note", "urgent"], {}),
        (["desk", "note"], ["desk", "note", "urgent"], {'",': {'"}}'}}),
        (["desk", "urgent"], ["desk", "note", "urgent"], {"note": {"urgent"}}),
        (["desk", "note"], ["desk", "note"], {"desk": {"urgent"}, "note": {"urgent"}, '"}}': {'",'}}),
    ],
    ids=["all required", "may stop", "may skip", "may add"],
)
def test_which_arguments_to_give_is_a_choice_and_their_order_is_not(policy, required, given, expected):
    reply = read(policy, call("lookup", **dict.fromkeys(given, "cards")).raw, [lookup(required)])
    assert choices(policy, reply) == expected


@pytest.mark.parametrize(("most", "expected"), [(1, 0), (2, 1)])
def test_the_length_of_a_list_is_a_choice_as_far_as_its_schema_allows(policy, most, expected):
    tool = function("lookup", desks={"type": "array", "maxItems": most})
    assert len(read(policy, call("lookup", desks=["cards"]).raw, [tool]).choices) == expected


@pytest.mark.parametrize("seed", range(30))
def test_every_token_of_any_valid_call_has_a_role_and_is_no_alternative_to_itself(policy, seed):
    rng = Random(seed)

    def value(depth):
        plain = [None, True, -1.5, 12, "", " ", 'a "b": [{', "\\", "é🙂", "My card"]
        if depth and rng.random() < 0.5:
            members = {key: value(depth - 1) for key in rng.sample(["desk", "a b", "é", '"', ""], rng.randrange(4))}
            return rng.choice([members, list(members.values())])
        return rng.choice(plain)

    written = {"arguments": {"x": value(3), "y": value(3)}, "name": "lookup"}
    layout = rng.choice([{}, {"indent": 1}, {"separators": (",", ":")}, {"ensure_ascii": False}])
    reply = read(policy, f"<tool_call>{json.dumps(written, **layout)}</tool_call>", [lookup([]), ROUTE])
    assert reply.trained == list(range(len(reply.tokens)))
    assert not set(reply.form) & {*reply.choices, *reply.wording}
    assert not [at for at, others in reply.choices.items() if reply.tokens[at] in others]


def test_a_required_key_is_not_blamed_and_a_made_up_one_is_not_form(policy):
    text = {"type": "string"}
    parameters = {"properties": {"note": text, "urgent": text, "desk": text}, "required": ["note"]}
    tool = {"type": "function", "function": {"name": "lookup", "parameters": parameters}}
    reply = read(policy, call("lookup", note="a", urgent="b", fraud="c").raw, [tool])
    assert [policy.tokenizer.decode(reply.tokens[at]) for at in reply.blameless] == ["note"]
    assert "fraud" in wording(policy, reply)
    assert "urgent" not in wording(policy, reply)


@pytest.mark.parametrize(
    ("said", "given", "expected"),
    [
        ("My card is lost.", {}, {}),
        ("My card is lost.", {"note": "my CARD"}, {}),
        ("My card is lost.", {"urgentReply": True}, {'",': Mismatch.UNMENTIONED}),
        ("Send it to cards.", {"note": "cards"}, {'",': Mismatch.UNMENTIONED}),
        ("I need this urgently.", {"urgentReply": True}, {}),
        ("I need this urgently.", {}, {'"}}': Mismatch.OMITTED}),
        ("I need this urgently.", {"note": "Hello"}, {"note": Mismatch.UNMENTIONED, '"}}': Mismatch.OMITTED}),
        ("Answer by post.", {}, {'"}}': Mismatch.OMITTED}),
        ("Send me a reply.", {}, {}),
        ("This is fraud.", {}, {"cards": Mismatch.OTHER_OPTION}),
        ("Cards, or fraud?", {}, {}),
    ],
    ids=[
        "nothing optional",
        "a copied value",
        "made up",
        "another argument's value",
        "named",
        "named and left out",
        "one in place of another",
        "an option left out",
        "a word of two names",
        "another option",
        "both options",
    ],
)
def test_the_choices_that_depart_from_the_users_words_are_found(policy, said, given, expected):
    properties = {"desk": {"enum": ["cards", "fraud"]}, "note": {"type": "string"}}
    properties |= {"urgentReply": {"type": "boolean"}, "reply_channel": {"enum": ["post", "phone"]}}
    parameters = {"properties": properties, "required": ["desk"]}
    tool = {"type": "function", "function": {"name": "lookup", "parameters": parameters}}
    messages = [{"role": "system", "content": "Note what is urgent, and any fraud."}, *user(said)]
    reply = read(policy, call("lookup", desk="cards", **given).raw, [tool], messages=messages)
    assert {policy.tokenizer.decode(reply.tokens[at]): each for at, each in reply.mismatches.items()} == expected


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("That was no good.", []),
        ("The DESK is wrong.", ['cards",']),
        ("Nobody asked for a note", ['",Oslo"}}']),
        ("You left out the channel, and the desk is wrong.", ['cards",', '"}}']),
        ("lookup is the wrong tool.", ["lookup"]),
        ("lookup got the wrong desk.", ['cards",']),
    ],
)
def test_the_decisions_that_a_comment_names_are_found(policy, comment, expected):
    tools = [ROUTE, lookup(["desk"], reply_channel={"type": "string"})]
    reply = read(policy, call("lookup", desk="cards", note="Oslo").raw, tools, comment=comment)
    assert [policy.tokenizer.decode([reply.tokens[at] for at in sorted(each)]) for each in reply.criticised] == expected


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


def test_an_answer_may_end_anywhere_but_at_its_start(policy):
    reply = read(policy, "Hello there!", tools=[])
    assert (wording(policy, reply), reply.form, reply.opening) == ("Hello there!<|end|>", [], None)
    first, *middle, stop = (slot.may_end for slot in reply.wording.values())
    assert (first, set(middle), stop) == (False, {True}, False)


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


@pytest.mark.parametrize(
    ("slot", "expected"),
    [
        (Slot("prose"), ["fraud", "7", '"}}', "}"]),
        (Slot("prose", may_end=True), ["fraud", "7", "<|end|>", "<tool_call>", '"}}', "}", "\n"]),
        (Slot("string"), ["fraud", "7", "}"]),
        (Slot("string", may_end=True), ["fraud", "7", '"}}', "}"]),
        (Slot("number"), ["7"]),
        (Slot("number", may_end=True), ["7", "}"]),
    ],
)
def test_no_alternative_to_a_word_breaks_or_empties_the_reply_or_says_the_same(policy, slot, expected):
    def fits(text):
        (token,), (sampled,) = map(policy.tokenizer.encode, (text, "cards"))
        return policy.vocabulary.fits(token, slot, sampled)

    assert list(filter(fits, ["fraud", "cards", "7", "<|end|>", "<tool_call>", '"}}', "}", "\n"])) == expected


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


def test_declared_keys_are_found_through_references_and_only_in_the_branch_that_fits():
    arguments = {"children": [{"size": 2}]}
    assert set(ArgumentSchema(TREE).declared_keys(arguments, ("children", 0))) == {
        "size",
        "colour",
        "label",
        "children",
    }
    union = {"anyOf": [{"properties": {"kind": {"const": kind}, f"{kind}_only": {}}} for kind in "ab"]}
    assert ArgumentSchema(union).declared_keys({"kind": "b"}, ()) == ["kind", "b_only"]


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
