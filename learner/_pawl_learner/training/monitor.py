"""Measures how far a model in training has moved from its parent, on a few fixed completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from _pawl_learner.logits import Logits
from _pawl_learner.model.microbatches import per_completion
from _pawl_learner.model.policy import Policy
from _pawl_learner.objectives.decisions import decisions_in
from _pawl_learner.objectives.distill import Distill, divergence
from _pawl_learner.types import Completion

# A shorter reply counts as this many tokens, or the one decision of a one-word reply could hardly move.
_LEAST_TOKENS = 16


@dataclass(frozen=True)
class Measurement:
    # KL(model || parent) in nats, averaged over sampled tokens. In this direction, settling on something that the
    # parent often did costs little, and doing what it never did costs much.
    kl: float
    # The chance of keeping to the form of a logged tool call and picking from its lists; None without any calls.
    # It is the median, since a model may rightly drop an odd layout that one of the calls had.
    valid_calls: float | None


class KlMonitor:
    def __init__(self, policy: Policy, completions: Sequence[Completion]) -> None:
        self._policy = policy
        # A copy, since one that was added later would be measured against a model that had already moved.
        self._completions = list(completions)
        self._parent: dict[int, Distill] = {}
        self.parent = self.measure()

    def measure(self) -> Measurement:
        steps = per_completion(self._policy, self._completions, self._of_step)
        valid = [chance for _, chance in steps if chance is not None]
        total = torch.cat([divergences for divergences, _ in steps]).sum().clamp(min=0).item()
        return Measurement(total / sum(map(self._length, self._completions)), median(valid) if valid else None)

    def _length(self, step: Completion) -> int:
        is_whole = step.tokens[-1] in self._policy.vocabulary.stops
        return max(len(step.tokens), _LEAST_TOKENS if is_whole else 0)

    def _of_step(self, step: Completion, logits: Logits) -> tuple[Tensor, float | None]:
        """The KL, as [sampled tokens], and, if the step makes calls, the probability that they are valid."""
        if id(step) not in self._parent:
            self._parent[id(step)] = Distill.towards(logits)
        parent = self._parent[id(step)]
        valid = decisions_in(step, logits, self._policy.vocabulary).log_valid_form.exp().item() if step.calls else None
        return divergence(parent.same_tokens(logits), parent.logprobs), valid
