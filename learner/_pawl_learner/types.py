"""The learner's data types. Feedback becomes an `Example`, and then a `Sample`, which a `Batch` holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, Protocol

from torch import Tensor

from _pawl_core import Step
from _pawl_learner.logits import Logits


class UnlearnableError(Exception):
    """A rated interaction cannot be learned from. The message is the reason that the operator reads."""


class WithheldError(UnlearnableError):
    """It cannot be learned from for now, as when its rater is blocked. A later run may still replay it."""


@dataclass(frozen=True)
class Opening:
    """The token at which a step that had tools chose between calling one and answering."""

    position: int
    called: bool
    # Whether a thumbs-down may move probability from calling to answering, or the reverse.
    may_switch: bool = False


@dataclass(frozen=True)
class Slot:
    """What kind of token may stand at one position of free text."""

    kind: Literal["prose", "string", "number"]
    # Whether the text could end here. Never at its first token, so that an empty text is no alternative.
    may_end: bool = False
    # The markup that ends a value which is not JSON.
    closer: str = ""


class Mismatch(Enum):
    """A way in which a choice departs from the user's words, where an alternative would have kept to them."""

    UNMENTIONED = "it gives an optional argument that the user did not mention"
    OMITTED = "it leaves out an argument that the user mentioned"
    OTHER_OPTION = "it picks an option that the user did not mention, and they mentioned another"


@dataclass(frozen=True)
class Completion:
    """One step's prompt and sampled tokens, with the role of each sampled token: form, choice or wording.

    A thought counts as part of the prompt, since a thumb is about the answer and the calls.
    A position is an index into `tokens`. A position that has no role is masked from the loss.
    """

    prompt: list[int]
    tokens: list[int]
    # Tags, punctuation and required keys: nothing else would be valid there.
    form: list[int] = field(default_factory=list)
    # Picks from a list (a tool, an enum value, which arguments to give), with the tokens that begin the other picks.
    choices: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Prose and free values, and the token that ends each. That one can be a choice as well.
    wording: dict[int, Slot] = field(default_factory=dict)
    opening: Opening | None = None
    # The choices that cannot be what is wrong: a required key, where an optional one could have come first.
    blameless: frozenset[int] = frozenset()
    # The choices that depart from the user's words.
    mismatches: dict[int, Mismatch] = field(default_factory=dict)
    # For each argument that a critical comment names, or else each tool: the positions at which it was decided.
    criticised: Sequence[frozenset[int]] = ()
    # The number of tool calls that it makes.
    calls: int = 0
    # Whether the prompt ends in a tool's result.
    follows_tool: bool = False
    # Of each token when it was sampled. A reply that this model did not sample has none.
    logprobs: list[float] = field(default_factory=list)
    # By position: other tokens that a teacher might have written there, each with its probability.
    soft_targets: dict[int, dict[int, float]] = field(default_factory=dict)

    @property
    def sequence(self) -> list[int]:
        return self.prompt + self.tokens

    @property
    def inputs(self) -> list[int]:
        """The model's input: all but the last token, which predicts nothing."""
        return self.sequence[:-1]

    @property
    def trained(self) -> list[int]:
        """The positions that have a role. Secrets and personal details have none."""
        return sorted({*self.form, *self.choices, *self.wording, *([self.opening.position] if self.opening else [])})


class TokenRules(Protocol):
    """What a loss needs to know of the vocabulary."""

    # The first token in which a tool call differs from an answer.
    call_opener: int

    def fits(self, token: int, slot: Slot, sampled: int) -> bool:
        """Whether `token` is a valid alternative to `sampled` in such a slot."""


class Objective(Protocol):
    """A loss function, with whatever it needs to know of one sample."""

    @property
    def lr_scale(self) -> float:
        """A factor on the learning rate. Adam rescales a weak gradient, so a loss weight would not slow it.

        The largest in a batch applies to its whole step.
        """

    def loss(self, completions: Sequence[Completion], logits: Sequence[Logits], rules: TokenRules) -> Tensor:
        """A scalar. `logits` has each completion's."""


@dataclass(frozen=True)
class Sample:
    """The steps of one turn or episode, and what to learn from them."""

    completions: list[Completion]
    objective: Objective
    weight: float = 1.0


def only_picks(turn: Sequence[Completion]) -> bool:
    """Whether a turn only picks from lists. The answer that follows its tool calls may be free text."""
    return not any(step.wording for step in [step for step in turn if step.calls] or turn)


@dataclass(frozen=True)
class Example:
    """One turn, from a user's message to the answer, and how well it was liked."""

    interactions: tuple[str, ...]
    completions: list[Completion]
    # 1 for a thumbs-up and 0 for a thumbs-down. Scores and several raters give values in between.
    approval: float
    weight: float = 1.0
    # Its one completion is what a step should have been, and not what the agent did.
    corrected: bool = False
    # The step that was corrected, with its own approval. It is not trained on, and is evidence for `samples/blame.py`.
    replaced: "Example | None" = None
    # A teacher wrote it. If it was disliked, the student had learned it before that.
    from_teacher: bool = False
    # For each step, by position: the chance that the decision there was right. See `samples/blame.py`.
    chances_right: Sequence[dict[int, float]] = ()
    # For each step, by position: how often each alternative to a choice was lately picked. See `samples/tries.py`.
    tries: Sequence[dict[int, list[int]]] = ()
    # Thoughts that were sampled to lead to its replies, and are learned with them. A logged thought never is.
    thoughts: Sequence[Completion] = ()
    # Its first step as it was rated or corrected, if the model thinks there. See `evaluation/behaviour.py`.
    thinking_step: Step | None = None
    # In a preference, this many of the last completions are the rejected turn's, and `approval` means nothing.
    rejected: int = 0

    @property
    def has_choices(self) -> bool:
        return any(each.choices for each in self.completions)


@dataclass(frozen=True)
class RatingQuality:
    """What is known of an agent's ratings as a whole."""

    # The share of thumbs that are taken to be wrong.
    noise: float = 0.0
    # The share of the agent's recent replies that were right.
    accuracy: float = 0.5
    # Whether what is right has only just changed.
    rule_is_new: bool = False
    # Whether thumbs may take larger steps, as they do where most are on replies that only pick from lists.
    larger_steps: bool = False


@dataclass(frozen=True)
class Batch:
    """The samples of one gradient step."""

    samples: Sequence[Sample]
    # From 0 to 1: how much of the run came before it. The learning rate decays with this.
    progress: float
