"""The gradient of the loss over some samples, in one process."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from pawl_learner._batching import in_packs
from pawl_learner._loss import thumb_loss
from pawl_learner._monitor import divergence
from pawl_learner._policy import Policy
from pawl_learner._practice.scoring import episode_losses
from pawl_learner._preference import dpo_loss, margin
from pawl_learner._samples import Sample
from pawl_learner._scoring import score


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

    def thumb_losses(rated: Sequence[Sample], logits: Tensor) -> list[Tensor]:
        scores = score(rated, logits.log_softmax(-1), policy.vocabulary)
        return [thumb_loss(each, sample, noise) for each, sample in zip(scores, rated, strict=True)]

    def pair_losses(amended: Sequence[Sample], logits: Tensor) -> list[Tensor]:
        """RPO."""
        rows = logits.log_softmax(-1).split([len(reply.tokens) for each in amended for reply in each.computed])
        return [
            thumb_loss(score([sample], preferred, policy.vocabulary)[0], sample, noise)
            + sample.weight * dpo_loss(margin(sample, preferred, rejected), sample.pair.reference).cpu()
            for sample, preferred, rejected in zip(amended, rows[::2], rows[1::2], strict=True)
            if sample.pair
        ]

    kinds: dict[Callable[[Sequence[Sample], Tensor], list[Tensor]], list[Sample]] = defaultdict(list)
    for each in pack:
        rated = pair_losses if each.pair else thumb_losses
        kinds[episode_losses if each.credit else rehearsal_losses if each.rehearsed else rated].append(each)
    logits = policy.logits([reply for samples in kinds.values() for each in samples for reply in each.computed])
    lengths = [sum(len(reply.tokens) for each in samples for reply in each.computed) for samples in kinds.values()]
    # The backward pass of a split makes a copy.
    parts = zip(kinds.items(), logits.split(lengths) if len(kinds) > 1 else [logits], strict=True)
    # A thumb's loss is worked out on the CPU, and an episode's on the model's device.
    return torch.stack([loss.cpu() for (losses, samples), part in parts for loss in losses(samples, part)]).sum()


def rehearsal_losses(samples: Sequence[Sample], logits: Tensor) -> list[Tensor]:
    """KL(base || policy), which has no gradient while the two agree."""
    answers = [(sample.weight, sample.rehearsed) for sample in samples if sample.rehearsed]
    by_sample = logits.log_softmax(-1).split([len(answer.tokens) for _, answer in answers])
    losses = []
    for (weight, answer), rows in zip(answers, by_sample, strict=True):
        own = rows.gather(1, torch.tensor(answer.tokens, device=rows.device)).cpu()
        losses.append(weight * divergence(own, torch.tensor(answer.logprobs)).sum().float())
    return losses


def pieces(policy: Policy, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each of the adapter's weights, with its part of such a vector."""
    weights = list(policy.weights.values())
    parts = vector.split([weight.numel() for weight in weights])
    return [(weight, part.view_as(weight)) for weight, part in zip(weights, parts, strict=True)]
