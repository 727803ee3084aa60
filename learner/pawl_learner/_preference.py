"""The DPO half of RPO. The other half, the likelihood of the preferred reply, is that of a thumbs-up."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from pawl_learner._batching import filled_in
from pawl_learner._policy import Policy
from pawl_learner._samples import Reply, Sample

BETA = 0.1


def dpo_loss(margin: Tensor, reference: float) -> Tensor:
    """A margin is log p(preferred) - log p(rejected)."""
    return -logsigmoid(BETA * (margin - reference))


def margin(sample: Sample, preferred: Tensor, rejected: Tensor) -> Tensor:
    """From the logprobs at each token of its two replies. The tokens that both begin with cancel out."""
    assert sample.pair
    shared = sample.pair.shared
    return total_logprob(sample.replies[0], preferred, shared) - total_logprob(sample.pair.rejected, rejected)


def total_logprob(reply: Reply, logprobs: Tensor, start: int = 0) -> Tensor:
    counted = [at for at in range(start, len(reply.tokens)) if at not in reply.private]
    return logprobs[counted, [reply.tokens[at] for at in counted]].sum()


@torch.no_grad()
def with_references(policy: Policy, samples: Sequence[Sample]) -> list[Sample]:
    """Gives each pair its margin under the weights that the policy holds now."""

    def fill(pack: list[Sample]) -> list[Sample]:
        endings = [_from_the_fork(sample) for sample in pack]
        replies = [reply for pair in endings for reply in pair]
        rows = policy.logits(replies).log_softmax(-1).split([len(reply.tokens) for reply in replies])
        totals = [total_logprob(reply, own).item() for reply, own in zip(replies, rows, strict=True)]
        return [
            replace(sample, pair=sample.pair and replace(sample.pair, reference=preferred - rejected))
            for sample, preferred, rejected in zip(pack, totals[::2], totals[1::2], strict=True)
        ]

    return filled_in(policy, samples, lambda sample: sample.pair, fill)


def _from_the_fork(sample: Sample) -> tuple[Reply, Reply]:
    assert sample.pair
    (reply,), shared, rejected = sample.replies, sample.pair.shared, sample.pair.rejected
    private = frozenset(at - shared for at in reply.private)
    return Reply(rejected.prompt, reply.tokens[shared:], private=private), rejected
