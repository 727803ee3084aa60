"""Counts how often the agent has lately picked each listed option, so that the loss can favour the seldom tried."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from _pawl_learner.types import Completion, Example


def with_tries(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    """Gives each example its `tries`. The `others` are only counted."""
    picks = Counter(
        (_options(step, position), step.tokens[position])
        for example in (*examples, *others)
        for step in example.completions
        for position in step.choices
    )

    def tries_in(step: Completion) -> dict[int, list[int]]:
        return {at: [picks[_options(step, at), token] for token in tokens] for at, tokens in step.choices.items()}

    return [replace(each, tries=list(map(tries_in, each.completions))) for each in examples]


def _options(step: Completion, position: int) -> frozenset[int]:
    """Two choices are taken to be the same if their options begin with the same tokens."""
    return frozenset({step.tokens[position], *step.choices[position]})
