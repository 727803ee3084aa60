"""The loss for one rated turn. `docs/learning.md` gives the reasons for its shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pawl_learner._samples import Sample

# Bounds on the model's belief that its choices were right. However sure it is, thumbs can contradict it: otherwise
# the thumbs-down on a confident mistake would all look like stray clicks, and it would never be put right.
MIN_PRIOR, MAX_PRIOR = 0.02, 0.95
# With no listed choice to blame, a thumbs-down says little about calling or answering: the wording may be at fault.
WORDING_FAULT_RATE = 0.5
# This much of what a thumbs-down takes away goes evenly to the valid alternatives, and the rest by the model's own
# belief. By belief alone, an option that the model has written off is never tried again, and so never learned.
EVEN_SHARE = 0.25


@dataclass(frozen=True)
class Scores:
    """Logprobs under the model in training, over all steps of a turn, in the order sampled."""

    form: Tensor
    chosen: Tensor
    # At each choice: the valid alternatives together.
    not_chosen: Tensor
    # And the mean of their logprobs, which only rises if the least likely does too.
    each_not_chosen: Tensor
    wording: Tensor
    # At each token of wording: the plausible alternatives together, or -inf.
    other_wording: Tensor
    # At each token of wording that is followed by an ending: anything but that ending.
    not_ended: Tensor


def thumb_loss(scores: Scores, sample: Sample, noise: float) -> Tensor:
    """`noise` is the share of thumbs taken to be wrong. A score between 0 and 1 is a mix of both thumbs."""
    noise = noise if sample.noise is None else sample.noise
    # Endings are form. Were going on not reinforced as much, wording would shrink with every run, down to one word.
    loss = -scores.form.sum() - scores.not_ended.sum()
    right_if_liked = right_if_disliked = 1.0
    if len(scores.chosen):
        log_p = scores.chosen.sum()
        log_q, log_even = valid_deviation(scores, sample.explores)
        prior = min(max(torch.sigmoid(log_p - log_q).item(), MIN_PRIOR), MAX_PRIOR)
        right_if_liked = _posterior(prior, 1 - noise, noise)
        may_be_wording = len(scores.wording) and not sample.has_choices
        right_if_disliked = _posterior(prior, WORDING_FAULT_RATE if may_be_wording else noise, 1 - noise)
        if_liked = right_if_liked * log_p + (1 - right_if_liked) * log_q
        if_disliked = right_if_disliked * log_p + (1 - right_if_disliked) * log_q.lerp(log_even, EVEN_SHARE)
        loss = loss - sample.approval * if_liked - (1 - sample.approval) * if_disliked

    # A thumb is about the wording only so far as the choices were right.
    credit, blame = sample.approval * right_if_liked, (1 - sample.approval) * right_if_disliked
    return sample.weight * (loss + credit * _imitate(scores.wording) + blame * _avoid(scores))


def valid_deviation(scores: Scores, explores: bool = False) -> tuple[Tensor, Tensor]:
    """The log chance of following the turn up to some choice, and there taking any valid alternative, or each."""
    reached = scores.chosen.cumsum(0) - scores.chosen
    any_other = reached + scores.not_chosen
    blame = 1 / len(any_other) if explores else any_other.detach().softmax(0)
    return any_other.logsumexp(0), (blame * (reached + scores.each_not_chosen)).sum()


def _posterior(prior: float, thumb_if_right: float, thumb_if_wrong: float) -> float:
    return prior * thumb_if_right / (prior * thumb_if_right + (1 - prior) * thumb_if_wrong)


def _imitate(logprobs: Tensor) -> Tensor:
    """Likelihood, scaled so that a long reply weighs no more than one wholly surprising token."""
    surprise = (1 - logprobs.detach().exp()).sum()
    return -logprobs.sum() / surprise.clamp(min=1)


def _avoid(scores: Scores) -> Tensor:
    """Moves weight to plausible alternatives, most at the tokens where the model wavered between them."""
    forks = scores.other_wording.isfinite()
    sampled, others = scores.wording[forks], scores.other_wording[forks]
    # The geometric mean of the two chances: a half at an even fork, and falling slowly enough for greedy traffic.
    wavering = ((sampled + others) / 2).detach().exp()
    return -(wavering * others).sum() / wavering.sum().clamp(min=0.5)
