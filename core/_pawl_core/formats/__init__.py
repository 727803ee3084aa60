"""A model's format: how it writes thoughts, answers and tool calls. It is derived from the model's chat template."""

from _pawl_core.formats.arguments import LiteralArguments, Span, TaggedArguments
from _pawl_core.formats.budget import (
    DEFAULT_THOUGHT_TOKENS,
    MAX_THOUGHT_TOKENS,
    estimated_thought_tokens,
    room_for_thought,
)
from _pawl_core.formats.calls import CallSyntax
from _pawl_core.formats.derive import format_of
from _pawl_core.formats.history_rules import STRICT_RULES, HistoryRules
from _pawl_core.formats.known import HERMES, KNOWN_CONTROL_TOKENS, KNOWN_TURN_TOKENS
from _pawl_core.formats.markup import partial_marker_start
from _pawl_core.formats.model_format import (
    EFFORTS,
    TAKES_NO_TOOLS,
    THINKING_SWITCHES,
    ModelFormat,
    Thought,
    WrittenReply,
)
from _pawl_core.formats.response_template import ResponseTemplateStream, response_fields
from _pawl_core.formats.stream import ReplyDelta, ReplyStream
from _pawl_core.formats.written_call import Edit, WrittenCall
