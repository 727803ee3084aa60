"""Orders a run's samples into gradient steps."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from random import Random

from _pawl_learner.types import Batch, Sample

# A run with fewer steps than this, such as a first one with nothing to replay, takes more passes.
_MIN_STEPS = 16
_MAX_PASSES = 3
# Prompts that agree this far are taken to have the same system prompt and tools.
_SHARED_TOKENS = 128


def in_batches(samples: Sequence[Sample], size: int, rng: Random) -> list[Batch]:
    """Shuffles samples into batches, but keeps prompts that begin alike together, so that a step shares their start."""
    steps = math.ceil(len(samples) / size)
    groups: list[list[Sample]] = []
    for _ in range(min(max(_MIN_STEPS // max(steps, 1), 1), _MAX_PASSES)):
        ordered = sorted(
            rng.sample(samples, len(samples)), key=lambda each: each.completions[0].prompt[:_SHARED_TOKENS]
        )
        cuts = [len(samples) * step // max(steps, 1) for step in range(steps + 1)]
        groups += rng.sample([ordered[start:end] for start, end in pairwise(cuts)], steps)
    return [Batch(group, number / len(groups)) for number, group in enumerate(groups)]


def mixed(rated: Iterable[Batch], practice: Iterable[Batch]) -> Iterator[Batch]:
    """Interleaves both by their progress. A batch of practice is merged with the latest rated batch that is due."""
    waiting = deque(rated)
    for batch in practice:
        while len(waiting) > 1 and waiting[1].progress <= batch.progress:
            yield waiting.popleft()
        along = waiting.popleft().samples if waiting and waiting[0].progress <= batch.progress else []
        yield Batch([*batch.samples, *along], batch.progress)
    yield from waiting
