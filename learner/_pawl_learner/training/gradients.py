"""The gradient of the loss over some samples, in one process."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from _pawl_learner.model.microbatches import in_packs
from _pawl_learner.model.policy import Policy
from _pawl_learner.types import Sample


def summed_gradient(policy: Policy, samples: Sequence[Sample]) -> tuple[float, Tensor]:
    """The sum of the samples' losses, and its gradient as one flat vector, [adapter parameters]."""
    weights = list(policy.weights.values())

    def of_pack(pack: list[Sample]) -> tuple[float, Tensor]:
        loss = _loss(policy, pack)
        # Not into `.grad`, where a pass that runs out of memory would leave part of its gradient behind.
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, weights, materialize_grads=True))

    total, gradient = 0.0, torch.zeros(sum(weight.numel() for weight in weights), device=policy.device)
    # In order of their prompts, so that a pack shares as much as it can.
    for loss, part in in_packs(policy, sorted(samples, key=lambda each: each.completions[0].prompt), of_pack):
        total += loss
        gradient += part
    return total, gradient


def _loss(policy: Policy, pack: Sequence[Sample]) -> Tensor:
    """The weighted sum of the samples' losses. The logits are freed on return: the backward pass does not need them."""
    logits = iter(policy.logits_of_each([each for sample in pack for each in sample.completions]))

    def of_sample(sample: Sample) -> Tensor:
        loss = sample.objective.loss(sample.completions, [next(logits) for _ in sample.completions], policy.vocabulary)
        # Some objectives work on the CPU, and some on the model's device.
        return sample.weight * loss.cpu().double()

    return torch.stack(list(map(of_sample, pack))).sum()


def pieces(policy: Policy, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each of the adapter's weights, with its part of a flat vector, [adapter parameters]."""
    weights = list(policy.weights.values())
    parts = vector.split([weight.numel() for weight in weights])
    return [(weight, part.view_as(weight)) for weight, part in zip(weights, parts, strict=True)]
