"""The gradient of the loss over some samples, in one process."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from pawl_learner._batching import in_packs
from pawl_learner._loss import thumb_loss
from pawl_learner._policy import Policy
from pawl_learner._practice.scoring import episode_losses
from pawl_learner._samples import Sample
from pawl_learner._scoring import replies_of, score


def summed_gradient(policy: Policy, samples: Sequence[Sample], noise: float) -> tuple[float, Tensor]:
    """The sum of the samples' losses, and its gradient as one vector over the adapter's weights."""
    weights = list(policy.weights.values())

    def of_pack(pack: list[Sample]) -> tuple[float, Tensor]:
        logits = policy.logits(replies_of(pack))
        if pack[0].credit:
            losses = episode_losses(pack, logits)
        else:
            scores = score(pack, logits.log_softmax(-1), policy.vocabulary)
            losses = [thumb_loss(each, sample, noise) for each, sample in zip(scores, pack, strict=True)]
        del logits  # The backward pass does not need them, and they are its largest tensor.
        loss = torch.stack(losses).sum()
        # Not into `.grad`, where a pass that runs out of memory would leave part of its gradient behind.
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, weights, materialize_grads=True))

    total, gradient = 0.0, torch.zeros(sum(weight.numel() for weight in weights), device=policy.device)
    for _, of_one_kind in groupby(samples, lambda sample: sample.credit is None):
        for loss, part in in_packs(policy, list(of_one_kind), of_pack):
            total += loss
            gradient += part
    return total, gradient


def pieces(policy: Policy, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each of the adapter's weights, with its part of such a vector."""
    weights = list(policy.weights.values())
    parts = vector.split([weight.numel() for weight in weights])
    return [(weight, part.view_as(weight)) for weight, part in zip(weights, parts, strict=True)]
