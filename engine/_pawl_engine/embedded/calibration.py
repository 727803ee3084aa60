"""The sample of text on which 8-bit weights are fitted when the engine starts. It is no agent's and no user's."""

from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from _pawl_core import Json

_PARAMETERS = {"path": {"type": "string"}, "lines": {"type": "integer"}}
_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "read_file",
        "description": "Returns the text of a file.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["path"]},
    },
}
_QUESTION: Json = {"role": "user", "content": "Why does the build fail since 14 March? It says: KeyError in line 207."}
_CALL = {"name": "read_file", "arguments": {"path": "src/main.py", "lines": 40}}
_TOOL_USE: list[Json] = [
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "def serve(config):\n    return listen(config['port'])"},
]
_TALK: list[Json] = [
    {"role": "assistant", "content": "Your settings no longer have a port. Shall I add a default, such as 8080?"},
    {"role": "user", "content": "Yes, please. Danke, merci, 谢谢! Then write two lines about rivers."},
    {
        "role": "assistant",
        "content": "The Nile flows north through eleven countries, and was long thought to be the longest on Earth. "
        "In spring, melting snow swells the Rhine until barges can hardly pass under its bridges.",
    },
]
# Text outside the chat template, as a probe's is, takes a model to other states.
_PLAIN = (
    "We are sorry to hear that your parcel has not come yet.",
    "If it rains, he will stay at home and read.",
    "The first thing to do is to ask what they need.",
    "I think you should look again before you say no.",
)
# Fitting takes time as the cube of the number of tokens, and some templates add a long system prompt.
_MAX_CHAT_TOKENS = 448


def sample_sequences(tokenizer: Any) -> list[list[int]]:
    plain = [tokenizer.encode(text, add_special_tokens=False) for text in _PLAIN]
    for messages, tools in (([_QUESTION, *_TOOL_USE, *_TALK], [_TOOL]), ([_QUESTION, *_TALK], None)):
        # Not every template takes tools.
        with suppress(TemplateError, TypeError, ValueError):
            chat: list[int] = tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)
            if len(chat) > _MAX_CHAT_TOKENS:
                chat = chat[: _MAX_CHAT_TOKENS // 4] + chat[-3 * _MAX_CHAT_TOKENS // 4 :]
            return [chat, *(chat[:1] + each for each in plain)]
    return plain
