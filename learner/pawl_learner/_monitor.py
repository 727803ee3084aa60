"""Measures how far a model in training has moved from its parent, on a few fixed samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from pawl_learner._packing import packs
from pawl_learner._policy import PACK_TOKENS, Policy
from pawl_learner._samples import Sample
from pawl_learner._scoring import replies_of, score

# The parent's likeliest tokens at each position are kept, and the rest count as one.
_TOP_TOKENS = 64


@dataclass(frozen=True)
class Measurement:
    # KL(model || parent) in nats, averaged over sampled tokens.
    kl: float
    # The chance of keeping to the form of a logged tool call and picking from its lists; None without any calls.
    # It is the median, since a model may rightly drop an odd layout that one of the calls had.
    valid_calls: float | None


def divergence(before: Tensor, after: Tensor) -> Tensor:
    """KL(after || before) for each row, from the logprobs of the same few tokens under both.

    In this direction, settling on something that the parent often did is cheap, and what it never did is dear.
    """
    p, q = after.double().exp(), before.double().exp()
    p_rest, q_rest = ((1 - each.sum(1)).clamp(min=1e-6) for each in (p, q))
    return (p * (after - before)).sum(1) + p_rest * (p_rest / q_rest).log()


class Monitor:
    def __init__(self, policy: Policy, samples: Sequence[Sample]) -> None:
        self._policy = policy
        # A step at a time, so that each tool call is judged by itself.
        steps = [Sample(s.interactions, [reply], s.approval) for s in samples for reply in s.replies]
        self._packs = list(packs(steps, PACK_TOKENS))
        self._parent: dict[int, tuple[Tensor, Tensor]] = {}
        self.parent = self.measure()

    @torch.no_grad()
    def measure(self) -> Measurement:
        divergences, valid = [], []
        for number, pack in enumerate(self._packs):
            logprobs = self._policy.logits(replies_of(pack)).log_softmax(-1)
            if number not in self._parent:
                top = logprobs.topk(_TOP_TOKENS)
                self._parent[number] = (top.values.cpu(), top.indices)
            before, tokens = self._parent[number]
            divergences.append(divergence(before, logprobs.gather(1, tokens).cpu()))
            for step, scores in zip(pack, score(pack, logprobs, self._policy.vocabulary), strict=True):
                if step.replies[0].calls:
                    valid.append((scores.form.sum() + scores.chosen.logaddexp(scores.not_chosen).sum()).exp().item())
        return Measurement(torch.cat(divergences).mean().clamp(min=0).item(), median(valid) if valid else None)
