"""The flags with which vLLM prompts a model as the learner does, and reads its replies. They follow from its format."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from _pawl_core.formats import ModelFormat, format_of, response_fields

TOOL_PARSER, REASONING_PARSER = "--tool-call-parser", "--reasoning-parser"
# vLLM refuses tools unless it has a parser. This one leaves any other syntax as text.
_FALLBACK_PARSER = "hermes"
# This parser reads the checkpoint's own response template. vLLM does not start with it and another.
TEMPLATE_PARSER = "hf"

_AS_DEEPSEEK = str.maketrans("|_", "\uff5c\u2581")
# Each of vLLM's tool parsers, by how it expects the call f(k="v"), without white space.
_TOOL_PARSERS = {
    '<tool_call>{"name":"f","arguments":{"k":"v"}}</tool_call>': "hermes",
    "<tool_call><function=f><parameter=k>v</parameter></function></tool_call>": "qwen3_coder",
    "<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>": "glm47",
    '{"name":"f","parameters":{"k":"v"}}': "llama3_json",
    '[TOOL_CALLS]f[ARGS]{"k":"v"}': "mistral",
    '<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>': "gemma4",
    'to=functions.f<|channel|>commentaryjson<|message|>{"k":"v"}': "openai",
    "<|tool_call_start|>[f(k='v')]<|tool_call_end|>": "lfm2",
    '<function_calls>f(k="v")</function_calls>': "olmo3",
} | {
    call.translate(_AS_DEEPSEEK): parser
    for call, parser in {
        '<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{"k":"v"}'
        "<|tool_call_end|><|tool_calls_end|>": "deepseek_v31",
        '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f```json{"k":"v"}```'
        "<|tool_call_end|><|tool_calls_end|>": "deepseek_v3",
        '<|DSML|calls><|DSML|invokename="f"><|DSML|parametername="k"string="true">v'
        "</|DSML|parameter></|DSML|invoke></|DSML|calls>": "deepseek_v41",
    }.items()
}
# By the markup that opens a thought. These parsers see for themselves whether a reply has one.
_REASONING_PARSERS = {
    "[THINK]": "mistral",
    "<|channel>thought": "gemma4",
    "<|channel|>analysis<|message|>": "openai_gptoss",
}
# A parser of `<think>` goes by the template's arguments. Each of these assumes this much where a request has none.
_ASSUMES_THINKING = {"qwen3": True, "glm47": True, "deepseek_v41": True, "deepseek_v3": False}
_SWITCHES = {"enable_thinking": "qwen3", "thinking": "deepseek_v3"}

# vLLM parses the arguments of earlier calls. Put before a template, this writes them as JSON text again.
_ARGUMENTS_AS_TEXT = """
{%- set pawl = namespace(messages=[], calls=[]) -%}
{%- for each in messages -%}
  {%- set pawl.calls = [] -%}
  {%- for call in each.tool_calls or [] -%}
    {%- set written = dict(call.function, arguments=call.function.arguments | tojson) -%}
    {%- set pawl.calls = pawl.calls + [dict(call, function=written)] -%}
  {%- endfor -%}
  {%- set pawl.messages = pawl.messages + [dict(each, tool_calls=pawl.calls) if pawl.calls else each] -%}
{%- endfor -%}
{%- set messages = pawl.messages %}"""


@dataclass
class ModelFlags:
    # None is for a flag that takes no value.
    flags: dict[str, str | None] = field(
        default_factory=lambda: {"--enable-auto-tool-choice": None, TOOL_PARSER: _FALLBACK_PARSER}
    )
    # What will not work on vLLM even with them.
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return shlex.join(word for pair in self.flags.items() for word in pair if word is not None)


def model_flags(tokenizer: Any, data_dir: Path, given: Mapping[str, str] | None = None) -> ModelFlags:
    """`given` has the user's own flags, which these must go with. A template that vLLM needs is saved in `data_dir`."""
    found, chosen = format_of(tokenizer), ModelFlags()
    own = {flag: value for flag, value in (given or {}).items() if flag in (TOOL_PARSER, REASONING_PARSER)}
    tool_parser = _tool_parser(found)
    fitting: dict[str, str | None] = {TOOL_PARSER: tool_parser} if found.has_tools else {}
    if found.can_think or found.thinking_on:
        fitting[REASONING_PARSER] = _reasoning_parser(found, tool_parser, tokenizer)

    from_template = _template_parsers(tokenizer)
    if TEMPLATE_PARSER in own.values() or (from_template and not own and None in fitting.values()):
        fitting = dict.fromkeys(fitting) | from_template
        chosen.flags = {"--enable-auto-tool-choice": None} if TOOL_PARSER in from_template | own else {}
    chosen.flags |= {flag: parser for flag, parser in fitting.items() if parser}
    missing = {flag for flag, parser in fitting.items() if parser is None and flag not in own}
    if TOOL_PARSER in missing:
        chosen.problems.append(f"Pawl knows no {TOOL_PARSER} for this model, so its tool calls will not be parsed")
    if REASONING_PARSER in missing:
        chosen.problems.append(f"Pawl knows no {REASONING_PARSER} for this model, so its thoughts stay in its answers")
    if not found.unreadable:
        _add_prompt_flags(chosen, found, tool_parser, chosen.flags | own)
    if found.arguments_as_text:
        chosen.flags["--chat-template"] = str(_save_template(tokenizer, data_dir))
    return chosen


def _tool_parser(found: ModelFormat) -> str | None:
    return _TOOL_PARSERS.get("".join(found.calls[0].write([("f", {"k": "v"})]).split())) if found.calls else None


def _reasoning_parser(found: ModelFormat, tool_parser: str | None, tokenizer: Any) -> str | None:
    opening = found.thought.open.strip() if found.thought else ""
    if opening != "<think>":
        return _REASONING_PARSERS.get(opening)
    if opening not in tokenizer.get_vocab():
        # The others look for the tags' tokens. This one takes every reply to begin in a thought.
        return None if found.thinking_on else "olmo3"
    if found.thinking_on and tool_parser in ("glm47", "deepseek_v41"):
        return tool_parser
    # With no switch, the parser must not heed one either.
    return next((parser for switch, parser in _SWITCHES.items() if switch in found.thinking_on), "deepseek_r1")


def _template_parsers(tokenizer: Any) -> dict[str, str]:
    fields = response_fields(tokenizer)
    thoughts = fields & {"reasoning_content", "thinking"}
    # vLLM does not start on a template with any other field.
    if fields - thoughts - {"content", "tool_calls"}:
        return {}
    present = {TOOL_PARSER: "tool_calls" in fields, REASONING_PARSER: bool(thoughts)}
    return {flag: TEMPLATE_PARSER for flag, is_present in present.items() if is_present}


def _add_prompt_flags(
    chosen: ModelFlags, found: ModelFormat, tool_parser: str | None, parsers: Mapping[str, str | None]
) -> None:
    """`tool_parser` is the one that fits the model. `parsers` are those in use, which may be the user's."""
    # For Mistral and newer DeepSeeks, vLLM would build prompts with the maker's code and not with the template.
    chosen.flags["--tokenizer-mode"] = "hf"
    if tool_parser == "mistral":
        chosen.flags |= {"--config-format": "hf", "--load-format": "hf"}
    if tool_parser == "openai":
        chosen.problems.append(
            "vLLM builds this model's prompts with the harmony library, so they may differ from its chat template's"
        )
    if parsers.get(TOOL_PARSER) in ("glm45", "glm47"):
        # Otherwise it puts a grammar on every request with tools, and the logprobs are not the model's own.
        chosen.flags["--tool-strict-level"] = "auto"
    assumed = _ASSUMES_THINKING.get(parsers.get(REASONING_PARSER) or "", found.thinks_by_default)
    if assumed != found.thinks_by_default and found.thinking_on.keys() & _SWITCHES.keys():
        # This is the template's own default, so no prompt changes. Untold, the parser takes answers for thoughts.
        default = found.thinking_on if found.thinks_by_default else found.thinking_off
        chosen.flags["--default-chat-template-kwargs"] = json.dumps(default)


def _save_template(tokenizer: Any, data_dir: Path) -> Path:
    path = data_dir / "vllm-chat-template.jinja"
    template = _ARGUMENTS_AS_TEXT + tokenizer.get_chat_template(tools=[{}])
    # Another engine may be reading it.
    if not path.is_file() or path.read_text("utf-8") != template:
        data_dir.mkdir(parents=True, exist_ok=True)
        path.write_text(template, "utf-8")
    return path
