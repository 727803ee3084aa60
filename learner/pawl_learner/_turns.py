"""Turns a rated interaction into samples: one for its own turn, and lighter ones for the turns before it."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from pawl_core._records import Interaction, Step
from pawl_core._store import Store
from pawl_learner._importing import imported
from pawl_learner._packing import tree_size
from pawl_learner._reading import Vocabulary, read_step
from pawl_learner._recipe import EARLIER_TURN_SHARES, start_of_loop
from pawl_learner._samples import Sample, UnlearnableError

# Interactions that one turn may reach back over, where a client runs tool after tool.
_MAX_TURN_LENGTH = 16
# Each trained token costs a row of logits as wide as the vocabulary.
_MAX_PROSE_TOKENS = 1024


class TurnReader:
    def __init__(self, store: Store, vocabulary: Vocabulary, base_model: str, revision: str, max_tokens: int) -> None:
        self._store = store
        self._vocabulary = vocabulary
        self._base_model = base_model
        self._revision = revision
        self.max_tokens = max_tokens
        self._limit = f"learner.max_sample_tokens is {max_tokens}"
        # The interactions that another base model answered.
        self.imported: set[str] = set()

    def leave_out(self, tokens: int) -> None:
        """Samples of about this size or more do not fit in memory."""
        self.max_tokens = min(self.max_tokens, tokens * 3 // 4)
        self._limit = f"the learner ran out of memory on {tokens}"

    def samples(self, interaction_id: str) -> list[Sample]:
        approval = self._approval(interaction_id)
        if approval is None:
            raise UnlearnableError("its feedback has no rating or score")
        turns = self._turns(interaction_id)
        samples = [self._sample(next(turns), approval, 1.0)]
        for share, turn in zip(EARLIER_TURN_SHARES, turns, strict=False):
            try:
                samples.append(self._sample(turn, approval, share))
            except UnlearnableError:
                break
        return samples

    def _approval(self, interaction_id: str) -> float | None:
        approvals = [each.approval for each in self._store.feedback.of(interaction_id) if each.approval is not None]
        return fmean(approvals) if approvals else None

    def _turns(self, interaction_id: str) -> Iterator[list[Interaction]]:
        """Latest first, back to the first interaction that has a rating of its own.

        An interaction that only brings back the results of the client's tools continues its parent's turn.
        """
        turn: list[Interaction] = []
        current = self._store.interactions.get(interaction_id)
        while current and len(turn) < _MAX_TURN_LENGTH:
            turn.insert(0, current)
            if not (current.messages and current.messages[0]["role"] == "tool"):
                yield turn
                turn = []
            parent = current.parent
            current = self._store.interactions.get(parent) if parent and self._approval(parent) is None else None
        if turn:
            yield turn

    def _sample(self, turn: list[Interaction], approval: float, weight: float) -> Sample:
        for interaction in turn:
            self._check(interaction)
        steps = [_without_long_prose(self._for_this_model(each, step)) for each in turn for step in each.steps]
        if (size := tree_size(step.prompt_token_ids + step.token_ids for step in steps)) > self.max_tokens:
            raise UnlearnableError(f"it has {size} tokens, and {self._limit}")
        sound, faults = [], []
        for step in steps:
            try:
                sound.append((step, read_step(step, self._vocabulary)))
            except UnlearnableError as fault:
                faults.append(fault)
        replies = [reply for _, reply in sound]
        # A broken step explains a thumbs-down. After a thumbs-up, the sound steps are still worth learning.
        if faults and approval <= 0.5:
            replies = start_of_loop(sound)
        if not replies:
            raise faults[0]
        return Sample(tuple(interaction.id for interaction in turn), replies, approval, weight)

    def _check(self, interaction: Interaction) -> None:
        if interaction.status != "completed":
            raise UnlearnableError(f"the reply was not finished ({interaction.status})")
        if interaction.revision != self._revision:
            raise UnlearnableError("the agent's prompt, tools or sampling defaults have changed since")
        if not all(isinstance(message["content"], str) for step in interaction.steps for message in step.messages):
            raise UnlearnableError("its prompt holds more than text")

    def _for_this_model(self, interaction: Interaction, step: Step) -> Step:
        if step.base_model != self._base_model:
            self.imported.add(interaction.id)
            return imported(step, self._base_model, self._vocabulary)
        if not step.tokens_are_complete():
            raise UnlearnableError("the engine's token ids or logprobs do not match its own token counts")
        if not self._vocabulary.knows(step.prompt_token_ids + step.token_ids):
            raise UnlearnableError("its token ids are not in this model's vocabulary")
        return step


def _without_long_prose(step: Step) -> Step:
    return step if step.tool_calls else replace(step, token_ids=step.token_ids[:_MAX_PROSE_TOKENS])
