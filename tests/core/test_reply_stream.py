"""Awkward replies, read whole and as they arrive."""

from random import Random
from time import process_time
from timeit import timeit

import pytest
from trl.chat_template_utils import qwen3_template

from _pawl_core.formats import ReplyStream, ResponseTemplateStream
from tests.support.families import EVERY_FAMILY, FAMILIES
from tests.support.tokenizers import OTHERS, format_named, tokenizer_with
from tests.support.wire import function

SCHEMAS = {"f": {}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
PARSED = ("f", {"a": "é"})
TOO_DEEP = CALL.replace('"é"', "[" * 300 + "]" * 300)
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"
UNCLOSED = XML.format("<parameter=a>\nx\n")
HALF_A_PAIR = r"<|tool_call_start|>[f(a='\ud83d')]<|tool_call_end|>"
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|> json<|message|>{"a": "é"}'


def streamed(found, pieces, schemas=SCHEMAS, *, in_thought=False, ends=True):
    stream = ReplyStream(found, schemas, in_thought=in_thought)
    deltas = [stream.add(piece, last=False) for piece in pieces] + [stream.add("", last=ends)]
    calls = [call for delta in deltas for call in delta.calls]
    return "".join(delta.thought for delta in deltas), "".join(delta.content for delta in deltas), calls


def whole(found, text, schemas=SCHEMAS, *, in_thought=False):
    reply = found.read(text, schemas, in_thought=in_thought)
    return reply.thought, reply.content, [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize(
    ("name", "text", "thought", "content", "calls"),
    [
        ("qwen3-instruct", " a < b <tool> \n", "", " a < b <tool> \n", []),
        ("qwen3", f"One moment.\n{CALL}\n{CALL}\n", "", "One moment.", [PARSED, PARSED]),
        ("qwen3", f"{CALL} Done.", "", " Done.", [PARSED]),
        ("qwen3", '<tool_call>{"name": "f"}', "", "", [("f", {})]),
        ("qwen3", '<tool_call>{"name": "f", "argu', "", '<tool_call>{"name": "f", "argu', []),
        ("qwen3", f"<tool_call>[1]</tool_call>{CALL}", "", "<tool_call>[1]</tool_call>", [PARSED]),
        ("qwen3", CALL.replace('"é"', "89014103211118510720"), "", "", [("f", {"a": 89014103211118510720})]),
        ("qwen3", CALL.replace("é", "</tool_call>"), "", "", [("f", {"a": "</tool_call>"})]),
        ("qwen3", CALL.replace('{"a"', '{"a": 1, "a"'), "", "", [PARSED]),
        ("qwen3", CALL.replace('{"a": "é"}', r'"{\"a\": \"é\"}"'), "", "", [PARSED]),
        ("qwen3", CALL.replace('{"a": "é"}', "null"), "", "", [("f", {})]),
        pytest.param("qwen3", TOO_DEEP, "", TOO_DEEP, [], id="too deep"),
        ("qwen3", "\n<think>\na </b> c\n</think>\n\nYes </think>", "a </b> c", "Yes </think>", []),
        ("qwen3", "<think>cut off </thi", "cut off </thi", "", []),
        ("qwen3", " <thin ice <think>", "", " <thin ice <think>", []),
        (
            "qwen3-coder",
            XML.format("<parameter=a>\nx\n<parameter=b>\ny\n</parameter>\n"),
            "",
            "",
            [("f", {"a": "x", "b": "y"})],
        ),
        ("qwen3-coder", UNCLOSED + XML.format("<parameter=a>\né\n</parameter>\n"), "", UNCLOSED, [PARSED]),
        ("glm4.7", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>é</arg_value>\n</tool_call>", "", "", [PARSED]),
        ("gemma4", "<|channel>", "", "", []),
        ("olmo3_instruct", "<function_calls>f(a='é')</function_calls>", "", "", [PARSED]),
        ("lfm2_v2", r'<|tool_call_start|>[f(a="\ud83d\ude42")]<|tool_call_end|>', "", "", [("f", {"a": "🙂"})]),
        ("lfm2_v2", HALF_A_PAIR, "", HALF_A_PAIR, []),
        ("gpt-oss", "<|channel|>analysis", "", "", []),
        ("gpt-oss", f"{ANALYSIS}So.<|end|><|start|>", "So.", "", []),
        ("gpt-oss", f"{ANALYSIS}So.{NEXT}<|channel|>fin", "So.", "", []),
        ("gpt-oss", f"{ANALYSIS}So.{NEXT}{ANALYSIS}Or.{NEXT}{FINAL}Yes.", "So.\nOr.", "Yes.", []),
        ("gpt-oss", f"<|channel|>commentary<|message|>One moment.{NEXT}{HARMONY_CALL}", "", "One moment.", [PARSED]),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        ("gpt-oss", f"{FINAL}Write to=functions.f there.<|end|>", "", "Write to=functions.f there.", []),
    ],
)
def test_an_awkward_reply_is_read_the_same_in_pieces_of_any_size(name, text, thought, content, calls):
    found = format_named(name)
    assert whole(found, text) == (thought, content, calls)
    for size in (1, 2, 3, 7, 20, len(text)):
        assert streamed(found, [text[at : at + size] for at in range(0, len(text), size)]) == (thought, content, calls)


def test_a_call_that_an_engine_mends_is_marked_so():
    texts = CALL, CALL.replace('{"a"', '{"a": 1, "a"'), CALL.replace('{"a": "é"}', '"{}"')
    assert [format_named("qwen3").read(text, SCHEMAS).calls[0].has_extras for text in texts] == [False, True, True]


def test_an_offered_name_may_hold_any_character():
    found = format_named("mistral")
    assert whole(found, found.write_calls("", [("crm:find all", {})]), {"crm:find all": {}})[2] == [
        ("crm:find all", {})
    ]


@pytest.mark.parametrize("name", [*EVERY_FAMILY, *OTHERS])
def test_any_jumble_of_markup_is_read_the_same_however_it_is_cut(name):
    found, rng = format_named(name), Random(0)
    parts = [each.write([PARSED]) for each in found.calls[:2]] * 2 + ["Yes.", " ", "\n", "{", "<", found.answer_open]
    parts += [found.thought.open, found.thought.close] * 2 if found.thought else []
    for _ in range(400):
        chosen = rng.choices(parts, k=rng.randint(1, 7))
        text = "".join(part[: rng.randint(0, len(part))] if rng.random() < 0.2 else part for part in chosen)
        cuts = [0, *sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text)))), len(text)]
        pieces = [text[cuts[at] : end] for at, end in enumerate(cuts[1:])]
        schemas, in_thought = rng.choice([SCHEMAS, SCHEMAS, None]), rng.random() < 0.3
        wanted = whole(found, text, schemas, in_thought=in_thought)
        assert streamed(found, pieces, schemas, in_thought=in_thought) == wanted, text


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_thought_and_an_answer_come_out_before_the_reply_ends(name):
    family, found = FAMILIES[name], format_named(name)
    text = family.says("It is done.", "Let me see.").removesuffix(family.stops[0])
    thought = "Let me see." * bool(family.thought)
    in_thought = family.thought.startswith("THOUGHT")
    assert streamed(found, text, in_thought=in_thought, ends=False) == (thought, "It is done.", [])


def test_a_call_comes_out_with_its_closing_tag():
    text = f"So.\n{CALL}\nAnd {CALL[:-1]}"
    assert streamed(format_named("qwen3"), text, ends=False) == ("", "So.\nAnd", [PARSED])


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("", " "),
        ("<think>a", " "),
        ("a", "\n"),
        ("", CALL),
        ('<tool_call>{"a": "', "</tool_call>"),
        ("", "<tool_call>"),
    ],
)
def test_time_grows_in_step_with_the_reply(start, piece):
    def seconds(count):
        found, pieces = format_named("qwen3"), [start, *[piece] * count]
        # timeit switches off garbage collection, whose cost depends on the other tests.
        return timeit(lambda: streamed(found, pieces), timer=process_time, number=1)

    count = 4000 // len(piece)
    assert seconds(16 * count) < 64 * max(seconds(count), 0.002)


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(("call", "calls"), [(CALL, [PARSED]), ("<tool_call>[1,</tool_call>", [])])
def test_a_response_template_leaves_a_call_that_it_cannot_parse_as_text(size, call, calls):
    tokenizer, text = tokenizer_with(""), f"<think>So.</think>Wait.{call}"
    tokenizer.response_template = qwen3_template
    stream = ResponseTemplateStream(tokenizer, "<|im_start|>assistant\n", [function("f")])
    deltas = [stream.add(text[at : at + size], last=at + size >= len(text)) for at in range(0, len(text), size)]
    assert "".join(delta.thought for delta in deltas) == "So."
    assert "".join(delta.content for delta in deltas) == "Wait." + call * (not calls)
    assert [each for delta in deltas for each in delta.calls] == calls
