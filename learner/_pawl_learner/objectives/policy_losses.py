"""Losses for one episode. Each gives one value for each sampled token."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

# DART's: an old sample may count for less, and never for more.
MAX_IMPORTANCE_WEIGHT = 1.0

_ZVP_SCALE = 0.1
_MIN_PASS_RATE, _MAX_PASS_RATE = 0.02, 0.98
_ENTROPY_BONUS = 0.01
# The episode's entropy may be from half to twice the running average.
_CORRIDOR = 2


@dataclass(frozen=True)
class Tokens:
    """Logprobs under three policies: the one in training, that one before this batch, and the one that sampled."""

    logprobs: Tensor
    old: Tensor
    behaviour: Tensor
    advantages: Tensor
    # Over the whole vocabulary. Empty unless a loss asks for it.
    entropy: Tensor

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old).exp()


class Loss(Protocol):
    def __call__(self, tokens: Tokens, /) -> Tensor: ...


def clipped(tokens: Tokens, *, low: float = 0.2, high: float = 0.2) -> Tensor:
    """PPO's."""
    ratio, advantages = tokens.ratio, tokens.advantages
    return -torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(tokens: Tokens, *, cap: float = 6) -> Tensor:
    """Caps a token's weight, where clipping would drop its gradient."""
    return -tokens.ratio.clamp(max=cap).detach() * tokens.advantages * tokens.logprobs


def nft(tokens: Tokens, *, pass_rate: float) -> Tensor:
    """Likelihood of a success, and of a failure under the policy that is left when successes are taken out."""
    p = min(max(pass_rate, _MIN_PASS_RATE), _MAX_PASS_RATE)
    negative = (1 - p * tokens.ratio) / (1 - p)
    # A floor of 1, which the gradient passes straight through.
    negative = negative + (1 - negative).clamp(min=0).detach()
    return -(1 - p) * torch.where(tokens.advantages > 0, tokens.ratio, negative).log()


def shaped_by_entropy(tokens: Tokens, *, loss: Loss, passed: bool) -> Tensor:
    """RL-ZVP, for a group of equal rewards: doubt that came good is rewarded, and certainty that failed is blamed."""
    entropy = tokens.entropy.detach()
    return loss(replace(tokens, advantages=_ZVP_SCALE * (entropy if passed else entropy - entropy.max())))


def importance_weighted(tokens: Tokens, *, loss: Loss) -> Tensor:
    """AReaL's decoupled loss: `loss` keeps near the old policy, and this corrects for the one that sampled."""
    return (tokens.old - tokens.behaviour).exp().clamp(max=MAX_IMPORTANCE_WEIGHT) * loss(tokens)


def entropy_controlled(tokens: Tokens, *, loss: Loss, average: float, strictness: float) -> Tensor:
    """EPO: a bonus for entropy over all steps, less a penalty for leaving a corridor around its running average."""
    entropy = tokens.entropy.mean()
    strayed = (entropy - average * _CORRIDOR).relu() + (average / _CORRIDOR - entropy).relu()
    return loss(tokens) - _ENTROPY_BONUS * (entropy - strictness * strayed)
