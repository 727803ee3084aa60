"""The classifier that a team might build in place of an agent."""

import re
from collections.abc import Sequence

import torch

from pawl_clients._apps import Ticket

_RIDGE = 0.3


def tfidf_accuracy(training: Sequence[Ticket], testing: Sequence[Ticket]) -> float:
    """Ridge regression on the TF-IDF of words, and of runs of three to five characters within them."""
    bags = [_features(each.text) for each in (*training, *testing)]
    columns = {feature: at for at, feature in enumerate(sorted(set().union(*bags[: len(training)])))}
    present = torch.zeros(len(bags), len(columns))
    for row, bag in zip(present, bags, strict=True):
        row[[columns[feature] for feature in bag if feature in columns]] = 1
    rarity = (len(training) / present[: len(training)].sum(0)).log() + 1
    known, unknown = torch.nn.functional.normalize(present * rarity).split([len(training), len(testing)])
    labels = sorted({each.label for each in training})
    targets = torch.eye(len(labels))[[labels.index(each.label) for each in training]]
    scores = unknown @ known.T @ torch.linalg.solve(known @ known.T + _RIDGE * torch.eye(len(training)), targets)
    return sum(labels[at] == each.label for at, each in zip(scores.argmax(1), testing, strict=True)) / len(testing)


def _features(text: str) -> set[str]:
    words = [f" {word} " for word in re.findall(r"\w+", text.casefold())]
    return {*words, *(word[at : at + n] for word in words for n in (3, 4, 5) for at in range(len(word) - n + 1))}
