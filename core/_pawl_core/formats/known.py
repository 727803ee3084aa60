"""The last resort: what a few models are known to write, though their templates do not show it."""

from msgspec.structs import replace

from _pawl_core.formats.calls import CallSyntax
from _pawl_core.formats.model_format import Thought

# By a text that the template holds. SmolLM3's, DeepSeek's and early Gemma 4 ones never render a thought.
THOUGHTS = {
    "think>": Thought("<think>\n", "\n</think>\n"),
    "<channel|>": Thought("<|channel>thought\n", "\n<channel|>"),
}
# SmolLM3's template asks for such calls, and never renders one.
HERMES = CallSyntax("<tool_call>\n", "\n</tool_call>", envelope=("name", "arguments"), between="\n", after_text="\n")
# A template that holds this is taken for one of Mistral's.
MISTRAL_SIGN = "[INST]"

# For a model whose tokenizer has not been read. Each pattern matches the first character of a token.
_TURNS = (
    r"[|\uff5c][^\s|\uff5c<>]{1,40}[|\uff5c]?>|(?:start|end)_of_\w{1,20}>|[be]os>|/s>|</?SYS>>|seed:[be]os>|sop>"
    r"|(?:turn|channel|tool|tool_call|tool_response)\|>"
)
_IN_BRACKETS = (
    r"\[(?=/?(?:INST|SYSTEM_PROMPT|MODEL_SETTINGS|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT|ARGS|CALL_ID"
    r"|THINK|gMASK)\])"
)
_PAIRED = r"/?(?:tool_call|tool_response|think|arg_key|arg_value)>|(?:function|parameter)=|/(?:function|parameter)>"
KNOWN_CONTROL_TOKENS = rf"<(?={_TURNS}|{_PAIRED})|{_IN_BRACKETS}"
# Those that are not among a format's `quotable_tags`.
KNOWN_TURN_TOKENS = rf"<(?={_TURNS})|{_IN_BRACKETS}"


def variants_of(syntax: CallSyntax) -> tuple[CallSyntax, ...]:
    """The other ways in which a model writes the calls of its template."""
    if syntax.open == " to=functions.":
        # gpt-oss usually names the channel before the recipient, and marks the arguments' type.
        channel_first = replace(syntax, open="<|channel|>commentary to=functions.")
        return (
            replace(channel_first, after_name=" <|constrain|>json<|message|>"),
            replace(channel_first, after_name=" json<|message|>"),
            replace(channel_first, after_name="<|message|>"),
            replace(syntax, after_name="<|channel|>commentary <|constrain|>json<|message|>"),
            replace(syntax, open="<|channel|>analysis to=functions.", after_name=" <|constrain|>json<|message|>"),
        )
    if syntax.envelope and not syntax.first + syntax.open:
        return (replace(syntax, open="<|python_tag|>"),)
    return ()
