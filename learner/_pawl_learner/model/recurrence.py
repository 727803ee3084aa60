"""Runs recurrent mixers over a prefix tree: each stretch of tokens once, from the state that its prefix left."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from _pawl_learner.model.packing import Branches


class _State:
    """Stands in for the transformers cache of one mixer. That one is written in place, so no gradient could pass."""

    def __init__(self) -> None:
        # A mixer may have several states of each kind, which it numbers.
        self._conv: dict[int, Tensor] = {}
        self._recurrent: dict[int, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._conv.get(state_idx)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Returns `inputs` [1, channels, tokens], after the earlier ones that the convolution reaches."""
        if state_idx in self._conv:
            inputs = torch.cat([self._conv[state_idx], inputs], dim=-1)
        self._conv = self._conv | {state_idx: inputs[..., -conv_kernel_size:]}
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._recurrent.get(state_idx)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self._recurrent = self._recurrent | {state_idx: state}
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


def follow_branches(mixer: nn.Module) -> None:
    """From now on, the mixer reads its tokens as a tree in any pass that is given `branches`."""
    mixer.forward = partial(_over_tree, mixer.forward)


def _over_tree(
    forward: Callable[..., Tensor], hidden_states: Tensor, branches: Branches | None = None, **options: Any
) -> Tensor:
    """`hidden_states` and the result are [1, tree tokens, hidden size]."""
    if branches is None or len(branches.segments) == 1:
        return forward(hidden_states, **options)
    # After each segment: the state, and any token that the state does not hold yet.
    ends: dict[int | None, tuple[_State, list[Tensor]]] = {None: (_State(), [])}
    outputs = []
    parts = hidden_states.split([segment.length for segment in branches.segments], dim=1)
    for number, (segment, part) in enumerate(zip(branches.segments, parts, strict=True)):
        before, pending = ends[segment.parent]
        inputs, state = torch.cat([*pending, part], dim=1), copy(before)
        if inputs.shape[1] > 1:
            outputs.append(forward(inputs, **options | {"cache": state})[:, -segment.length :])
            ends[number] = (state, [])
        else:
            # One token would go to the kernels for decoding, which have no backward pass. Padding spoils the state.
            outputs.append(forward(pad(inputs, (0, 0, 0, 1)), **options | {"cache": state})[:, :1])
            ends[number] = (before, [inputs])
    return torch.cat(outputs, dim=1)
