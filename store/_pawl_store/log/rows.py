"""Interactions as the tables hold them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import TypeAlias

from _pawl_core import Interaction, ResponseItems, Step, tokens_of
from _pawl_store.db.base import Database, SqlRow, as_json
from _pawl_store.log.prefix_chains import NewLinks, pack, packed_view

LogEntry: TypeAlias = tuple[Interaction, ResponseItems | None]

# A row has these columns first, and then its record's other fields as they are.
_MADE_FOR_INTERACTION = ("idempotency_key", "messages", "metadata", "reply", "approved", "tokens", "outage", "faulty")
_MADE_FOR_STEP = (
    *("interaction", "number", "messages", "tools", "prompt_token_ids", "token_ids", "logprobs"),
    *("sampling", "usage", "tool_calls", "tool_results", "lessons"),
)
_KEPT_OF_INTERACTION = [each.name for each in fields(Interaction) if each.name not in (*_MADE_FOR_INTERACTION, "steps")]
_KEPT_OF_STEP = [each.name for each in fields(Step) if each.name not in _MADE_FOR_STEP]
_kept_of_interaction, _kept_of_step = attrgetter(*_KEPT_OF_INTERACTION), attrgetter(*_KEPT_OF_STEP)


def compact(step: Step) -> None:
    """For a finished step that waits for its commit. Its numbers cost less to pack and free while they are new."""
    step.prompt_token_ids = packed_view("I", step.prompt_token_ids)
    step.token_ids, step.logprobs = packed_view("I", step.token_ids), packed_view("f", step.logprobs)


class Rows:
    def __init__(self, entries: Sequence[LogEntry]) -> None:
        # Of several with one key, the last gets it.
        self.idempotency_keys = {each.idempotency_key: each for each, _ in entries if each.idempotency_key}
        self._links = NewLinks()
        self._interactions: list[SqlRow] = []
        self._steps: list[SqlRow] = []
        self._responses: list[SqlRow] = []
        self._lesson_uses: set[tuple[str, str]] = set()
        for interaction, items in entries:
            self._add(interaction, items)

    @property
    def lessons(self) -> set[str]:
        return {lesson for lesson, _ in self._lesson_uses}

    def save(self, db: Database) -> None:
        self._links.save(db)
        db.insert_many("interactions", [*_MADE_FOR_INTERACTION, *_KEPT_OF_INTERACTION], self._interactions)
        db.insert_many("steps", [*_MADE_FOR_STEP, *_KEPT_OF_STEP], self._steps)
        db.insert_many("responses", ("interaction", "outputs", "settings", "items"), self._responses)
        db.insert_many("lesson_uses", ("lesson", "interaction"), list(self._lesson_uses))

    def _add(self, interaction: Interaction, items: ResponseItems | None) -> None:
        kept, links = interaction if interaction.stored else usage_only(interaction), self._links
        # A request whose sender is known is looked up by its tip, to see whether it was sent again.
        has_sender = kept.user or kept.conversation != kept.id
        messages = links.objects(kept.messages) if has_sender else links.messages(kept.messages)
        key, (_, tokens) = interaction.idempotency_key, tokens_of(kept.steps)
        for number, step in enumerate(kept.steps):
            self._add_step(kept.id, number, step, messages if step.messages == kept.messages else None)
        row = (
            key if key and self.idempotency_keys[key] is interaction else None,
            messages,
            as_json(kept.metadata) if kept.metadata else "{}",
            as_json(kept.reply),
            as_json(kept.approved) if kept.approved else "[]",
            tokens,
            interaction.outage,
            interaction.faulty,
        )
        self._interactions.append(row + _kept_of_interaction(kept))
        if items and interaction.stored:
            tips = links.objects([items.settings]), links.objects(items.input + items.output)
            self._responses.append((kept.id, len(items.output), *tips))

    def _add_step(self, interaction_id: str, number: int, step: Step, messages: bytes | None) -> None:
        """`messages` is their tip, if that is known."""
        row = (
            interaction_id,
            number,
            messages or self._links.messages(step.messages),
            self._links.objects(step.tools),
            self._links.tokens(step.prompt_token_ids),
            pack("I", step.token_ids),
            pack("f", step.logprobs),
            as_json(step.sampling),
            as_json(step.usage),
            as_json(step.tool_calls) if step.tool_calls else "[]",
            as_json(step.tool_results) if step.tool_results else "[]",
            as_json(step.lessons) if step.lessons else "[]",
        )
        self._steps.append(row + _kept_of_step(step))
        for lesson in step.lessons:
            self._lesson_uses.add((lesson, interaction_id))


def usage_only(interaction: Interaction) -> Interaction:
    """With the names of the tools that it called, by which guardrails count."""
    steps = [
        Step(
            *(step.base_model, step.version, step.revision, {}, [], []),
            usage=step.usage,
            tool_calls=[{"function": {"name": call["function"]["name"]}} for call in step.tool_calls],
            finish_reason=step.finish_reason,
            replica=step.replica,
            purpose=step.purpose,
        )
        for step in interaction.steps
    ]
    return replace(interaction, messages=[], metadata={}, reply={}, error=None, approved=[], steps=steps)
