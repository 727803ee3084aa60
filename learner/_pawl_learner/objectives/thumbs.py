"""The loss for a thumb: stay valid, and follow the thumb. `docs/learning.md` works through an example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from _pawl_learner.objectives.decisions import alternatives_present, decisions_in
from _pawl_learner.types import Completion, Example, RatingQuality, TokenRules, only_picks

# A thumb on listed choices is predicted at this temperature, and replies are served at 1. So what is served is surer
# than the prediction, and a choice that is already likely still has something to learn from an up.
TEMPERATURE = 2.0
# A step's free text is scaled down until its entropy is at most this many nats. A long text has many right wordings,
# so the chance of one of them says little.
MAX_ENTROPY = 2.0
# Text that follows a call gets this share of that, since the thumb is more likely to be about the call.
CLOSING_TEXT_SHARE = 0.25
# This share of what a thumbs-down takes from a listed option goes evenly to the others, and the rest by their chances.
# So an option that the model has written off still gets tried.
EVEN_SHARE = 0.2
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
    # The weights have learned from it before.
    is_replayed: bool = False

    @property
    def lr_scale(self) -> float:
        """1 for an agent that is right half the time. Where it is nearly always wrong or right, a thumb says less."""
        return 2 * math.sqrt(self.accuracy * (1 - self.accuracy))

    def loss(self, completions: Sequence[Completion], logits: Sequence[Tensor], rules: TokenRules) -> Tensor:
        # Scalars, summed over the turn's steps. Each is a log probability: that the reply is well formed, and, given
        # that, of its free text, of its choices, and of its choices at `TEMPERATURE`.
        log_valid = log_worded = log_chosen = log_tempered = torch.zeros((), dtype=torch.float64)
        has_called = False
        for completion, rows in zip(completions, logits, strict=True):
            decisions = decisions_in(completion, rows, rules)
            wording = decisions.wording.log_softmax(1)
            entropy = -(wording.exp() * wording).sum().item()
            limit = MAX_ENTROPY * (CLOSING_TEXT_SHARE if has_called and not completion.calls else 1)
            scale = limit / max(entropy, limit)
            log_valid = log_valid + decisions.log_valid_form + scale * decisions.wording.logsumexp(1).sum()
            log_worded = log_worded + scale * wording[:, 0].sum()
            log_chosen = log_chosen + decisions.choices.log_softmax(1)[:, 0].sum()
            log_tempered = log_tempered + _log_picked(decisions.choices, (1 - self.approval) * EVEN_SHARE)
            has_called |= bool(completion.calls)
        if only_picks(completions):
            closing = self._free_text_loss(log_worded, log_valid=0)
            return -log_valid + self._choice_loss(log_tempered + log_worded.detach()) + closing
        return self._free_text_loss(log_chosen + log_worded, log_valid)

    def _choice_loss(self, log_belief: Tensor) -> Tensor:
        """Binary cross-entropy between the probability of the choices and the chance that they were right.

        With few options, one that is disliked can be ruled out, however sure the model was of it.
        """
        if log_belief == 0:  # No other valid reply, so the thumb has nothing to be about.
            return torch.zeros_like(log_belief)
        log_doubt = (-log_belief.expm1()).log()
        right = self.chance_right((log_belief - log_doubt).item())
        return -right * log_belief - (1 - right) * log_doubt

    def _free_text_loss(self, log_chance: Tensor, log_valid: Tensor | float) -> Tensor:
        """Weighted likelihood for an up, and a weighted penalty on likelihood for a down.

        Free text has endless wrong options, and ruling out each that is tried would end in nonsense. So a down weighs
        only as much as its reply is likely, and falls only on what the model is in doubt about.
        """
        log_odds = (log_chance - (-log_chance.expm1()).log()).item()
        liked = self.approval * replace(self, approval=1).chance_right(log_odds)
        disliked = 0 if self.is_replayed else (1 - self.approval) * log_chance.exp().item()
        return (disliked - liked) * log_chance - (disliked + liked) * log_valid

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
    return Thumb(example.approval, quality.noise, quality.accuracy, example.is_replayed)


def _log_picked(choices: Tensor, even_share: float) -> Tensor:
    """The log probability of all the sampled options, as a scalar. `choices` is [choices, 1 + alternatives]."""
    present, scores = alternatives_present(choices), choices / TEMPERATURE
    others = scores[:, 1:].logsumexp(1)
    evenly = (scores[:, 1:] * present).sum(1) / present.sum(1).clamp(min=1)
    return logsigmoid(scores[:, 0] - _with_gradient_of(others, others.lerp(evenly, even_share))).sum()


def _with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


def accuracy_from(approvals: Sequence[float], noise: float) -> float:
    """Estimates the share of right replies from noisy thumbs. Laplace smoothing keeps it off 0 and 1."""
    right = (sum(approvals) - noise * len(approvals)) / (1 - 2 * noise)
    return (min(max(right, 0), len(approvals)) + 1) / (len(approvals) + 2)
