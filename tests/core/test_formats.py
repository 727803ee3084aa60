from importlib.resources import files
from random import Random

import msgspec
import pytest
from trl.chat_template_utils import add_response_schema

from _pawl_core.formats import ModelFormat, format_of
from tests.support.families import EVERY_FAMILY, FAMILIES
from tests.support.tokenizers import OTHERS, format_named, tokenizer_of, tokenizer_with

TEXT = {"type": "string"}


def prompt_of(name):
    options = dict(FAMILIES[name].thinking) | {"add_generation_prompt": True, "tokenize": False}
    return tokenizer_of(name).apply_chat_template([{"role": "user", "content": "Hi"}], **options)


def calls_in(reply):
    return [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_familys_thought_call_and_answer_are_found(name):
    family, found = FAMILIES[name], format_named(name)
    in_thought, thought = found.opens_thought(prompt_of(name)), "Use <tool_call> here." * bool(family.thought)
    called = family.calls("route", "desk", "cards, fraud", thought).removesuffix(family.stops[-1])
    reply = found.read(called, {"route": {}}, in_thought=in_thought)
    assert (reply.thought, reply.content, calls_in(reply)) == (thought, "", [("route", {"desk": "cards, fraud"})])
    (call,) = reply.calls
    spans = call.name_span, call.spans["desk",].key, call.spans["desk",].inner
    assert [called[start:end] for start, end in spans] == ["route", "desk", "cards, fraud"]

    reply = found.read(family.says("Done.", thought).removesuffix(family.stops[0]), {}, in_thought=in_thought)
    assert (reply.thought, reply.content, reply.calls, reply.has_malformed_call) == (thought, "Done.", [], False)
    assert (found.can_think, found.thinks_by_default) == (bool(family.thought), bool(thought and not family.thinking))
    assert msgspec.json.decode(msgspec.json.encode(found), type=ModelFormat) == found


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_reply_is_written_as_the_family_writes_it(name):
    family, found = FAMILIES[name], format_named(name)
    wanted = family.calls("route", "desk", "cards")
    syntax = found.read(wanted.removesuffix(family.stops[-1]), {}).syntax
    assert found.write("", [("route", {"desk": "cards"})], syntax) == wanted
    assert found.write("Done.", []) == family.says("Done.")


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_call_that_is_cut_off_anywhere_is_not_taken_for_another(name):
    found = format_named(name)
    calls = [("route", {"desk": "cards", "size": 12})]
    text = found.write_calls("", calls)
    for end in range(len(text)):
        reply = found.read(text[:end], {"route": {}})
        assert calls_in(reply) in ([], calls)
        assert reply.calls or reply.has_malformed_call or "desk" not in text[:end]


def random_value(rng, depth=0):
    words = ["a", "é🙂", '"', "'", "\\", "{", "]", ",", ": ", "\n", " ", "12", "true", "<b>"]
    match rng.randrange(6 if depth < 2 else 4):
        case 0:
            return rng.choice([0, -7, 1.5, 2**70, True, False, None])
        case 4:
            return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        case 5:
            return {key: random_value(rng, depth + 1) for key in rng.sample(["x", "y_1", "z z"], rng.randrange(3))}
    return "".join(rng.choices(words, k=rng.randrange(5)))


@pytest.mark.parametrize("name", [*EVERY_FAMILY, *OTHERS])
def test_any_calls_read_back_as_they_were_written(name):
    found, rng = format_named(name), Random(0)
    for _ in range(100):
        count = 1 if found.calls[0].between is None else rng.randint(1, 3)
        arguments = [{key: random_value(rng) for key in rng.sample("abc", rng.randrange(4))} for _ in range(count)]
        calls = [(f"tool-{number}", each) for number, each in enumerate(arguments)]
        schemas = {
            tool: {"properties": {key: TEXT for key, value in each.items() if isinstance(value, str)}}
            for tool, each in calls
        }
        content = "One moment." * (found.calls[0].after_text is not None and rng.random() < 0.5)
        reply = found.read(found.write_calls(content, calls), schemas)
        assert (reply.content, calls_in(reply), reply.has_malformed_call) == (content, calls, False)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3.5", "qwen3-coder", "llama3", "gemma4", "glm4.5", "glm4.7", "deepseek"]
)
def test_the_libraries_parser_reads_the_same_call(name):
    found, tokenizer = format_named(name), add_response_schema(tokenizer_with(FAMILIES[name].template))
    arguments = {"count": 3, "desk": 'the "cards" desk', "tags": ["a", "b"]}
    schema = {"type": "object", "properties": {"count": {"type": "integer"}, "desk": TEXT, "tags": {"type": "array"}}}
    thought = found.write_thought("So.", is_open=found.opens_thought(prompt_of(name))) if found.can_think else ""
    tools = [{"type": "function", "function": {"name": "route", "parameters": schema}}]
    text = thought + found.write("", [("route", arguments)])
    message = tokenizer.parse_response(text, prefix=prompt_of(name), tools=tools)
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "route", "arguments": arguments}]


@pytest.mark.parametrize(
    ("raw", "rule", "value"),
    [
        ("12", TEXT, "12"),
        ("12", {"type": "integer"}, 12),
        ("12", {"$ref": "#/$defs/code"}, "12"),
        ("12", {"enum": ["12", "13"]}, "12"),
        ("True", {"type": "boolean"}, True),
        ("null", TEXT, "null"),
        ("None", {"anyOf": [TEXT, {"type": "null"}]}, None),
        ("12 Main St", {"type": "integer"}, "12 Main St"),
        ("['a']", {"type": "array"}, ["a"]),
        ("\n  indented\n", TEXT, "\n  indented\n"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(raw, rule, value):
    text = FAMILIES["qwen3-coder"].calls("f", "a", raw).removesuffix("<|im_end|>")
    schema = {"properties": {"a": rule}, "$defs": {"code": TEXT}}
    assert calls_in(format_named("qwen3-coder").read(text, {"f": schema})) == [("f", {"a": value})]


def test_an_answer_in_json_is_no_call_where_calls_are_bare_json():
    reply = format_named("llama3").read('{"name": "Ada"}', {"route": {}})
    assert (reply.content, reply.calls, reply.has_malformed_call) == ('{"name": "Ada"}', [], False)


def test_an_edited_template_is_read_by_what_it_now_writes():
    template = FAMILIES["qwen3-coder"].template.replace("parameter=", "field:").replace("tool_call>", "act>")
    text = "<act>\n<function=f>\n<field:a>\nb\n</parameter>\n</function>\n</act>"
    assert calls_in(format_of(tokenizer_with(template)).read(text, {})) == [("f", {"a": "b"})]


def test_a_template_with_no_tools_is_readable_and_one_with_unknown_calls_says_why_not():
    assert (format_named("gemma3").unreadable, format_named("gemma3").has_tools) == (None, False)
    assert "syntax that Pawl cannot derive" in format_named("muse_spark").unreadable


def test_no_template_breaks_the_derivation():
    templates = [each for each in (files("trl") / "chat_templates").iterdir() if each.name.endswith("_v2.jinja")]
    formats = [format_of(tokenizer_with(each.read_text())) for each in templates]
    assert formats
    assert all(each.unreadable or each.answer_end for each in formats)
