"""Writes the Lark grammar of the replies that a request allows: optional reasoning, then tool calls or an answer."""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark

from _pawl_core import ApiError, hermes
from _pawl_core.chat import Function, named_tool
from _pawl_engine.embedded.protocol import EngineRequest, StructuredOutputs
from _pawl_engine.embedded.schemas import SPACE, arguments_rule, json_rule
from _pawl_engine.embedded.stream_parsers import END_THINK, THINK, ReasoningParser

TAGS = (hermes.OPEN, hermes.CLOSE, THINK, END_THINK)


def write_grammar(request: EngineRequest, tag_ids: Mapping[str, int], reasoning: ReasoningParser | None) -> str:
    """`tag_ids` has the tags that are special tokens. A grammar must name those by id, since no text matches them."""
    tags = {tag: f"<[{tag_ids[tag]}]>" if tag in tag_ids else _literal(tag) for tag in TAGS}
    rules = {"SPACE": f"/{SPACE}/"}
    # Models leave a blank line after reasoning. It is not allowed before plain text, where it would join the answer.
    gap = "SPACE?" if reasoning else ""
    replies = []
    if functions := _allowed_functions(request):
        rules |= _call_rules(functions, tags)
        several = request.parallel_tool_calls and not named_tool(request.tool_choice)
        replies.append(f"{gap} (call SPACE?)+" if several else f"{gap} call")
    if request.answer_format and not request.forces_call:
        rules["answer"] = _answer_rule(request.answer_format)
        replies.append(f"{gap} answer" if rules["answer"].startswith("%json") else "answer")
    rules["reply"] = " | ".join(replies)

    if reasoning:
        rules["thought" if END_THINK in tag_ids else "thought[lazy]"] = f"/(?s:.*)/ {tags[END_THINK]}"
        rules["start"] = "thought reply" if reasoning.thinking else f"({tags[THINK]} thought)? reply"
    else:
        rules["start"] = "reply"
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _allowed_functions(request: EngineRequest) -> list[Function]:
    name = named_tool(request.tool_choice)
    functions = [tool.function for tool in request.tools if name in (None, tool.function.name)]
    if request.forces_call and not functions:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", param="tool_choice")
    return [] if request.tool_choice == "none" else functions


def _call_rules(functions: list[Function], tags: Mapping[str, str]) -> dict[str, str]:
    rules, bodies = {}, []
    for index, function in enumerate(functions):
        # Each tool gets its own rule, since a schema's `$ref`s start from its own root.
        rules[f"arguments_{index}"] = arguments_rule(function.parameters)
        head = f'{{"name": {_literal(function.name)}, "arguments": '
        bodies.append(f"{_literal(head)} arguments_{index}")
    rules["call"] = f'{tags[hermes.OPEN]} "\\n"? ({" | ".join(bodies)}) "}}" "\\n"? {tags[hermes.CLOSE]}'
    return rules


def _answer_rule(wanted: StructuredOutputs) -> str:
    if wanted.regex is not None:
        return f"/{regex_to_lark(wanted.regex, 'dw')}/"
    if wanted.choice is not None:
        return " | ".join(map(_literal, wanted.choice))
    return json_rule({"type": "object"} if wanted.json_schema is None else wanted.json_schema)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
