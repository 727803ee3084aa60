"""Chat requests, chat templates, tool schemas and corrections."""

from _pawl_core.chat.control_tokens import escape_control_tokens, escape_messages, escape_tools
from _pawl_core.chat.corrections import Correction, correction_of, same_output, variations, why_correction_unusable
from _pawl_core.chat.json_schema import ArgumentSchema, leaves, value_at, with_value
from _pawl_core.chat.request import (
    ChatRequest,
    ExtensibleModel,
    Function,
    Message,
    Tool,
    as_assistant_message,
    named_tool,
    tool_call,
)
from _pawl_core.chat.revisions import RevisionUpdater, revision_of, tool_name
from _pawl_core.chat.template import render_prompt, template_options, thinking_settings
