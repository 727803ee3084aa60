"""Runs a model's frozen linear layers through oneDNN. Torch would use MKL, at half the speed on AMD's CPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from pawl_core._models import suits_onednn


class _Product(torch.autograd.Function):
    """oneDNN's kernel has no backward pass of its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.saved_tensors[0], None, None


class _FrozenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return y


def use_onednn(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and suits_onednn(layer.weight) and _is_frozen_float32(layer.weight):
            layer.__class__ = _FrozenLinear


def _is_frozen_float32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and not weight.requires_grad
