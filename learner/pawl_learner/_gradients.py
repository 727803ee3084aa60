"""The gradient of the loss over some samples, in one process."""

from collections.abc import Sequence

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
        loss = _loss(policy, pack, noise)
        # Not into `.grad`, where a pass that runs out of memory would leave part of its gradient behind.
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, weights, materialize_grads=True))

    total, gradient = 0.0, torch.zeros(sum(weight.numel() for weight in weights), device=policy.device)
    for loss, part in in_packs(policy, samples, of_pack):
        total += loss
        gradient += part
    return total, gradient


def _loss(policy: Policy, pack: Sequence[Sample], noise: float) -> Tensor:
    """The logits, its largest tensor, are freed on return. The backward pass does not need them."""
    episodes, rated = [each for each in pack if each.credit], [each for each in pack if not each.credit]
    logits = policy.logits(replies_of(episodes + rated))
    lengths = [sum(len(reply.tokens) for reply in replies_of(kind)) for kind in (episodes, rated)]
    # The backward pass of a split makes a copy.
    episode_logits, rated_logits = logits.split(lengths) if episodes and rated else (logits, logits)
    losses = episode_losses(episodes, episode_logits) if episodes else []
    if rated:
        scores = score(rated, rated_logits.log_softmax(-1), policy.vocabulary)
        losses += [thumb_loss(each, sample, noise) for each, sample in zip(scores, rated, strict=True)]
    return torch.stack(losses).sum()


def pieces(policy: Policy, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each of the adapter's weights, with its part of such a vector."""
    weights = list(policy.weights.values())
    parts = vector.split([weight.numel() for weight in weights])
    return [(weight, part.view_as(weight)) for weight, part in zip(weights, parts, strict=True)]
