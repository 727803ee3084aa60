"""Writes the grammar of the replies that a request allows: an optional thought, then tool calls or an answer."""

from collections.abc import Mapping

from llguidance import regex_to_lark

from _pawl_core import ApiError
from _pawl_core.chat import Function, named_tool
from _pawl_core.formats import CallSyntax, ModelFormat
from _pawl_engine.embedded.argument_rules import write_arguments
from _pawl_engine.embedded.lark import Rules, either, literal
from _pawl_engine.embedded.protocol import EngineRequest, StructuredOutputs
from _pawl_engine.embedded.schemas import json_rule


def write_grammars(
    request: EngineRequest, model_format: ModelFormat, special: Mapping[str, int], *, in_thought: bool
) -> list[str]:
    """A reply must fit one of them. `special` has the ids of the tokenizer's special tokens, by their text."""
    rules = Rules(special)
    thought = _thought(rules, model_format, in_thought=in_thought)

    def after_thought(reply: str, *, may_begin_with_space: bool = True) -> str:
        if not thought:
            return reply
        if in_thought:
            return f"{thought} {reply}"
        return f"({thought} | SPACE)? {reply}" if may_begin_with_space else f"({thought})? {reply}"

    replies = []
    if functions := _allowed_functions(request, model_format):
        several = request.parallel_tool_calls and not named_tool(request.tool_choice)
        arguments = {each.name: write_arguments(rules, model_format.calls[0].arguments, each) for each in functions}
        calls = (_calls(rules, syntax, arguments, several=several) for syntax in model_format.calls)
        replies.append(after_thought(either(calls)))
    if request.answer_format and not request.forces_call:
        answer = _answer_rule(request.answer_format)
        opened = f"{rules.markup(model_format.answer_open)} {rules.rule(answer)}"
        # With no thought before it, white space would join a plain answer.
        replies.append(after_thought(opened, may_begin_with_space=answer.startswith("%json")))
    # A call that is bare JSON begins as an answer does, and one lexer cannot follow both.
    is_ambiguous = not all(map(model_format.call_marker, model_format.calls))
    return list(map(rules.grammar, replies if is_ambiguous else [" | ".join(replies)]))


def _thought(rules: Rules, model_format: ModelFormat, *, in_thought: bool) -> str:
    if (thought := model_format.thought) is None:
        return ""
    opening = "" if in_thought else f"SPACE? {rules.exactly(thought.open.strip())}"
    return rules.rule(f"{opening} {rules.text_until(thought.close.strip())} SPACE?")


def _allowed_functions(request: EngineRequest, model_format: ModelFormat) -> list[Function]:
    name = named_tool(request.tool_choice)
    functions = [tool.function for tool in request.tools if name in (None, tool.function.name)]
    if request.forces_call and not functions:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", param="tool_choice")
    if request.forces_call and not model_format.calls:
        message = f'This model cannot be made to call a tool, since {model_format.unreadable}. Use "auto".'
        raise ApiError(400, message, param="tool_choice")
    return functions if model_format.calls and request.tool_choice != "none" else []


def _calls(rules: Rules, syntax: CallSyntax, arguments: Mapping[str, str], *, several: bool) -> str:
    """`arguments` has each tool's rule, by its name."""
    if syntax.envelope:
        name_key, arguments_key = map(literal, syntax.envelope)
        heads = {name: literal(f"{{{name_key}: {literal(name)}, {arguments_key}: ") for name in arguments}
        body = either(f"{heads[name]} {rule}" for name, rule in arguments.items()) + ' "}"'
    else:
        body = either(f"{literal(name)} {rules.markup(syntax.after_name)} {rule}" for name, rule in arguments.items())
    call = rules.rule(f"{rules.markup(syntax.open)} {body} {rules.markup(syntax.close)}")
    if several and syntax.between is not None:
        between = rules.markup(syntax.between) if syntax.between.strip() else "SPACE?"
        call = f"{call} ({between} {call})* SPACE?"
    return f"{rules.markup(syntax.first)} {call} {rules.markup(syntax.last)}"


def _answer_rule(wanted: StructuredOutputs) -> str:
    if wanted.regex is not None:
        return f"/{regex_to_lark(wanted.regex, 'dw')}/"
    if wanted.choice is not None:
        return " | ".join(map(literal, wanted.choice))
    return json_rule({"type": "object"} if wanted.json_schema is None else wanted.json_schema)
