"""The base model with one trainable LoRA adapter."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from _pawl_core.models import adaptable_layers, has_plain_attention, stop_token_ids
from _pawl_learner.model.activation_cache import ActivationCache
from _pawl_learner.model.packing import TREE_ATTENTION, Branches, Tree, build_tree
from _pawl_learner.model.precision import upcast
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.types import Completion

# A pass over more tokens than this recomputes its activations, rather than keeping them.
KEPT_TOKENS = 1280
# And so does one whose tokens, adapted blocks and width multiply to more than this, which is about 3 GB in float32.
_KEPT_STATES = 37_000_000
_CPU_PACK_TOKENS, _ACCELERATOR_PACK_TOKENS = 1024, 4096


class Policy:
    def __init__(self, base: Any, tokenizer: Any, rank: int, depth: float, pack_tokens: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(
            tokenizer, stop_token_ids(base, tokenizer), base.config.get_text_config().vocab_size
        )
        self.device: torch.device = base.device
        self.pack_tokens = pack_tokens or (_CPU_PACK_TOKENS if self.device.type == "cpu" else _ACCELERATOR_PACK_TOKENS)
        self._packs = has_plain_attention(base)
        if self._packs:
            base.set_attn_implementation(TREE_ATTENTION)
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=adapter_targets(base, depth), task_type="CAUSAL_LM")
        # PEFT keeps the adapter in float32 on a bf16 model, so that small steps are not rounded away.
        self.model: Any = get_peft_model(base, config)
        # Only now, or PEFT too would ask for gradients at the embeddings, and every layer would get a backward pass.
        if base.supports_gradient_checkpointing:
            base.activation_checkpointing_enable({"use_reentrant": False})
            base.disable_input_require_grads()
        self.weights: dict[str, Tensor] = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        self._frozen_blocks = _frozen_blocks(base, depth)
        shape = base.config.get_text_config()
        states = (shape.num_hidden_layers - self._frozen_blocks) * shape.hidden_size
        self._kept_tokens = min(KEPT_TOKENS, _KEPT_STATES // states)
        self.activations: ActivationCache | None = None

    def cache_frozen_blocks(self, size: int) -> None:
        """Turns on the activation cache, with `size` bytes, where the model allows it."""
        blocks = getattr(self.model.get_decoder(), "layers", None)
        if size and blocks and self._frozen_blocks and self._packs:
            activations = ActivationCache(blocks, self._frozen_blocks, partial(self._over_tree, keep=1), size)
            self.activations = activations if activations.capacity >= self.pack_tokens else None

    def logits(self, completions: Sequence[Completion]) -> Tensor:
        """The logits from which each sampled token was drawn, in order: [all sampled tokens, vocabulary]."""
        inputs = [reply.inputs for reply in completions]
        if not self._packs:
            return torch.cat([self._forward(i, len(r.tokens)) for i, r in zip(inputs, completions, strict=True)])
        tree = build_tree(inputs)
        rows = [
            row for reply, path in zip(completions, tree.paths, strict=True) for row in path[len(reply.prompt) - 1 :]
        ]
        with self.activations.applied(inputs, tree) if self.activations else nullcontext():
            return self._over_tree(tree, torch.tensor(rows, device=self.device))

    def logits_of_each(self, completions: Sequence[Completion]) -> tuple[Tensor, ...]:
        """The same logits, split by completion: [its sampled tokens, vocabulary]."""
        parts: tuple[Tensor, ...] = self.logits(completions).split([len(each.tokens) for each in completions])
        return parts

    def _over_tree(self, tree: Tree, keep: int | Tensor) -> Tensor:
        positions = torch.tensor([tree.positions], device=self.device)
        return self._forward(tree.tokens, keep, position_ids=positions, branches=Branches(tree, self.device))

    def _forward(self, tokens: list[int], keep: int | Tensor, **layout: Any) -> Tensor:
        # transformers recomputes activations in training mode only.
        self.model.train(torch.is_grad_enabled() and len(tokens) > self._kept_tokens)
        input_ids = torch.tensor([tokens], device=self.device)
        logits: Tensor = self.model(input_ids=input_ids, logits_to_keep=keep, use_cache=False, **layout).logits
        return logits.squeeze(0).float()

    @contextmanager
    def as_base(self) -> Iterator[None]:
        with torch.no_grad(), self.model.disable_adapter():
            yield

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Computes in float32, without gradients. The activation cache is bypassed, since it holds another dtype."""
        activations, self.activations = self.activations, None
        try:
            with upcast(self.model):
                yield
        finally:
            self.activations = activations

    def reset(self) -> None:
        """Starts a new adapter, which changes nothing until it is trained."""
        torch.manual_seed(0)
        for module in self.model.modules():
            if hasattr(module, "reset_lora_parameters"):
                module.reset_lora_parameters("default", init_lora_weights=True)


def adapter_targets(base: Any, depth: float) -> list[str]:
    """The layers in the upper `depth` of the model. The backward pass stops below them, which saves time and memory."""
    first = _frozen_blocks(base, depth)
    return [name for name in adaptable_layers(base) if (at := re.search(r"\.(\d+)\.", name)) and int(at[1]) >= first]


def _frozen_blocks(base: Any, depth: float) -> int:
    blocks: int = base.config.get_text_config().num_hidden_layers
    return blocks - math.ceil(depth * blocks)
