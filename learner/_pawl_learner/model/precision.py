"""Runs a bf16 model in float32, without holding all of its weights in float32 at once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def upcast(model: nn.Module) -> Iterator[None]:
    originals: dict[nn.Parameter, Tensor] = {}

    def widen(part: nn.Module, _: object) -> None:
        for weight in part.parameters():
            if weight.dtype == torch.bfloat16:
                originals[weight] = weight.data
                weight.data = weight.data.float()

    def restore(*_: object) -> None:
        while originals:
            weight, original = originals.popitem()
            weight.data = original

    with ExitStack() as stack:
        stack.callback(restore)
        for part in _parts(model):
            stack.enter_context(part.register_forward_pre_hook(widen))
            stack.enter_context(part.register_forward_hook(restore))
        yield


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The modules to upcast one at a time. A block goes whole, since some read their layers' weights directly."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList):
        yield from children
    elif not children:
        yield module
    else:
        for child in children:
            yield from _parts(child)
