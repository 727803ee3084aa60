"""Speeds a model's frozen linear layers up on a CPU, where they take two thirds of training."""

from typing import Any

import torch
from torch import Tensor, nn

from _pawl_core.models import suits_onednn

# In a smaller layer, converting to bf16 costs more than it saves.
_MIN_BF16_WEIGHTS = 2**18


class _Product(torch.autograd.Function):
    """Torch would use MKL, at half the speed on AMD's CPUs. oneDNN's kernel has no backward pass of its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        context.save_for_backward(weight)
        context.dtype = dtype
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(dtype), weight.to(dtype), None, "none", [], "").float()
        return y if bias is None else y + bias

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight: Tensor = context.saved_tensors[0]
        return (gradient.to(context.dtype) @ weight.to(context.dtype)).float(), None, None, None


class _FrozenLinear(nn.Linear):
    gradient_dtype: torch.dtype

    def forward(self, x: Tensor) -> Tensor:
        # A gradient can bear the rounding. What measures a version must agree with the engine.
        dtype = self.gradient_dtype if x.requires_grad else torch.float32
        y: Tensor = _Product.apply(x, self.weight, self.bias, dtype)  # type: ignore[no-untyped-call]
        return y


def cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def use_onednn(model: nn.Module, *, bf16_gradients: bool = False) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and suits_onednn(layer.weight) and _is_frozen_float32(layer.weight):
            layer.__class__ = _FrozenLinear
            pays = bf16_gradients and layer.weight.numel() >= _MIN_BF16_WEIGHTS
            vars(layer)["gradient_dtype"] = torch.bfloat16 if pays else torch.float32


def _is_frozen_float32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and not weight.requires_grad
