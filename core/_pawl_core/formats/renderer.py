"""Renders made-up replies with a chat template. The markup is whatever lies between their placeholders."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from _pawl_core.json import Json

# No template writes these itself. Keys are in alphabetical order, since some templates sort them.
QUESTION, ANSWER, THOUGHT, RESULT = "zqquestion", "zqanswer", "zqthought", "zqresult"
NAME, OTHER_NAME = "zqname", "zqother"
KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zqkeya", "zqkeyb", "zqvaluea", "zqvalueb"

_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A value."}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (NAME, OTHER_NAME)
]
# Mistral takes only ids of nine letters and digits.
CALL_IDS = ("zqcallida", "zqcallidb")


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    tools: list[Json] | None = None
    # The template's own arguments, such as `enable_thinking`.
    options: Json = field(default_factory=dict)
    arguments_as_text: bool = False

    @property
    def template(self) -> str:
        return str(self.tokenizer.get_chat_template(tools=self.tools))

    def whole(self, *messages: Json, for_reply: bool = False) -> str:
        """A question and then `messages`. It is empty if the template refuses them."""
        return self.conversation([{"role": "user", "content": QUESTION}, *messages], for_reply)

    def conversation(self, messages: Sequence[Json], for_reply: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), tools=self.tools, add_generation_prompt=for_reply, tokenize=False, **self.options
            )
        except Exception:  # noqa: BLE001  A template is a program, and may raise anything.
            return ""
        return text

    def tail(self, *messages: Json, for_reply: bool = False) -> str:
        """Only what follows the question."""
        return self.whole(*messages, for_reply=for_reply).partition(QUESTION)[2]

    def reply(self, content: str = "", calls: Sequence[tuple[str, Json]] = (), thought: str = "") -> Json:
        message: Json = {"role": "assistant", "content": content}
        if thought:
            message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
        for call_id, (name, arguments) in zip(CALL_IDS, calls, strict=False):
            written = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}
            message.setdefault("tool_calls", []).append(call)
        return message

    def call(self, arguments: Json) -> str:
        return self.tail(self.reply(calls=[(NAME, arguments)]))


def cut(text: str, *placeholders: str) -> list[str]:
    """The markup before, between and after the placeholders. It is empty unless each is there, once and in order."""
    parts = []
    for placeholder in placeholders:
        if text.count(placeholder) != 1:
            return []
        before, _, text = text.partition(placeholder)
        parts.append(before)
    return [*parts, text]
