"""What TRL's rows need to suit the agent's base model: its template's arguments, and its thoughts."""

from dataclasses import replace

from _pawl_core import THOUGHT_FIELD, Json, Step, without_thought
from _pawl_core.chat import fit_thinking, reply_hash, template_options
from _pawl_core.config import Config
from _pawl_store import Store

# A client names a template's arguments, and TRL would pass these on as parameters of `apply_chat_template`.
RESERVED_OPTIONS = frozenset(
    [
        "self",
        "conversation",
        "tools",
        "documents",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
        "sanitize_control_tokens",
    ]
)


class TargetModel:
    def __init__(self, config: Config, store: Store, agent: str) -> None:
        self._store = store
        self._name = config.engine.model
        self._thinking = config.agents[agent].thinking
        self.format = store.model_formats.current()

    def options(self, step: Step) -> Json:
        """The template's arguments: those logged, or for another model's step those that this one would get."""
        is_own = step.origin == "sampled" and step.base_model == self._name
        options = template_options(
            step.sampling if is_own else fit_thinking(step.sampling, self.format, self._thinking)
        )
        return {name: value for name, value in options.items() if name not in RESERVED_OPTIONS}

    def with_thought(self, reply: Step, logged: Step, rated: str) -> Step | None:
        """The reply with its own thought, or one stored with the feedback on `rated`. None if a due one is missing."""
        if self.format is None:
            return None if logged.origin == "sampled" and logged.reasoning and not reply.reasoning else reply
        if not self.format.thinks_under(self.options(logged)):
            return replace(reply, reasoning="") if self.format.can_think else reply
        if reply.reasoning.strip():
            return reply
        feedback, wanted = self._store.feedback, reply_hash(reply, self._name)
        for serial in feedback.by_serial(rated):
            for entry in feedback.thoughts(serial).values():
                if entry.get("reply") == wanted:
                    return replace(reply, reasoning=self.format.read(entry["written"], None, in_thought=True).thought)
        return None

    def placing_thought(self, message: Json) -> Json:
        """Puts a message's thought where the template reads it."""
        field = self.format and self.format.history.thought_field
        if not (self.format and field and (thought := message.get(THOUGHT_FIELD))):
            return message
        if field == "content":
            return without_thought(message) | {field: self.format.write_thought(thought) + message[field]}
        return message | {field: thought}
