"""Runs the model over one step's chunks."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from _pawl_core.modeling import has_causal_attention, recurrent_mixers, use_attention
from _pawl_engine.embedded.attention import POOLED_ATTENTION, KeyValuePool, Layout
from _pawl_engine.embedded.lora import LoraLayers
from _pawl_engine.embedded.sequence import Chunk, Sequence


class ModelRunner:
    def __init__(self, model: Any, cache_tokens: int, max_lora_rank: int) -> None:
        self._model = model
        self._device: torch.device = model.device
        self._pool = KeyValuePool(cache_tokens)
        # A recurrent state belongs to no one token, so it has no slot in the pool.
        self.pools_attention = (
            model.is_backend_compatible() and has_causal_attention(model) and not recurrent_mixers(model)
        )
        if self.pools_attention:
            use_attention(model, POOLED_ATTENTION)
        self.lora = LoraLayers(model, max_lora_rank)

    def run(self, chunks: list[Chunk]) -> list[tuple[Sequence, Tensor]]:
        """Returns the next token's logits [vocab] for each sequence whose chunk reaches its last token."""
        chunks = sorted(chunks, key=lambda chunk: chunk.sequence.adapter_id)
        logits = self._run_together(chunks) if self.pools_attention else map(self._run_alone, chunks)
        return [(chunk.sequence, row) for chunk, row in zip(chunks, logits, strict=True) if chunk.is_last]

    def _run_together(self, chunks: list[Chunk]) -> Tensor:
        """Runs all chunks as one row of tokens. Returns the logits at each chunk's end, as [chunks, vocab]."""
        tokens: list[int] = []
        positions: list[int] = []
        last_rows: list[int] = []
        self.lora.spans = []
        for adapter, group in groupby(chunks, lambda chunk: chunk.sequence.adapter):
            first = len(tokens)
            for chunk in group:
                tokens += chunk.sequence.tokens[chunk.start : chunk.end]
                positions += range(chunk.start, chunk.end)
                last_rows.append(len(tokens) - 1)
            if adapter:
                self.lora.spans.append((adapter, slice(first, len(tokens))))
        logits: Tensor = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(last_rows, device=self._device),
            use_cache=False,
            layout=Layout(chunks, self._pool, self._device),
        ).logits
        return logits[0]

    def _run_alone(self, chunk: Chunk) -> Tensor:
        """Returns logits [vocab]. Recurrent layers need the model's own cache, and no batch."""
        sequence = chunk.sequence
        if sequence.model_cache is None:
            sequence.model_cache = DynamicCache(config=self._model.config)
        self.lora.spans = [(sequence.adapter, slice(None))] if sequence.adapter else []
        logits: Tensor = self._model(
            input_ids=torch.tensor([sequence.tokens[chunk.start : chunk.end]], device=self._device),
            position_ids=torch.arange(chunk.start, chunk.end, device=self._device)[None],
            cache=sequence.model_cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[0, -1]
