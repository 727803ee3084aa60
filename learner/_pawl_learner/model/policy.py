"""The base model with one trainable LoRA adapter."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from _pawl_core import Json, PawlError, first_line
from _pawl_core.modeling import (
    ImageProcessor,
    VisionTower,
    adaptable_layers,
    grid_positions,
    has_causal_attention,
    has_images,
    recurrent_mixers,
    text_blocks,
    use_attention,
)
from _pawl_core.models import stop_token_ids
from _pawl_learner.logits import MAX_LOGITS, Logits
from _pawl_learner.model.activation_cache import ActivationCache
from _pawl_learner.model.head import body_and_head
from _pawl_learner.model.packing import TREE_ATTENTION, Branches, Tree, build_tree
from _pawl_learner.model.precision import upcast
from _pawl_learner.model.recurrence import follow_branches
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.types import Completion

log = logging.getLogger(__name__)

# A pass over more tokens than this recomputes its activations, rather than keeping them.
KEPT_TOKENS = 1280
# And so does one whose tokens, adapted blocks and width multiply to more than this, which is about 3 GB in float32.
_KEPT_STATES = 37_000_000
_CPU_PACK_TOKENS, _ACCELERATOR_PACK_TOKENS = 1024, 4096
# Two sequences with a common start. The first is laid out first, so a layer that ignores the tree shows in the second.
_TRIAL = [Completion([11, 12, 13, 14], [15, 16, 17]), Completion([11, 12, 13, 24], [25, 26, 27])]
# As a share of the largest logit. Rounding in float32 stays far below it.
_TRIAL_TOLERANCE = 1e-3


class Policy:
    def __init__(
        self,
        base: Any,
        tokenizer: Any,
        rank: int,
        depth: float,
        pack_tokens: int | None = None,
        *,
        image_settings: Json | None = None,
        image_cache: int = 2**29,
        four_bit: bool = False,
    ) -> None:
        """`image_cache` is the bytes kept of the vision tower's outputs. `four_bit` says that `base` is rounded."""
        self.tokenizer = tokenizer
        self.four_bit = four_bit
        images = ImageProcessor(base.config, tokenizer, image_settings or {})
        self.tower = VisionTower(base, images, base.dtype, image_cache)
        self.vocabulary = Vocabulary(
            tokenizer, stop_token_ids(base, tokenizer), base.config.get_text_config().vocab_size, images
        )
        self.device: torch.device = base.device
        self.pack_tokens = pack_tokens or (_CPU_PACK_TOKENS if self.device.type == "cpu" else _ACCELERATOR_PACK_TOKENS)
        mixers, targets = recurrent_mixers(base), adapter_targets(base, depth)
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
        # PEFT keeps the adapter in float32 on a bf16 model, so that small steps are not rounded away.
        self.model: Any = get_peft_model(base, config)
        if base.config.get_text_config() is not base.config:
            # PEFT shortens the names to such as "q_proj", which would match the towers of whoever loads the adapter.
            self.model.active_peft_config.target_modules = set(targets)
        # Only now, or PEFT too would ask for gradients at the embeddings, and every layer would get a backward pass.
        if base.supports_gradient_checkpointing:
            base.activation_checkpointing_enable({"use_reentrant": False})
            base.disable_input_require_grads()
        self.weights: dict[str, Tensor] = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        self._in_bf16 = base.dtype == torch.bfloat16
        for layer in self.model.modules():
            if isinstance(layer, LoraLayer):
                layer.cast_input_dtype_enabled = not self._in_bf16
        self._body, self._head = body_and_head(base)
        self._frozen_blocks = _frozen_blocks(base, depth)
        shape = base.config.get_text_config()
        self._chunk_rows = MAX_LOGITS // shape.vocab_size
        states = (shape.num_hidden_layers - self._frozen_blocks) * shape.hidden_size
        self._kept_tokens = min(KEPT_TOKENS, _KEPT_STATES // states)
        self.activations: ActivationCache | None = None
        self.shares_prefixes = False
        if has_causal_attention(base):
            self._share_prefixes(base, mixers)

    def _share_prefixes(self, base: Any, mixers: list[torch.nn.Module]) -> None:
        """Switches to passes over a tree. Where transformers makes no promise that they work, it tries one first."""
        attention, promised = base.config._attn_implementation, base.is_backend_compatible() and not mixers
        expected = None if promised else self._trial_logits()
        try:
            self.shares_prefixes = True
            use_attention(base, TREE_ATTENTION)
            for mixer in mixers:
                follow_branches(mixer)
            if expected is not None:
                tolerance = _TRIAL_TOLERANCE * expected.abs().max().item()
                torch.testing.assert_close(self._trial_logits(), expected, atol=tolerance, rtol=0)
        except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            log.warning("this model's samples cannot share a prompt, so training is slower (%s)", first_line(error))
            self.shares_prefixes = False
            use_attention(base, attention)

    @torch.no_grad()
    def _trial_logits(self) -> Tensor:
        with self.in_float32():
            return self.logits(_TRIAL)

    def weights_below(self, depth: float) -> list[Tensor]:
        """The adapter's weights that are not in the upper `depth` of the model."""
        base = self.model.get_base_model()
        upper = {
            id(each) for block in text_blocks(base)[1][_frozen_blocks(base, depth) :] for each in block.parameters()
        }
        return [weight for weight in self.weights.values() if id(weight) not in upper]

    def cache_frozen_blocks(self, size: int) -> None:
        """Turns on the activation cache, with `size` bytes, where the model allows it."""
        base = self.model.get_base_model()
        # Gemma 4's upper blocks may read keys and values from the lower ones, which the cache would skip.
        hands_on_keys = getattr(base.config.get_text_config(), "num_kv_shared_layers", 0)
        if size and self._frozen_blocks and self.shares_prefixes and not hands_on_keys:
            activations = ActivationCache(list(text_blocks(base)[1]), self._frozen_blocks, self._over_tree, size)
            self.activations = activations if activations.capacity >= self.pack_tokens else None

    def expire_caches(self, *, everything: bool) -> None:
        for cache in (self.activations, self.tower):
            if cache and everything:
                cache.clear()
            elif cache:
                cache.expire()

    def logits(self, completions: Sequence[Completion]) -> Tensor:
        """The logits from which each sampled token was drawn, in order: [all sampled tokens, vocabulary]."""
        return self._logits_from(self._last_states(completions))

    def logits_of_each(self, completions: Sequence[Completion]) -> list[Logits]:
        """The same logits, split by completion. Where they are many, each is worked out only when it is read."""
        states, counts = self._last_states(completions), [len(each.tokens) for each in completions]
        if len(states) <= self._chunk_rows:
            return list(map(Logits, self._logits_from(states).split(counts)))
        return [Logits(each, self._logits_from, self._chunk_rows) for each in states.split(counts)]

    def _last_states(self, completions: Sequence[Completion]) -> Tensor:
        """[all sampled tokens, hidden size]"""
        placeholder = self.tower.processor.placeholder
        if placeholder is not None and any(placeholder in each.prompt for each in completions):
            raise PawlError("a prompt has come without its images")  # See `with_images`.
        if not self.shares_prefixes:
            states = (self._over_tree(build_tree([each.inputs]))[len(each.prompt) - 1 :] for each in completions)
            return torch.cat(list(states))
        tree = build_tree(inputs := [each.inputs for each in completions])
        rows = [row for each, path in zip(completions, tree.paths, strict=True) for row in path[len(each.prompt) - 1 :]]
        with self.activations.applied(inputs, tree) if self.activations else nullcontext():
            return self._over_tree(tree)[rows]

    def _over_tree(self, tree: Tree) -> Tensor:
        family = self.tower.processor.family if has_images(tree.tokens) else None
        layout: dict[str, Any] = {}
        if self.shares_prefixes:
            layout["position_ids"] = torch.tensor([tree.positions], device=self.device)
            layout["branches"] = Branches(tree, self.device, images_both_ways=bool(family and family.attends_both_ways))
        if family is None:
            return self._forward(tree.tokens, **layout)
        if family.has_grid:
            grid = [each for added, path in tree.branches for each in grid_positions(tree.sequence_of(path))[-added:]]
            layout["position_ids"] = torch.tensor([grid], device=self.device).permute(2, 0, 1)
        with self.tower.showing(tree.tokens):
            return self._forward(self.tower.processor.with_placeholders(tree.tokens), **layout)

    def _forward(self, tokens: list[int], **layout: Any) -> Tensor:
        """The last hidden states, [tokens, hidden size]."""
        # transformers recomputes activations in training mode only.
        self.model.train(torch.is_grad_enabled() and len(tokens) > self._kept_tokens)
        input_ids = torch.tensor([tokens], device=self.device)
        # Without it, a bf16 model's adapter would compute in float32, and take longer than the layers that it adapts.
        with torch.autocast(self.device.type, torch.bfloat16) if self._in_bf16 else nullcontext():
            states: Tensor = self._body(input_ids=input_ids, use_cache=False, **layout)[0]
        return states.squeeze(0)

    def _logits_from(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=states.unsqueeze(0)).logits
        return logits.squeeze(0).float()

    @contextmanager
    def as_base(self) -> Iterator[None]:
        with torch.no_grad(), self.model.disable_adapter():
            yield

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Computes in float32, without gradients. The activation cache is bypassed, since it holds another dtype."""
        before = self.activations, self._in_bf16
        self.activations, self._in_bf16 = None, False
        try:
            with upcast(self.model):
                yield
        finally:
            self.activations, self._in_bf16 = before

    def reset(self) -> None:
        """Starts a new adapter, which changes nothing until it is trained."""
        torch.manual_seed(0)
        for module in self.model.modules():
            if hasattr(module, "reset_lora_parameters"):
                module.reset_lora_parameters("default", init_lora_weights=True)


def adapter_targets(base: Any, depth: float) -> list[str]:
    """The layers in the upper `depth` of the model. The backward pass stops below them, which saves time and memory."""
    stack, blocks = text_blocks(base)
    upper = tuple(f"{stack}.{number}." for number in range(_frozen_blocks(base, depth), len(blocks)))
    targets = [name for name in adaptable_layers(base) if name.startswith(upper) and not stays_frozen(base, name)]
    if not targets:
        raise PawlError(f"engine.model has no linear layers that can take an adapter at a learner.depth of {depth:g}")
    return targets


def stays_frozen(base: Any, name: str) -> bool:
    """Whether this linear layer gets no adapter at any depth."""
    parent, _, own = name.rpartition(".")
    # The least change to a router can send a token to other experts, so no step size is safe.
    routes = own == "gate" or "router" in name.split(".")
    # Where keys serve as values too (Gemma 4), vLLM keeps two copies of the layer and would adapt only one.
    doubles = own == "k_proj" and getattr(base.get_submodule(parent), "use_alternative_attention", False)
    # In latent attention, vLLM 0.32 decodes with this layer's base weights, which it folds into others at start-up.
    return routes or doubles or own == "kv_b_proj"


def _frozen_blocks(base: Any, depth: float) -> int:
    blocks: int = base.config.get_text_config().num_hidden_layers
    return blocks - math.ceil(depth * blocks)
