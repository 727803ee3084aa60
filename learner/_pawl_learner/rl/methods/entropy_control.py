"""EPO: a bonus for an episode's mean entropy, less a penalty for leaving a corridor around its running average."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor

from _pawl_learner.objectives.policy_gradient import PolicyGradient
from _pawl_learner.objectives.policy_losses import LossInputs, TokenLoss
from _pawl_learner.rl import Group, Recipe, RlState
from _pawl_learner.types import Sample

_DECAY = 0.9
_BONUS = 0.01
# An episode's entropy may be from half to twice the running average.
_CORRIDOR = 2


def apply(recipe: Recipe, state: RlState) -> Recipe:
    def control(samples: list[Sample], groups: Sequence[Group], final: Recipe) -> list[Sample]:
        # At temperature 1, the mean negative logprob of the sampled tokens estimates the entropy.
        entropy = fmean(-fmean(each.behaviour_logprobs) for group in groups for each in group)
        average = state.persistent.get("entropy")
        state.persistent["entropy"] = _DECAY * (entropy if average is None else average) + (1 - _DECAY) * entropy
        return list(map(with_bonus, samples))

    def with_bonus(sample: Sample) -> Sample:
        if not isinstance(objective := sample.objective, PolicyGradient):
            return sample
        average, penalty = state.persistent["entropy"], 1 + state.ramp()
        loss = partial(entropy_controlled, loss=objective.token_loss, average=average, penalty=penalty)
        return replace(sample, objective=replace(objective, token_loss=loss, needs_entropy=True))

    return replace(recipe, batch_hooks=(*recipe.batch_hooks, control))


def entropy_controlled(inputs: LossInputs, *, loss: TokenLoss, average: float, penalty: float) -> Tensor:
    entropy = inputs.entropy.mean()
    outside = (entropy - average * _CORRIDOR).relu() + (average / _CORRIDOR - entropy).relu()
    return loss(inputs) - _BONUS * (entropy - penalty * outside)
