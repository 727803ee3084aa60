"""Applies PEFT's LoRA adapters, a different one to each run of tokens in a step."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from _pawl_core import ApiError, first_line
from _pawl_core.modeling import adaptable_layers, text_adapter_weights
from _pawl_core.models import suits_onednn

_UNSUPPORTED = ("use_dora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    # For each layer: A as [in_features, rank], and B as [rank, out_features] with the scale folded in.
    weights: dict[str, tuple[Tensor, Tensor]]
    # Part of the prefix cache's key. Each load gets a new id, so a reused name never meets stale entries.
    id: int = field(default_factory=itertools.count(1).__next__)


class LoraLayers:
    """Replaces a model's linear layers with ones that add the adapters in `spans`."""

    def __init__(self, model: Any, max_rank: int) -> None:
        self._model = model
        self._device = model.device
        self._max_rank = max_rank
        # Which adapter applies to which tokens of the current step.
        self.spans: list[tuple[Adapter, slice]] = []
        layers = adaptable_layers(model)
        self._shapes = {name: (layer.in_features, layer.out_features) for name, layer in layers.items()}
        for name, layer in layers.items():
            model.set_submodule(name, _LoraLinear(layer, name, self))
        model.set_output_embeddings(_LoraLinear(model.get_output_embeddings(), "head", self))

    def read(self, path: Path) -> Adapter:
        if not (path / "adapter_config.json").is_file():
            raise ApiError(404, f"No adapter was found at {path}.", param="lora_path")
        try:
            config = PeftConfig.from_pretrained(str(path))
            tensors = text_adapter_weights(self._model, load_file(path / "adapter_model.safetensors"))
            return Adapter(path, self._weights(config, tensors))
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ApiError(400, f"The adapter at {path} cannot be loaded: {first_line(error)}") from error

    def _weights(self, config: PeftConfig, tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        if not isinstance(config, LoraConfig) or any(getattr(config, option) for option in _UNSUPPORTED):
            raise ValueError(f"only plain LoRA is served, without {', '.join(_UNSUPPORTED)}")
        if config.r > self._max_rank:
            raise ValueError(f"its rank is {config.r}, and engine.max_lora_rank is {self._max_rank}")
        scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
        weights = {}
        for name, (inputs, outputs) in self._shapes.items():
            down, up = (tensors.pop(f"base_model.model.{name}.lora_{half}.weight", None) for half in "AB")
            if down is None and up is None:
                continue
            if down is None or up is None or (down.shape, up.shape) != ((config.r, inputs), (outputs, config.r)):
                raise ValueError(f"its weights for {name} do not fit this model")
            if not (down.isfinite().all() and up.isfinite().all()):
                raise ValueError(f"its weights for {name} are not finite")
            weights[name] = (down.float().T.to(self._device), (up.float() * scale).T.contiguous().to(self._device))
        if tensors or not weights:
            raise ValueError(f"its weights match no layer of this model: {next(iter(tensors), 'it has none')}")
        return weights


class _LoraLinear(nn.Module):
    def __init__(self, linear: nn.Linear, name: str, layers: LoraLayers) -> None:
        super().__init__()
        self._name = name
        self._layers = layers
        self.bias = linear.bias
        self.weight = linear.weight.data
        # oneDNN's blocked layout doubles a CPU's speed at the batch sizes of decoding.
        if suits_onednn(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 16)
            del linear.weight

    def forward(self, x: Tensor) -> Tensor:
        """Maps [1, tokens, in_features] to [1, tokens, out_features]."""
        y: Tensor
        if self.weight.is_mkldnn:
            y = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        else:
            y = nn.functional.linear(x, self.weight, self.bias)
        for adapter, span in self._layers.spans:
            if pair := adapter.weights.get(self._name):
                y.view(-1, y.shape[-1])[span].addmm_(x.reshape(-1, x.shape[-1])[span] @ pair[0], pair[1])
        return y
