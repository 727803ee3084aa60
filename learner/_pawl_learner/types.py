"""What the trainer learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor


class UnlearnableError(Exception):
    """A rated interaction cannot be learned from. The message is the reason that the operator reads."""


class WithheldError(UnlearnableError):
    """The reason may pass, so the interaction stays open to replay."""


@dataclass(frozen=True)
class Opening:
    """Where a step that had tools chose between calling one and answering."""

    position: int
    called: bool
    # Whether the other way counts as a valid alternative.
    may_switch: bool = False


@dataclass(frozen=True)
class Slot:
    """What kind of token may stand at one position of free text."""

    kind: Literal["prose", "string", "number"]
    # Never at a text's first token, so that an empty one is no alternative.
    may_end: bool = False


@dataclass(frozen=True)
class Completion:
    """One step's prompt and sampled tokens. Positions index `tokens`, and one that has no role carries no loss."""

    prompt: list[int]
    tokens: list[int]
    # Tags, punctuation and required keys: nothing else would be valid there.
    form: list[int] = field(default_factory=list)
    # Picks from a list (a tool, an enum value, which arguments to give), with the tokens that begin the other picks.
    choices: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Prose and free values, and the token that ends each. That one can be a choice as well.
    wording: dict[int, Slot] = field(default_factory=dict)
    opening: Opening | None = None
    calls: int = 0
    follows_tool: bool = False

    @property
    def sequence(self) -> list[int]:
        return self.prompt + self.tokens

    @property
    def inputs(self) -> list[int]:
        """Nothing is drawn from the last token."""
        return self.sequence[:-1]

    @property
    def trained(self) -> list[int]:
        """The positions that have a role. Secrets and personal details have none."""
        return sorted({*self.form, *self.choices, *self.wording, *([self.opening.position] if self.opening else [])})


class TokenRules(Protocol):
    """What a loss needs to know of the vocabulary."""

    call_opener: int

    def fits(self, token: int, slot: Slot, sampled: int) -> bool:
        """Whether `token` is a valid alternative to `sampled` there."""


class Objective(Protocol):
    @property
    def pace(self) -> float:
        """What the learning rate is multiplied by. Adam steps as far on noise as on signal, so this sets them apart."""

    def loss(self, completions: Sequence[Completion], logits: Sequence[Tensor], rules: TokenRules) -> Tensor:
        """A scalar. `logits` has a [sampled tokens, vocabulary] tensor for each completion."""


@dataclass(frozen=True)
class Sample:
    """The steps of one turn or episode, and what to learn from them."""

    completions: list[Completion]
    objective: Objective
    weight: float = 1.0


def only_picks(turn: Sequence[Completion]) -> bool:
    """Whether it has no free text, but for an answer after its calls."""
    return not any(step.wording for step in [step for step in turn if step.calls] or turn)


@dataclass(frozen=True)
class Example:
    """One turn, from a user's message to the answer, and how well it was liked. `select` makes a sample of it."""

    interactions: tuple[str, ...]
    completions: list[Completion]
    approval: float
    weight: float = 1.0
    # Its one completion is what a step should have been, and not what the agent did.
    corrected: bool = False
    is_replayed: bool = False

    @property
    def has_choices(self) -> bool:
        return any(each.choices for each in self.completions)


@dataclass(frozen=True)
class Batch:
    """The samples of one gradient step."""

    samples: Sequence[Sample]
    # The share of the run that came before it.
    progress: float
