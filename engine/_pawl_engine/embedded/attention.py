"""Attention for one flat row of tokens from many sequences, over a shared KV cache with one slot for each token."""

from collections import defaultdict
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from _pawl_core.modeling import CausalAttention, Scoring
from _pawl_engine.embedded.sequence import Chunk

POOLED_ATTENTION = "pawl_pooled"

# Sequences that share this many leading slots are taken to share a system prompt, and are decoded together.
_SHARED_START = 32


class KeyValuePool:
    """The KV cache. Each layer has keys and values of shape [kv_heads, slots, head_dim]."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [kv_heads, tokens, head_dim] keys and values at `slots` [tokens]. Returns the layer's cache."""
        if layer not in self._layers:
            key_pool, value_pool = (each.new_empty(len(each), self._slots, each.shape[2]) for each in (keys, values))
            self._layers[layer] = (key_pool, value_pool)
        for pool, new in zip(self._layers[layer], (keys, values), strict=True):
            pool.index_copy_(1, slots, new)
        return self._layers[layer]


class _Slots:
    """Gathers the same slots from each layer's cache. It selects whole rows, which is the quickest kind of gather."""

    def __init__(self, slots: list[int] | list[list[int]], device: torch.device) -> None:
        self._slots = torch.tensor(slots, dtype=torch.long, device=device)
        self._rows: dict[int, Tensor] = {}

    def read(self, pool: Tensor) -> Tensor:
        """Maps [kv_heads, slots, head_dim] to [kv_heads, *the shape of the slot list, head_dim]."""
        heads, size, head_dim = pool.shape
        if heads not in self._rows:
            self._rows[heads] = torch.cat([self._slots.flatten() + head * size for head in range(heads)])
        return pool.view(-1, head_dim).index_select(0, self._rows[heads]).view(heads, *self._slots.shape, head_dim)


class _Prefill:
    """Causal attention for several new tokens of one sequence."""

    def __init__(self, rows: range, slots: list[int], device: torch.device) -> None:
        self.rows = slice(rows.start, rows.stop)
        self._slots = _Slots(slots, device)
        self._attention = CausalAttention()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Maps queries [heads, tokens, head_dim] and a layer's whole cache to [heads, tokens, head_dim]."""
        return self._attention(queries[None], self._slots.read(keys)[None], self._slots.read(values)[None], scoring)[0]


class _Decode:
    """Attention for one new token each of several sequences. Their common prefix is read from the cache only once."""

    def __init__(self, slots_by_row: dict[int, list[int]], device: torch.device) -> None:
        shared = list(commonprefix(list(slots_by_row.values())))
        tails = [slots[len(shared) :] for slots in slots_by_row.values()]
        width = max(map(len, tails))
        self.rows = torch.tensor(list(slots_by_row), device=device)
        self._shared = _Slots(shared, device)
        # Padding points at a slot in use, since an untouched one may hold NaNs, which no mask would hide.
        self._tails = _Slots([tail + (tail or shared)[:1] * (width - len(tail)) for tail in tails], device)
        lengths = torch.tensor([len(tail) for tail in tails], device=device)
        self._padding = (torch.arange(width, device=device) >= lengths[:, None])[:, None]
        self._lengths = lengths + len(shared)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Maps queries [heads, sequences, head_dim] and a layer's whole cache to [heads, sequences, head_dim]."""
        # [kv_heads, sequences, heads / kv_heads, head_dim]
        q = queries.unflatten(0, (len(keys), -1)).transpose(1, 2).contiguous()
        scores = [
            (q.flatten(1, 2) @ self._shared.read(keys).mT).unflatten(1, q.shape[1:3]),
            (q @ self._tails.read(keys).mT).masked_fill_(self._padding, -torch.inf),
        ]
        weights = self._softmax(torch.cat(scores, -1), scoring)
        on_shared, on_tails = weights.split([each.shape[-1] for each in scores], -1)
        mixed: Tensor = (on_shared.flatten(1, 2) @ self._shared.read(values)).unflatten(1, q.shape[1:3])
        mixed += on_tails @ self._tails.read(values)
        return mixed.transpose(1, 2).flatten(0, 1)

    def _softmax(self, scores: Tensor, scoring: Scoring) -> Tensor:
        """`scores` and the result are [kv_heads, sequences, heads / kv_heads, positions]."""
        if scoring.window:
            positions = torch.arange(scores.shape[-1], device=scores.device)
            scores.masked_fill_(positions < (self._lengths - scoring.window)[:, None, None], -torch.inf)
        if scoring.sinks is None:
            return scores.softmax(-1)
        sinks = scoring.sinks.view(len(scores), 1, -1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


class Layout:
    """Says which slots a step's tokens are written to, and what each attends to. Every layer reads the same one."""

    def __init__(self, chunks: list[Chunk], pool: KeyValuePool, device: torch.device) -> None:
        self.pool = pool
        self.groups: list[_Prefill | _Decode] = []
        written: list[int] = []
        decode_groups: defaultdict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        for chunk in chunks:
            slots = [entry.slot for entry in chunk.sequence.entries]
            rows = range(len(written), len(written) + chunk.end - chunk.start)
            written += slots[chunk.start :]
            if len(rows) > 1:
                self.groups.append(_Prefill(rows, slots, device))
            else:
                # Grouped by length too, so that padding at most doubles the work.
                start = slots[_SHARED_START] if len(slots) > _SHARED_START else -1
                decode_groups[start, len(slots).bit_length()][rows.start] = slots
        self.groups += [_Decode(slots_by_row, device) for slots_by_row in decode_groups.values()]
        self.written = torch.tensor(written, device=device)


def _pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    """Maps `query` [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]. `key` and `value` have kv_heads."""
    # All writes come before any read, so a sequence can use a prefix that another computes in this very step.
    keys, values = layout.pool.write(module.layer_idx, layout.written, key[0], value[0])
    scoring = Scoring.of(module, query.shape[-1], options)
    # Scaled once here, for all groups.
    queries, scoring = query[0] * scoring.scale, replace(scoring, scale=1)
    output = queries.new_empty(queries.shape[1], len(queries), values.shape[-1])
    for group in layout.groups:
        output[group.rows] = group.attend(queries[:, group.rows], keys, values, scoring).transpose(0, 1)
    return output[None], None


AttentionInterface.register(POOLED_ATTENTION, _pooled_attention)
