"""The loss for a thumb: stay valid, and follow the thumb. `docs/learning.md` works through an example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from _pawl_learner.logits import Logits
from _pawl_learner.objectives.decisions import Decisions, alternatives_present, decisions_in
from _pawl_learner.types import Completion, Example, RatingQuality, TokenRules, only_picks

# The model's belief that a decision is right is read at this temperature, and replies are served at 1. So what is
# served is surer than the belief, and a decision that is already likely still has something to learn from an up.
TEMPERATURE = 2.0
# A step's free text is scaled down until its entropy is at most this many nats. A long text has many right wordings,
# so the chance of one of them says little.
MAX_ENTROPY = 2.0
# Text that follows a call gets this share of that, since the thumb is more likely to be about the call.
CLOSING_TEXT_SHARE = 0.25
# This share of what a thumbs-down takes from a listed option goes evenly to the others, and the rest by their chances.
# So an option that the model has written off still gets tried.
EVEN_SHARE = 0.2
# After a rule has changed, the right option is likely to be one that the model has learned to avoid.
EVEN_SHARE_AFTER_A_CHANGE = 0.75
# An option that was lately tried n times gets a further share of k / (k + n), where k is this.
_FEW_TRIES = 8
# The rest always follows the model's own second guess.
_MAX_EXPLORED = 0.9
# With few options, a step cannot wander into nonsense as it can in free text, so it may be this many times as large.
_PICKS_RATE = 2
# However sure the model is, thumbs can contradict it.
_MAX_LOG_ODDS = math.log(49)


@dataclass(frozen=True)
class Thumb:
    # 1 for an up and 0 for a down. A score in between is a mix of both.
    approval: float
    # The share of thumbs taken to be wrong.
    noise: float
    # The share of the agent's recent replies that were right.
    accuracy: float = 0.5
    # For each step, by position: the chance that the decision there was right. One that is not given was.
    chances_right: Sequence[dict[int, float]] = ()
    even_share: float = EVEN_SHARE
    # For each step, by position: how often each listed alternative was lately tried. One that is not given often was.
    tries: Sequence[dict[int, list[int]]] = ()
    # The multiple of the learning rate for an agent that is right half the time.
    rate: float = 1.0

    @property
    def lr_scale(self) -> float:
        """Where the agent is nearly always wrong or right, a thumb says less."""
        return self.rate * 2 * math.sqrt(self.accuracy * (1 - self.accuracy))

    def loss(self, completions: Sequence[Completion], logits: Sequence[Logits], rules: TokenRules) -> Tensor:
        # Scalars, summed over the turn's steps. The log probabilities are that the reply is well formed and, given
        # that, of its free text, and of its choices at `TEMPERATURE`.
        log_valid = log_worded = log_picked = choices_loss = wording_loss = torch.zeros((), dtype=torch.float64)
        has_called = False
        for step, (completion, rows) in enumerate(zip(completions, logits, strict=True)):
            decisions = decisions_in(completion, rows, rules)
            wording = decisions.wording.log_softmax(1)
            entropy = -(wording.exp() * wording).sum().item()
            limit = MAX_ENTROPY * (CLOSING_TEXT_SHARE if has_called and not completion.calls else 1)
            scale = limit / max(entropy, limit)
            log_valid = log_valid + decisions.log_valid_form + scale * decisions.wording.logsumexp(1).sum()
            log_worded = log_worded + scale * wording[:, 0].sum()
            log_picked = log_picked + _log_picked(decisions.choices, self._explored(step, decisions))
            choices_loss = choices_loss + self._decision_loss(step, decisions.choices, decisions.choice_positions)
            wording_loss = wording_loss + scale * self._decision_loss(step, decisions.wording, decisions.word_positions)
            has_called |= bool(completion.calls)
        if only_picks(completions):
            choices_loss = self._elimination_loss(log_picked + log_worded.detach())
        return choices_loss + wording_loss - log_valid

    def _explored(self, step: int, decisions: Decisions) -> Tensor:
        """[choices, alternatives]: the share of a thumbs-down that each option gets whatever its chance."""
        present = alternatives_present(decisions.choices).double()
        shares = self.even_share * present / present.sum(1, keepdim=True).clamp(min=1)
        for row, position in enumerate(decisions.choice_positions):
            tries = shares.new_tensor(self.tries[step].get(position, []) if self.tries else [])
            shares[row, : len(tries)] += present[row, : len(tries)] * _FEW_TRIES / (_FEW_TRIES + tries)
        return (1 - self.approval) * shares / (shares.sum(1, keepdim=True) / _MAX_EXPLORED).clamp(min=1)

    def _decision_loss(self, step: int, rows: Tensor, positions: Sequence[int]) -> Tensor:
        """Binary cross-entropy between the belief in each decision and the chance that it was right.

        `rows` is [decisions, 1 + alternatives]. An up only raises a belief and a down only lowers one, and neither
        goes past that chance. So replaying a down cannot drive free text to nonsense.
        """
        chances = [self.chances_right[step].get(at, 1) if self.chances_right else 1 for at in positions]
        has_alternatives = alternatives_present(rows).any(1)
        rows, targets = rows[has_alternatives], rows.new_tensor(chances)[has_alternatives]
        log_odds = (rows[:, 0] - rows[:, 1:].logsumexp(1)) / TEMPERATURE
        weights = torch.where(log_odds.detach().sigmoid() <= targets, self.approval, 1 - self.approval)
        return binary_cross_entropy_with_logits(log_odds, targets, weights.double(), reduction="sum")

    def _elimination_loss(self, log_belief: Tensor) -> Tensor:
        """Binary cross-entropy between the belief in all of a reply's choices and the chance that they were right.

        With few options, one that is disliked can be ruled out, however sure the model was of it.
        """
        if log_belief == 0:  # No other valid reply, so the thumb has nothing to be about.
            return torch.zeros_like(log_belief)
        log_disbelief = (-log_belief.expm1()).log()
        right = self.chance_right((log_belief - log_disbelief).item())
        return -right * log_belief - (1 - right) * log_disbelief

    def chance_right(self, log_odds: float) -> float:
        """The posterior probability that the reply was right, given the thumb.

        The prior's log odds are half way between the model's own, `log_odds`, and those of the agent's accuracy.
        """
        own = min(max(log_odds, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
        odds = math.sqrt(math.exp(own) * self.accuracy / (1 - self.accuracy))
        if_up = odds * (1 - self.noise) / (odds * (1 - self.noise) + self.noise)
        if_down = odds * self.noise / (odds * self.noise + 1 - self.noise)
        return self.approval * if_up + (1 - self.approval) * if_down


def objective_for(example: Example, quality: RatingQuality) -> Thumb:
    even_share = EVEN_SHARE_AFTER_A_CHANGE if quality.rule_is_new else EVEN_SHARE
    rate = _PICKS_RATE if quality.larger_steps else 1
    chances, tries = example.chances_right, example.tries
    return Thumb(example.approval, quality.noise, quality.accuracy, chances, even_share, tries, rate)


def _log_picked(choices: Tensor, explored: Tensor) -> Tensor:
    """The log probability of all the sampled options, as a scalar. `choices` is [choices, 1 + alternatives]."""
    scores = choices / TEMPERATURE
    others = scores[:, 1:].logsumexp(1)
    exploring = (1 - explored.sum(1)) * others + (explored * scores[:, 1:]).sum(1)
    return logsigmoid(scores[:, 0] - _with_gradient_of(others, exploring)).sum()


def _with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


def accuracy_from(approvals: Sequence[float], noise: float) -> float:
    """Estimates the share of right replies from noisy thumbs. Laplace smoothing keeps it off 0 and 1."""
    right = (sum(approvals) - noise * len(approvals)) / (1 - 2 * noise)
    return (min(max(right, 0), len(approvals)) + 1) / (len(approvals) + 2)
