"""Runs work over samples in micro-batches that fit in memory."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from accelerate.utils.memory import should_reduce_batch_size

from pawl_core._models import release_memory
from pawl_learner._packing import packed_size, packs
from pawl_learner._policy import Policy
from pawl_learner._samples import Sample

log = logging.getLogger(__name__)

T = TypeVar("T")


class TooLargeError(Exception):
    """One sample by itself ran out of memory."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens


def in_packs(policy: Policy, samples: Sequence[Sample], work: Callable[[list[Sample]], T]) -> Iterator[T]:
    """Yields results in the order of `samples`. `work` must change nothing if it runs out of memory."""
    queue = deque(packs(samples, policy.pack_tokens))
    while queue:
        pack = queue.popleft()
        try:
            result = work(pack)
        except Exception as error:
            if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)):
                raise
        else:
            yield result
            continue
        # Outside the handler, whose traceback would keep the failed pass's tensors alive.
        release_memory()
        if len(pack) == 1:
            raise TooLargeError(packed_size(pack))
        policy.pack_tokens = min(policy.pack_tokens, packed_size(pack) // 2)
        log.warning("out of memory; going on with %d for learner.micro_batch_tokens", policy.pack_tokens)
        middle = len(pack) // 2
        queue.extendleft([pack[middle:], pack[:middle]])


def warm_up(policy: Policy, samples: Sequence[Sample]) -> None:
    """Takes the new ones through the frozen blocks together, or each batch would compute their shared prompt again."""
    if (trunk := policy.trunk) is None or packed_size(samples) > trunk.capacity // 2:
        return

    new = [sample for sample in samples if not all(trunk.knows(reply.inputs) for reply in sample.computed)]
    for _ in in_packs(policy, new, lambda pack: trunk.compute([each.inputs for s in pack for each in s.computed])):
        pass


def filled_in(
    policy: Policy,
    samples: Sequence[Sample],
    needs: Callable[[Sample], object],
    fill: Callable[[list[Sample]], list[Sample]],
) -> list[Sample]:
    """All of `samples` in order, with those that need it passed through `fill`."""
    filled = (sample for pack in in_packs(policy, list(filter(needs, samples)), fill) for sample in pack)
    return [next(filled) if needs(sample) else sample for sample in samples]
