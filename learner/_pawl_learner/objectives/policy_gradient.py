"""The objective of a practice episode. `policy_losses.py` has the losses that it can apply."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from _pawl_learner.objectives.likelihood import token_logprobs
from _pawl_learner.objectives.policy_losses import Loss, Tokens
from _pawl_learner.types import Completion, TokenRules


@dataclass(frozen=True)
class PolicyGradient:
    """Each list has one number for each sampled token of the episode."""

    token_loss: Loss
    advantages: list[float]
    # Logprobs under the policy that sampled it, and under the one before this batch, if that is not the present one.
    behaviour: list[float]
    old: list[float] | None = None
    needs_entropy: bool = False
    # With no likelihood to hold it, a policy gradient at the full rate settles on one answer within a few steps.
    pace = 1 / 16

    def loss(self, completions: Sequence[Completion], logits: Sequence[Tensor], rules: TokenRules) -> Tensor:
        logprobs = torch.cat(list(map(token_logprobs, completions, logits)))
        old = logprobs.detach() if self.old is None else logprobs.new_tensor(self.old)
        entropy = logprobs.new_empty(0)
        if self.needs_entropy:
            # Here, since importing TRL takes seconds and most learners never need it.
            from trl.trainer.utils import entropy_from_logits

            entropy = torch.cat(list(map(entropy_from_logits, logits)))
        behaviour, advantages = logprobs.new_tensor(self.behaviour), logprobs.new_tensor(self.advantages)
        return self.token_loss(Tokens(logprobs, old, behaviour, advantages, entropy)).sum()
