"""From the model's logits to the loss of some episodes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pawl_learner._batching import filled_in
from pawl_learner._policy import Policy
from pawl_learner._practice.losses import Tokens
from pawl_learner._samples import Credit, Sample
from pawl_learner._scoring import replies_of


def episode_losses(samples: Sequence[Sample], logits: Tensor) -> list[Tensor]:
    """`logits` has one row for each sampled token of `samples`, in order."""
    credits = [_credit(sample) for sample in samples]
    losses = []
    for sample, credit, (logprobs, entropy) in zip(samples, credits, _measure(samples, logits), strict=True):
        old = logprobs.detach() if credit.old is None else logprobs.new_tensor(credit.old)
        behaviour, advantages = logprobs.new_tensor(credit.behaviour), logprobs.new_tensor(credit.advantages)
        losses.append(sample.weight * credit.loss(Tokens(logprobs, old, behaviour, advantages, entropy)).sum())
    return losses


@torch.no_grad()
def with_old_logprobs(policy: Policy, samples: Sequence[Sample]) -> list[Sample]:
    """Fixes the policy that the next few steps keep near."""

    def fill(pack: list[Sample]) -> list[Sample]:
        measured = zip(pack, _measure(pack, policy.logits(replies_of(pack))), strict=True)
        return [replace(sample, credit=replace(_credit(sample), old=old.tolist())) for sample, (old, _) in measured]

    return filled_in(policy, samples, lambda sample: sample.credit, fill)


def _measure(samples: Sequence[Sample], logits: Tensor) -> list[tuple[Tensor, Tensor]]:
    lengths = [len(_credit(sample).behaviour) for sample in samples]
    tokens = torch.tensor([token for reply in replies_of(samples) for token in reply.tokens], device=logits.device)
    logprobs = -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")
    if any(_credit(sample).needs_entropy for sample in samples):
        # Here, since importing TRL takes seconds and most learners never need it.
        from trl.trainer.utils import entropy_from_logits

        entropies = entropy_from_logits(logits).split(lengths)
    else:
        entropies = (logits.new_empty(0),) * len(samples)
    return list(zip(logprobs.split(lengths), entropies, strict=True))


def _credit(sample: Sample) -> Credit:
    assert sample.credit
    return sample.credit
