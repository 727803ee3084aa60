"""Attention for one flat row of tokens from many sequences, over a shared pool of keys and values."""

from collections import defaultdict
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from pawl_engine._sequence import Chunk

POOLED_ATTENTION = "pawl_pooled"

# Sequences that agree this far are taken to share a system prompt.
_SHARED_START = 32


class _Prefill:
    """Several tokens of one sequence."""

    def __init__(self, rows: range, slots: list[int], device: torch.device) -> None:
        self.rows = torch.tensor(rows, device=device)
        self._slots = torch.tensor(slots, device=device)
        self._mask = torch.ones(len(rows), len(slots), dtype=torch.bool, device=device).tril(len(slots) - len(rows))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        own = (queries, keys.index_select(0, self._slots), values.index_select(0, self._slots))
        q, k, v = (each.transpose(0, 1)[None] for each in own)
        return scaled_dot_product_attention(q, k, v, self._mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


class _Decode:
    """One token each of several sequences. What they share is read once, not once for each."""

    def __init__(self, members: dict[int, list[int]], device: torch.device) -> None:
        shared = list(commonprefix(list(members.values())))
        tails = [slots[len(shared) :] for slots in members.values()]
        width = max(map(len, tails))
        # Padding points at a slot in use, since an untouched one may hold NaNs, which no mask would hide.
        padded = [tail + tail[:1] * (width - len(tail)) if tail else shared[:1] * width for tail in tails]
        self.rows = torch.tensor(list(members), device=device)
        self._shared = torch.tensor(shared, dtype=torch.long, device=device)
        self._tails = torch.tensor(padded, dtype=torch.long, device=device)
        lengths = torch.tensor([len(tail) for tail in tails], device=device)
        self._padding = (torch.arange(width, device=device) >= lengths[:, None])[:, None, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # b: sequence, h: key head, g: query head within it, s: slot, d: feature
        q = (queries * scale).unflatten(1, (keys.shape[1], -1))
        shared_keys, shared_values = (pool.index_select(0, self._shared) for pool in (keys, values))
        tail_keys, tail_values = (
            pool.index_select(0, self._tails.flatten()).unflatten(0, self._tails.shape) for pool in (keys, values)
        )
        scores = [
            torch.einsum("bhgd,shd->bhgs", q, shared_keys),
            torch.einsum("bhgd,bshd->bhgs", q, tail_keys).masked_fill_(self._padding, -torch.inf),
        ]
        on_shared, on_tails = torch.cat(scores, -1).softmax(-1).split([each.shape[-1] for each in scores], -1)
        mixed = torch.einsum("bhgs,shd->bhgd", on_shared, shared_values)
        return (mixed + torch.einsum("bhgs,bshd->bhgd", on_tails, tail_values)).flatten(1, 2)


class KeyValuePool:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            key_pool, value_pool = (each.new_empty(self._slots, *each.shape[1:]) for each in (keys, values))
            self._layers[layer] = (key_pool, value_pool)
        for pool, new in zip(self._layers[layer], (keys, values), strict=True):
            pool.index_copy_(0, slots, new)
        return self._layers[layer]


class Layout:
    """Where a step's tokens go in the pool, and what each attends to. Built once and read by every layer."""

    def __init__(self, chunks: list[Chunk], pool: KeyValuePool, device: torch.device) -> None:
        self.pool = pool
        self.groups: list[_Prefill | _Decode] = []
        written: list[int] = []
        alike: defaultdict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        for chunk in chunks:
            slots = [entry.slot for entry in chunk.sequence.entries]
            rows = range(len(written), len(written) + chunk.end - chunk.start)
            written += slots[chunk.start :]
            if len(rows) > 1:
                self.groups.append(_Prefill(rows, slots, device))
            else:
                # Grouped by length too, so that padding at most doubles the work.
                start = slots[_SHARED_START] if len(slots) > _SHARED_START else -1
                alike[start, len(slots).bit_length()][rows.start] = slots
        self.groups += [_Decode(members, device) for members in alike.values()]
        self.written = torch.tensor(written, device=device)


def _pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    queries, new_keys, new_values = (each[0].transpose(0, 1) for each in (query, key, value))
    # All writes come before any read, so a sequence can use a prefix that another computes in this very step.
    keys, values = layout.pool.write(module.layer_idx, layout.written, new_keys, new_values)
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    output = queries.new_empty(*queries.shape[:2], values.shape[-1])
    for group in layout.groups:
        output.index_copy_(0, group.rows, group.attend(queries.index_select(0, group.rows), keys, values, scale))
    return output[None], None


AttentionInterface.register(POOLED_ATTENTION, _pooled_attention)
