from random import Random

import pytest

from _pawl_engine.embedded.stream_parsers import Detokenizer, ReasoningParser, ToolCallParser
from tests.support import tiny

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
PARSED = ("f", '{"a":"é"}')
TOO_DEEP = CALL.replace('"é"', "[" * 300 + "]" * 300)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("a < b <tool> \n", "a < b <tool> \n", []),
        (CALL, "", [PARSED]),
        (f"One moment.\n{CALL}\n{CALL}\n", "One moment.", [PARSED, PARSED]),
        (f"{CALL} Done.", " Done.", [PARSED]),
        ('<tool_call>{"name": "f"}', "", [("f", "{}")]),
        ('<tool_call>{"name": "f", "argu', '<tool_call>{"name": "f", "argu', []),
        (f"<tool_call>[1]</tool_call>{CALL}", "<tool_call>[1]</tool_call>", [PARSED]),
        (CALL.replace('"é"', "89014103211118510720"), "", [("f", '{"a":89014103211118510720}')]),
        pytest.param(TOO_DEEP, TOO_DEEP, [], id="too deep"),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, content, calls):
    rng = Random(0)
    for _ in range(50):
        cuts = [0, *sorted(rng.sample(range(len(text)), rng.randrange(len(text)))), len(text)]
        parser = ToolCallParser()
        parts = [parser.add(text[cuts[i] : end], last=end == len(text)) for i, end in enumerate(cuts[1:])]
        assert "".join(shown for shown, _ in parts) == content
        assert [tuple(call["function"].values()) for _, found in parts for call in found] == calls


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "rest"),
    [
        ("\n<think>a </b> c</think>Yes.", False, "a </b> c", "Yes."),
        ("a</think>Yes </think>", True, "a", "Yes </think>"),
        ("<think>cut off </thi", False, "cut off </thi", ""),
        (" <thin ice <think>", False, "", " <thin ice <think>"),
        ("<thi", False, "", "<thi"),
    ],
)
def test_reasoning_is_found_however_the_text_is_cut(text, opened, reasoning, rest):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(thinking=opened)
        parts = [parser.add(text[at : at + size], last=at + size >= len(text)) for at in range(0, len(text), size)]
        assert list(map("".join, zip(*parts, strict=True))) == [reasoning, rest]


def test_characters_of_several_tokens_come_out_whole_and_a_near_stop_is_released(tiny_model):
    tokenizer = tiny.load(tiny_model)[1]
    detokenizer = Detokenizer(tokenizer, ["🙂 no"], skip_special_tokens=True)
    pieces = [detokenizer.add(token) for token in tokenizer.encode("é🙂 yes 🙂 n")]
    assert ("".join(pieces), detokenizer.flush(), detokenizer.stopped) == ("é🙂 yes ", "🙂 n", False)
