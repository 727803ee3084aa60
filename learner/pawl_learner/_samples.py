"""What the trainer learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pawl_learner._practice.losses import Loss


class UnlearnableError(Exception):
    """A rated interaction cannot be learned from. The message is the reason that the operator reads."""


class WithheldError(UnlearnableError):
    """The reason may pass, so the interaction stays open to replay."""


@dataclass(frozen=True)
class Opening:
    """Where a step that had tools chose between calling one and answering."""

    position: int
    called: bool
    # Whether the other way counts as a valid alternative. If not, the opening is reinforced like form.
    may_switch: bool = False


@dataclass(frozen=True)
class Reply:
    """One step's sampled tokens, sorted by the part that they play. Positions index `tokens`."""

    prompt: list[int]
    tokens: list[int]
    # Tags, punctuation, keys and the end of the turn: right whatever the thumb.
    form: list[int] = field(default_factory=list)
    # A pick from a list (a tool, an enum value, a further call), with the tokens that begin the other picks.
    choices: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Prose and free values. Their alternatives come from the base model, and only a disliked reply needs them.
    wording: dict[int, tuple[int, ...]] = field(default_factory=dict)
    opening: Opening | None = None
    calls: int = 0
    follows_tool: bool = False
    # Secrets and personal details, which play no part.
    private: frozenset[int] = frozenset()

    @property
    def sequence(self) -> list[int]:
        return self.prompt + self.tokens

    @property
    def inputs(self) -> list[int]:
        """Nothing is drawn from the last token."""
        return self.sequence[:-1]

    @cached_property
    def endings(self) -> dict[int, int]:
        """For each token of wording, the token that ends its stretch: a stop, a closing quote or a tag."""
        endings, ending = {}, None
        for position, token in reversed(list(enumerate(self.tokens))):
            if position in self.private:
                continue
            if position not in self.wording:
                ending = token
            elif ending not in (None, token):
                endings[position] = ending
        return endings


@dataclass(frozen=True)
class Credit:
    """What a practice episode has in place of a thumb. Each list has one number for each sampled token."""

    loss: Loss
    advantages: list[float]
    # Logprobs under the policy that sampled it, and under the one before this batch, if that is not the present one.
    behaviour: list[float]
    old: list[float] | None = None
    needs_entropy: bool = False


@dataclass(frozen=True)
class Rehearsed:
    """What a rehearsed answer has in place of a thumb: the base model's likeliest tokens at each sampled one."""

    tokens: list[list[int]]
    logprobs: list[list[float]]


@dataclass(frozen=True)
class Pair:
    """The reply that a correction replaces."""

    # From where the two part, after so many tokens.
    rejected: Reply
    shared: int
    # The whole of it, unless it is broken.
    original: Reply | None = None
    # log p(correction) - log p(rejected) as the run began.
    reference: float = 0.0


@dataclass(frozen=True)
class Sample:
    """One turn of an agent, from a user's message to the answer, and how well it was liked. Or a whole episode."""

    interactions: tuple[str, ...]
    replies: list[Reply]
    approval: float
    weight: float = 1.0
    credit: Credit | None = None
    # The chance that its thumb is wrong, where that is not `learner.rating_noise`.
    noise: float | None = None
    # Whether a thumbs-down also lifts the alternatives to choices that the model is sure of.
    explores: bool = False
    rehearsed: Rehearsed | None = None
    # Its one reply is what a step should have been.
    amended: bool = False
    pair: Pair | None = None

    @property
    def computed(self) -> list[Reply]:
        """All that a pass has to compute for it."""
        return [*self.replies, self.pair.rejected] if self.pair else self.replies

    @property
    def has_choices(self) -> bool:
        return any(reply.choices for reply in self.replies)


@dataclass(frozen=True)
class Batch:
    """The samples of one gradient step."""

    samples: Sequence[Sample]
    # The share of the run that came before it.
    progress: float
