"""A kernel over interactions: the same action on similar requests is expected to be rated alike."""

from collections.abc import Sequence
from zlib import crc32

import torch
from torch import Tensor
from torch.nn.functional import normalize

from _pawl_core import MAX_NGRAM_CHARACTERS, character_ngrams, words_of
from _pawl_store import InteractionSummary

# For ridge regression with this kernel.
RIDGE = 1.0
_FEATURES = 4096
# How far an action is expected to be rated alike on requests that have nothing in common.
_ACTION_ALONE = 0.1


def kernel_of(gists: Sequence[InteractionSummary]) -> Tensor:
    """Returns [gists, gists], in float64."""
    requests = _hashed_features([character_ngrams(gist.request) for gist in gists])
    requests = normalize(requests * (len(gists) / requests.sum(0).clamp(min=1)).log())
    actions = normalize(_hashed_features([_action(gist) for gist in gists]))
    # Centred, so that approving one action counts against the others.
    actions -= actions.mean(0)
    return ((requests @ requests.T + _ACTION_ALONE) * (actions @ actions.T)).double()


def _action(gist: InteractionSummary) -> set[str]:
    calls = {f"{name} {part}" for name, arguments in gist.calls for part in arguments[:MAX_NGRAM_CHARACTERS].split(",")}
    return calls or set(words_of(gist.answer[:MAX_NGRAM_CHARACTERS]))


def _hashed_features(bags: Sequence[set[str]]) -> Tensor:
    """Returns [bags, _FEATURES] zeros and ones."""
    present = torch.zeros(len(bags), _FEATURES)
    for row, bag in zip(present, bags, strict=True):
        row[[crc32(feature.encode()) % _FEATURES for feature in bag]] = 1
    return present
