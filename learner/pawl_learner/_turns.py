"""Turns a rated interaction into samples: one for its own turn, and lighter ones for the turns before it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from pawl_core._config import Config
from pawl_core._records import Interaction, Step, acts
from pawl_core._store import Store
from pawl_core._store.opinions import Opinion
from pawl_core._store.ratings import why_opted_out
from pawl_core._store.registry import Line
from pawl_learner._importing import imported
from pawl_learner._packing import tree_size
from pawl_learner._private import PrivacyFilter
from pawl_learner._reading import Vocabulary, read_step
from pawl_learner._recipe import EARLIER_TURN_SHARES, start_of_loop
from pawl_learner._samples import Sample, UnlearnableError, WithheldError

# Interactions that one turn may reach back over, where a client runs tool after tool.
_MAX_TURN_LENGTH = 16
# Each trained token costs a row of logits as wide as the vocabulary.
_MAX_PROSE_TOKENS = 1024
_LEAST_TRUST = 1e-6


@dataclass(frozen=True)
class Rated:
    id: str
    # Those that count.
    opinions: list[Opinion]
    # In the most believed of its raters.
    trust: float
    samples: list[Sample]


class TurnReader:
    def __init__(self, config: Config, store: Store, line: Line, vocabulary: Vocabulary) -> None:
        self._store = store
        self._vocabulary = vocabulary
        self._base_model = config.engine.model
        self._privacy = PrivacyFilter.of(config.privacy)
        self.revision = line.revision or ""
        self.trust = store.raters.trust(line.name)
        self.max_tokens = config.learner.max_sample_tokens
        self._limit = f"learner.max_sample_tokens is {self.max_tokens}"
        # The interactions that another base model answered.
        self.imported: set[str] = set()

    def leave_out(self, tokens: int) -> None:
        """Samples of about this size or more do not fit in memory."""
        self.max_tokens = min(self.max_tokens, tokens * 3 // 4)
        self._limit = f"the learner ran out of memory on {tokens}"

    def read(self, interaction_id: str) -> Rated:
        opinions = self._opinions(interaction_id)
        weights = [max(self.trust.weight(each), _LEAST_TRUST) for each in opinions]
        approval = fmean([each.approval for each in opinions], weights)
        turns = self._turns(interaction_id)
        if (rated_turn := next(turns, None)) is None:
            raise UnlearnableError("it has been erased")
        samples = [self._sample(rated_turn, approval, 1.0)]
        for share, turn in zip(EARLIER_TURN_SHARES, turns, strict=False):
            try:
                samples.append(self._sample(turn, approval, share))
            except UnlearnableError:
                break
        return Rated(interaction_id, opinions, max(weights), samples)

    def _opinions(self, interaction_id: str) -> list[Opinion]:
        if not (opinions := self._store.opinions.of(interaction_id)):
            raise UnlearnableError("its feedback has no rating or score")
        if version := opinions[0].taught_to:
            raise WithheldError(f"it is quarantined, since it was taught to {version}, which was rolled back")
        if not (admitted := self.trust.admitted(opinions)):
            raise WithheldError(self.trust.objection(opinions[0]))
        return admitted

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
            current = self._store.interactions.get(parent) if parent and not self._store.opinions.of(parent) else None
        if turn:
            yield turn

    def _sample(self, turn: list[Interaction], approval: float, weight: float) -> Sample:
        for interaction in turn:
            self._check(interaction)
        steps = [_without_long_prose(self._for_this_model(each, step)) for each in turn for step in each.steps]
        if _size(steps) > self.max_tokens:
            steps = acts(steps)  # A summary shares the turn's rating only where there is room for its long prompt.
        if (size := _size(steps)) > self.max_tokens:
            raise UnlearnableError(f"it has {size} tokens, and {self._limit}")
        sound, faults = [], []
        for step in steps:
            try:
                sound.append((step, read_step(step, self._vocabulary, self._privacy)))
            except UnlearnableError as fault:
                faults.append(fault)
        replies = [reply for _, reply in sound]
        # A broken step explains a thumbs-down. After a thumbs-up, the sound steps are still worth learning.
        if faults and approval <= 0.5:
            replies = start_of_loop(sound)
        if not replies or not acts([step for step, _ in sound]):
            raise faults[0]
        return Sample(tuple(interaction.id for interaction in turn), replies, approval, weight)

    def _check(self, interaction: Interaction) -> None:
        if interaction.status != "completed":
            raise UnlearnableError(f"the reply was not finished ({interaction.status})")
        if interaction.opted_out:
            raise UnlearnableError(why_opted_out(stored=interaction.stored, background=interaction.background))
        if interaction.outage:
            raise UnlearnableError("a tool's server was down")
        if interaction.revision != self.revision:
            raise UnlearnableError("the agent's prompt, tools or sampling defaults have changed since")
        if not all(isinstance(message["content"], str) for step in interaction.steps for message in step.messages):
            raise UnlearnableError("its prompt holds an image or other media, which cannot be trained on yet")

    def _for_this_model(self, interaction: Interaction, step: Step) -> Step:
        if step.base_model != self._base_model:
            self.imported.add(interaction.id)
            return imported(step, self._base_model, self._vocabulary)
        if not step.tokens_are_complete():
            raise UnlearnableError("the engine's token ids or logprobs do not match its own token counts")
        if not self._vocabulary.knows(step.prompt_token_ids + step.token_ids):
            raise UnlearnableError("its token ids are not in this model's vocabulary")
        return step


def _size(steps: list[Step]) -> int:
    return tree_size(step.prompt_token_ids + step.token_ids for step in steps)


def _without_long_prose(step: Step) -> Step:
    return step if step.tool_calls else replace(step, token_ids=step.token_ids[:_MAX_PROSE_TOKENS])
