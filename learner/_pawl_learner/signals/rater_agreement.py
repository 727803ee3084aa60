"""Weighs each rater by how well a model of the other raters predicts their ratings.

The model is a kernel ridge regression: a rating is expected to be like those of the same action on similar requests.
It is not the policy, which has been trained on the very rater in question.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from _pawl_control.release import cap_scales
from _pawl_core.config import RatersConfig
from _pawl_learner.samples.similarity import RIDGE, kernel_of
from _pawl_store import Agreement, InteractionSummary, Rating, Store, Trust

_RATINGS = 1000
# A rater follows the others, rates at random or rates against them, with these chances before any evidence.
_SLOPES, _PRIOR = torch.tensor([1.0, 0.0, -1.0]), torch.tensor([0.94, 0.03, 0.03])
_PASSES = 3
# A trusted rater has this many extra votes in deciding who is outnumbered.
_TRUSTED_VOTES = 10


def weigh_raters(store: Store, agent: str, limits: RatersConfig) -> None:
    read_at, trust = store.now(), store.raters.trust(agent)
    ratings = trust.counted(store.ratings.latest(agent, _RATINGS))
    gists = store.interactions.gists({each.interaction for each in ratings})
    ratings = [each for each in ratings if each.interaction in gists]
    store.raters.set_agreement(agent, agreement(ratings, gists, trust, limits), read_at)


def agreement(
    ratings: Sequence[Rating], gists: Mapping[str, InteractionSummary], trust: Trust, limits: RatersConfig
) -> list[Agreement]:
    rows: defaultdict[tuple[str, str | None], list[int]] = defaultdict(list)
    for row, each in enumerate(ratings):
        rows[each.key, each.user].append(row)
    trusted = {rater for rater in rows if trust.standing(*rater) == "trusted"}
    votes = {r: len({ratings[row].rater for row in own}) + _TRUSTED_VOTES * (r in trusted) for r, own in rows.items()}
    # Where two sides disagree, each looks wrong to the other. Only one that is outnumbered can be doubted.
    total = sum(votes.values())
    doubtable = [rater for rater in rows if rater not in trusted and 2 * votes[rater] < total]
    weights = dict.fromkeys(rows, 1.0)
    if doubtable:
        kernel = kernel_of([gists[each.interaction] for each in ratings])
        approvals = torch.tensor([each.approval for each in ratings], dtype=torch.float64)
        caps = cap_scales({rater: len(own) for rater, own in rows.items() if rater[1]}, limits.max_share)
        for _ in range(_PASSES):
            mass = torch.ones_like(approvals)
            for rater in rows.keys() - trusted:
                mass[rows[rater]] = max(weights[rater] * caps.get(rater, 1), 1e-3)
            weights |= zip(doubtable, _posteriors(kernel, approvals, mass, [rows[r] for r in doubtable]), strict=True)
    return [Agreement(*rater, len(own), weights[rater]) for rater, own in rows.items()]


def _posteriors(kernel: Tensor, approvals: Tensor, mass: Tensor, raters: Iterable[list[int]]) -> Iterator[float]:
    """Yields each rater's weight: the posterior chance that their rows follow the others', over its prior, at most 1.

    `kernel` is [ratings, ratings]. `approvals` and `mass`, each row's weight in the fit, are [ratings].
    """
    centred = approvals - (mass @ approvals) / mass.sum()
    variance = centred.square().mean().clamp(min=0.05)
    inverse = torch.linalg.inv(kernel + torch.diag(RIDGE / mass))
    dual = inverse @ centred
    for own in raters:
        # One inverse gives the fit without any chosen rows.
        predicted = centred[own] - torch.linalg.solve(inverse[own][:, own], dual[own])
        evidence = (_SLOPES * (predicted @ centred[own]) - _SLOPES.square() * predicted.square().sum() / 2) / variance
        yield min((_PRIOR.log() + evidence).softmax(0)[0].item() / _PRIOR[0].item(), 1)
