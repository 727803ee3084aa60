"""A model's format: how it writes thoughts, answers and tool calls. It is derived from the model's chat template."""

from _pawl_core.formats.arguments import LiteralArguments, Span, TaggedArguments
from _pawl_core.formats.budget import DEFAULT_THOUGHT_TOKENS, estimated_thought_tokens, room_for_thought
from _pawl_core.formats.calls import CallSyntax
from _pawl_core.formats.derive import format_of
from _pawl_core.formats.model_format import ModelFormat, Thought, WrittenReply
from _pawl_core.formats.written_call import Edit, WrittenCall
