"""Policy-gradient losses for one episode. Each returns a [sampled tokens] tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# As in DART, a stale token may count for less than a fresh one, and never for more.
MAX_IMPORTANCE_WEIGHT = 1.0

_ZVP_SCALE = 0.1
_MIN_PASS_RATE, _MAX_PASS_RATE = 0.02, 0.98


@dataclass(frozen=True)
class LossInputs:
    """Each tensor is [sampled tokens]."""

    # Under the policy in training, under that policy before this batch, and under the one that sampled.
    logprobs: Tensor
    old_logprobs: Tensor
    behaviour_logprobs: Tensor
    advantages: Tensor
    # The entropy over the whole vocabulary. It is empty unless the objective has `needs_entropy`.
    entropy: Tensor

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).exp()


TokenLoss = Callable[[LossInputs], Tensor]


def clipped(inputs: LossInputs, *, low: float = 0.2, high: float = 0.2) -> Tensor:
    """PPO's clipped surrogate loss."""
    ratio, advantages = inputs.ratio, inputs.advantages
    return -torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(inputs: LossInputs, *, cap: float = 6) -> Tensor:
    """CISPO caps a token's importance ratio, where clipping would drop its gradient."""
    return -inputs.ratio.clamp(max=cap).detach() * inputs.advantages * inputs.logprobs


def nft(inputs: LossInputs, *, pass_rate: float) -> Tensor:
    """NFT fits passes with the policy, and failures with the implicit policy that is left without the passes."""
    p = min(max(pass_rate, _MIN_PASS_RATE), _MAX_PASS_RATE)
    negative = (1 - p * inputs.ratio) / (1 - p)
    # This is a floor of 1, with a straight-through gradient.
    negative = negative + (1 - negative).clamp(min=0).detach()
    return -(1 - p) * torch.where(inputs.advantages > 0, inputs.ratio, negative).log()


def shaped_by_entropy(inputs: LossInputs, *, loss: TokenLoss, passed: bool) -> Tensor:
    """RL-ZVP, for equal rewards: it favours a pass's uncertain tokens, and penalises a failure's confident ones."""
    entropy = inputs.entropy.detach()
    return loss(replace(inputs, advantages=_ZVP_SCALE * (entropy if passed else entropy - entropy.max())))


def importance_weighted(inputs: LossInputs, *, loss: TokenLoss) -> Tensor:
    """AReaL's decoupled loss: `loss` stays near the old policy, and this weight corrects for the one that sampled."""
    return (inputs.old_logprobs - inputs.behaviour_logprobs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT) * loss(inputs)
