"""From logprobs over the whole vocabulary to the few that a loss needs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pawl_learner._loss import Scores
from pawl_learner._reading import Vocabulary
from pawl_learner._samples import Reply, Sample

_ALTERNATIVES = 8


def replies_of(samples: Sequence[Sample]) -> list[Reply]:
    return [reply for sample in samples for reply in sample.replies]


def score(samples: Sequence[Sample], logprobs: Tensor, vocabulary: Vocabulary) -> list[Scores]:
    """`logprobs` has one row for each sampled token of `samples`, in order."""
    replies = replies_of(samples)
    # Columns: the call opener, the sampled token, the end of its wording, then its alternatives.
    # One gather keeps the backward pass cheap.
    rows = [
        [vocabulary.call_opener, token, reply.endings.get(at, -1), *reply.choices.get(at, reply.wording.get(at, ()))]
        for reply in replies
        for at, token in enumerate(reply.tokens)
    ]
    width = max(4, *map(len, rows))
    columns = torch.tensor([row + [-1] * (width - len(row)) for row in rows], device=logprobs.device)
    stops = torch.tensor(sorted(vocabulary.stops), device=logprobs.device).expand(len(rows), -1)
    picked = logprobs.gather(1, torch.cat([stops, columns.clamp(min=0)], dim=1)).cpu().double()
    stopping, picked = picked.split([stops.shape[1], width], dim=1)

    calling, sampled, ending, alternatives = picked[:, 0], picked[:, 1], picked[:, 2], picked[:, 3:]
    present = columns[:, 3:].cpu() >= 0
    others = _log_total(alternatives, present)
    each_other = (alternatives * present).sum(1) / present.sum(1).clamp(min=1)
    going_on = (1 - ending.exp()).clamp(min=1e-7).log()
    # To answer is to do anything but call or stop: an empty reply is no answer.
    answering = (1 - calling.exp() - stopping.exp().sum(1)).clamp(min=1e-7).log()
    by_token = torch.stack([sampled, others, each_other, calling, answering, going_on])
    by_reply = iter(by_token.split([len(r.tokens) for r in replies], dim=1))
    return [_collect([(reply, next(by_reply)) for reply in sample.replies]) for sample in samples]


def _log_total(logprobs: Tensor, present: Tensor) -> Tensor:
    # Masking with -inf before the sum would give NaN gradients in rows with nothing present.
    return logprobs.masked_fill(~present, -1e9).logsumexp(1).masked_fill(~present.any(1), -torch.inf)


def _collect(steps: list[tuple[Reply, Tensor]]) -> Scores:
    form, chosen, not_chosen, each_not_chosen, wording, other_wording, not_ended = [], [], [], [], [], [], []
    for reply, (sampled, others, each_other, calling, answering, going_on) in steps:
        if opening := reply.opening:
            at = [opening.position]
            taken, other = (sampled[at], answering[at]) if opening.called else (answering[at], calling[at])
            if opening.may_switch:
                chosen.append(taken)
                not_chosen.append(other)
                each_not_chosen.append(other)
            else:
                form.append(taken)
        form.append(sampled[reply.form])
        chosen.append(sampled[list(reply.choices)])
        not_chosen.append(others[list(reply.choices)])
        each_not_chosen.append(each_other[list(reply.choices)])
        wording.append(sampled[list(reply.wording)])
        other_wording.append(others[list(reply.wording)])
        not_ended.append(going_on[list(reply.endings)])
    return Scores(*map(torch.cat, (form, chosen, not_chosen, each_not_chosen, wording, other_wording, not_ended)))


def with_alternatives(samples: Sequence[Sample], base_logits: Tensor, vocabulary: Vocabulary) -> list[Sample]:
    """Gives each token of wording the base model's likeliest other tokens.

    They come from the base model, not from the last version, so that no run of thumbs-down can walk a model
    step by step into gibberish.
    """
    likeliest = iter(base_logits.topk(_ALTERNATIVES).indices.split([len(r.tokens) for r in replies_of(samples)]))

    def fill(reply: Reply) -> Reply:
        candidates = next(likeliest).tolist()
        wording = {
            at: tuple(token for token in candidates[at] if vocabulary.could_replace(token, reply.tokens[at]))
            for at in reply.wording
        }
        return replace(reply, wording=wording)

    return [replace(sample, replies=[fill(reply) for reply in sample.replies]) for sample in samples]
