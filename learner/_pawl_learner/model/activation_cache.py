"""Caches the hidden states of the frozen blocks below the adapter, which are the same for every version."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import torch
from cachetools import TTLCache
from torch import Tensor, nn

from _pawl_learner.model.packing import Tree, build_tree

# Texts that begin alike share their first chunks.
_CHUNK_TOKENS = 16
# So that nothing long outlives `privacy.retention`.
_KEPT_SECONDS = 86_400


class ActivationCache:
    def __init__(self, blocks: Sequence[nn.Module], frozen: int, run: Callable[[Tree], object], size: int) -> None:
        """`run` passes a tree through the whole model, and `size` is in bytes."""
        self._lower, self._upper = blocks[:frozen], blocks[frozen:]
        self._run = run
        self._chunks = TTLCache[bytes, Tensor](size, _KEPT_SECONDS, getsizeof=lambda chunk: chunk.nbytes)
        output = self._output(build_tree([[0]]))
        # In tokens. It is 0 for a model whose blocks hand more than hidden states on to the next.
        self.capacity = size // output.nbytes if isinstance(output, Tensor) else 0

    def knows(self, sequence: list[int]) -> bool:
        return all(key in self._chunks for key, _ in _chunks_of(sequence))

    def clear(self) -> None:
        self._chunks.clear()

    def expire(self) -> None:
        self._chunks.expire()

    def compute(self, sequences: Sequence[list[int]]) -> dict[bytes, Tensor]:
        """The hidden states of each of the sequences' chunks, [chunk tokens, hidden size], by the chunk's key."""
        keys = {key for sequence in sequences for key, _ in _chunks_of(sequence)}
        found = {key: chunk for key in keys if (chunk := self._chunks.get(key)) is not None}
        if missing := [each for each in sequences if any(key not in found for key, _ in _chunks_of(each))]:
            tree = build_tree(missing)
            with _skipping(self._upper):
                (states,) = self._output(tree)
            for key, places in _places(missing, tree).items():
                if key not in found:
                    found[key] = self._chunks[key] = states[places]
        return found

    @contextmanager
    def applied(self, sequences: Sequence[list[int]], tree: Tree) -> Iterator[None]:
        """While this lasts, a forward pass over their tree skips the frozen blocks, and starts from the cache."""
        found, places = self.compute(sequences), _places(sequences, tree)
        some = next(iter(found.values()))
        states = some.new_empty(len(tree.tokens), *some.shape[1:])
        for key, chunk in found.items():
            states[places[key]] = chunk
        with _skipping(self._lower, states.unsqueeze(0)):
            yield

    @torch.no_grad()
    def _output(self, tree: Tree) -> Any:
        outputs = []
        with self._lower[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
            self._run(tree)
        return outputs[0]


def _chunks_of(sequence: list[int]) -> Iterator[tuple[bytes, slice]]:
    """Each chunk's key and span. The key is a hash of the chunk and of all that comes before it."""
    digest = blake2b(digest_size=16)
    for start in range(0, len(sequence), _CHUNK_TOKENS):
        span = slice(start, start + _CHUNK_TOKENS)
        digest.update(array("q", sequence[span]))
        yield digest.digest(), span


def _places(sequences: Sequence[list[int]], tree: Tree) -> dict[bytes, list[int]]:
    """Where each chunk's tokens lie in the tree."""
    paths = zip(sequences, tree.paths, strict=True)
    return {key: path[span] for sequence, path in paths for key, span in _chunks_of(sequence)}


@contextmanager
def _skipping(blocks: Sequence[nn.Module], output: Tensor | None = None) -> Iterator[None]:
    """While this lasts, each block returns `output`, or else its input, and computes nothing."""

    def forward(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        return hidden_states if output is None else output

    for block in blocks:
        block.forward = forward
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
