"""Measures how far a model in training has moved from its parent, on a few fixed samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from pawl_learner._batching import in_packs
from pawl_learner._policy import Policy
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
        self._steps = [Sample(s.interactions, [reply], s.approval) for s in samples for reply in s.replies]
        # By the step's identity, since packs may be split differently from one measurement to the next.
        self._parent: dict[int, tuple[Tensor, Tensor]] = {}
        self.parent = self.measure()

    @torch.no_grad()
    def measure(self) -> Measurement:
        steps = [step for pack in in_packs(self._policy, self._steps, self._measure_pack) for step in pack]
        valid = [chance for _, chance in steps if chance is not None]
        kl = torch.cat([divergences for divergences, _ in steps]).mean().clamp(min=0).item()
        return Measurement(kl, median(valid) if valid else None)

    def _measure_pack(self, pack: list[Sample]) -> list[tuple[Tensor, float | None]]:
        """For each step: the KL at each token and, if it makes calls, the chance that they are valid."""
        logprobs = self._policy.logits(replies_of(pack)).log_softmax(-1)
        by_step = logprobs.split([len(step.replies[0].tokens) for step in pack])
        measured = []
        for step, rows, scores in zip(pack, by_step, score(pack, logprobs, self._policy.vocabulary), strict=True):
            if id(step) not in self._parent:
                top = rows.topk(_TOP_TOKENS)
                self._parent[id(step)] = (top.values.cpu(), top.indices)
            before, tokens = self._parent[id(step)]
            valid = (scores.form.sum() + scores.chosen.logaddexp(scores.not_chosen).sum()).exp().item()
            measured.append(
                (divergence(before, rows.gather(1, tokens).cpu()), valid if step.replies[0].calls else None)
            )
        return measured
