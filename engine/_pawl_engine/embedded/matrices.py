"""The forms in which the engine holds a weight matrix, each with the kernels that multiply by it.

Activations are float32 between layers, whatever the form. Every form treats each token by itself, so a request's
logprobs do not depend on what shares its step, beyond rounding.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from _pawl_core.models import suits_onednn
from _pawl_engine.embedded.quantise import (
    Int8Weights,
    Remainders,
    massive_columns,
    round_for_inputs,
    round_to_nearest,
    row_blocks,
)

# `VnniTable` multiplies in blocks with this many results.
_BLOCK_SUMS = 2**17
# Up to this many tokens, torch's weight-only kernel is quicker than dequantising the matrix.
_FEW_TOKENS = 24
# For more tokens, it is dequantised in parts of this size.
_DEQUANTISED_WEIGHTS = 2**22
# This many of a token's highest logits are refined, which is more than a request can have listed.
_REFINED_LOGITS = 24

# An activation is rounded to an integer of at most this size. Adding `_OFFSET` makes each of its bytes unsigned.
_LEVELS = 127 * 256
_OFFSET = torch.tensor(128 * 256 + 128 + 0.5)
_BYTE_BITS = torch.tensor(8, dtype=torch.int32)
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.long)


class Matrix(Protocol):
    weight: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        """Maps [tokens, inputs] to a new tensor [tokens, outputs], both in float32."""


class Table(Matrix, Protocol):
    """A matrix whose rows can be read, so that it can be the embedding and the output head at once."""

    def rows(self, ids: Tensor) -> Tensor:
        """Maps [...] to [..., inputs], in float32."""


class FloatTable:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def multiply(self, x: Tensor) -> Tensor:
        return linear(x.to(self.weight.dtype), self.weight).float()

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids].float()


class BlockedFloat32:
    """oneDNN's blocked layout doubles an x86 CPU's speed at the batch sizes of decoding."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)

    def multiply(self, x: Tensor) -> Tensor:
        return _onednn_linear(x, self.weight)


class Int8Table:
    """8-bit weights with a scale for each row, on any processor."""

    def __init__(self, rounded: Int8Weights) -> None:
        self.weight = weight = rounded.levels
        self._scales = rounded.scales
        # On x86, torch's weight-only kernel is vectorised for bf16 alone. Its result then has that precision too.
        self._ones = torch.ones_like(self._scales, dtype=torch.bfloat16 if suits_onednn(weight) else torch.float32)
        self._linear = _onednn_linear if suits_onednn(weight) else linear

    def multiply(self, x: Tensor) -> Tensor:
        # That kernel reads whole vectors, and would run past the end of a row of another length.
        if len(x) <= _FEW_TOKENS and x.shape[1] % 32 == 0:
            sums = torch._weight_int8pack_mm(x.to(self._ones.dtype).contiguous(), self.weight, self._ones)
            return sums * self._scales
        padded = pad(x, (0, 0, 0, _padded(len(x)) - len(x)))
        parts = self.weight.split(max(_DEQUANTISED_WEIGHTS // x.shape[1], 1))
        products = [self._linear(padded, part.float())[: len(x)] for part in parts]
        return (torch.cat(products, 1) if len(parts) > 1 else products[0]).mul_(self._scales)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids] * self._scales[ids, None]


class VnniTable(Int8Table):
    """The same, multiplied as `BlockedInt8` is. It is a third slower than that, and needs AVX-512 VNNI."""

    def __init__(self, rounded: Int8Weights) -> None:
        super().__init__(rounded)
        self._level_scales = self._scales / _LEVELS

    def multiply(self, x: Tensor) -> Tensor:
        halves, largest = _split_into_bytes(x, len(x))
        # Flipping the top bit takes 128 from each byte, and this kernel takes signed ones.
        signed = halves.flatten(0, 1).bitwise_xor_(128).view(torch.int8)
        y = x.new_empty(len(x), len(self.weight))
        # In blocks, since the sums for a whole vocabulary would take four times the memory of the result.
        width = max(_BLOCK_SUMS // len(x), 1)
        for weight, target in zip(self.weight.split(width), y.split(width, 1), strict=True):
            high, low = torch._int_mm(signed, weight.T).float().unflatten(0, (-1, 2)).unbind(1)
            torch.add(low, high, alpha=256, out=target)
        return y.mul_(largest).mul_(self._level_scales)


class BlockedInt8:
    """8-bit weights in oneDNN's layout, for a CPU with VNNI, which multiplies bytes four times as fast as floats.

    One byte is too coarse for activations, of which a few are hundreds of times the rest. So each is rounded to 16
    bits, and its high and its low byte go through the kernel as two tokens.
    """

    def __init__(self, rounded: Int8Weights) -> None:
        self._scales = rounded.scales / _LEVELS
        # The kernel takes unsigned bytes, and this takes away what their offset of 128 adds.
        self._bias = -128 * self._scales * torch.cat([block.float().sum(1) for block in row_blocks(rounded.levels)])
        self.weight = torch.ops.onednn.qlinear_prepack(rounded.levels, None)
        self._kernel = torch.ops.onednn.qlinear_pointwise.default

    def multiply(self, x: Tensor) -> Tensor:
        halves, largest = _split_into_bytes(x, _padded(x.shape[0]))
        products = self._kernel(
            halves, 1.0, 0, self.weight, self._scales, _NO_ZERO_POINT, self._bias, 1.0, 0, torch.float32, "none", [], ""
        )
        return _join(products, largest)


class FittedInt8:
    """8-bit weights that were rounded for inputs like `sample` [tokens, inputs].

    Columns that meet massive activations stay in float32, as in LLM.int8().
    """

    def __init__(self, weight: Tensor, sample: Tensor) -> None:
        self._massive = massive_columns(sample)
        self._unrounded = weight[:, self._massive].T.float()
        rounded, factors = round_for_inputs(weight, sample.index_fill(1, self._massive, 0))
        self._input_factors = factors.index_fill(0, self._massive, 0)
        self._matrix = _int8_matrix(rounded)
        self.weight = self._matrix.weight

    def multiply(self, x: Tensor) -> Tensor:
        y = self._matrix.multiply(x * self._input_factors)
        return y.addmm_(x[:, self._massive], self._unrounded) if self._massive.numel() else y


class RefinedHead:
    """An output head in 8 bits, whose highest logits are computed with 4 bits more.

    A row's rounding error favours or disfavours its token in much the same way in every reply, so it does not average
    out as that of the blocks does.
    """

    def __init__(self, coarse: Matrix, remainders: Remainders) -> None:
        self.weight = coarse.weight
        self._coarse = coarse
        self._remainders = remainders

    def multiply(self, x: Tensor) -> Tensor:
        y = self._coarse.multiply(x)
        top = y.topk(min(_REFINED_LOGITS, y.shape[1]), sorted=False).indices
        return y.scatter_add_(1, top, (self._remainders.rows(top) @ x[..., None])[..., 0])


class RefinedTable(RefinedHead):
    """The same as an embedding, whose rows are read with those 4 bits too."""

    _coarse: Table

    def rows(self, ids: Tensor) -> Tensor:
        return self._coarse.rows(ids) + self._remainders.rows(ids)


def as_table(weight: Tensor, dtype: str) -> Table:
    if dtype != "int8":
        return FloatTable(weight.to(getattr(torch, dtype)))
    rounded = round_to_nearest(weight)
    coarse = (VnniTable if _has(weight, "avx512_vnni") else Int8Table)(rounded)
    return RefinedTable(coarse, Remainders(weight, rounded))


def as_head(weight: Tensor, dtype: str) -> Matrix:
    if dtype != "int8":
        return as_matrix(weight, dtype)
    rounded = round_to_nearest(weight)
    return RefinedHead(_int8_matrix(rounded), Remainders(weight, rounded))


def as_matrix(weight: Tensor, dtype: str) -> Matrix:
    if dtype == "int8":
        return _int8_matrix(round_to_nearest(weight))
    if dtype == "float32" and suits_onednn(weight):
        return BlockedFloat32(weight.float())
    return as_table(weight, dtype)


def has_integer_kernels(device: torch.device) -> bool:
    example = torch.empty(0, device=device)
    return _has(example, "avx512_vnni") or _has(example, "avx_vnni")


def keeps_activations_precise(device: torch.device) -> bool:
    """Whether every product with 8-bit weights takes and gives more bits here than bf16 has."""
    example = torch.empty(0, device=device)
    return example.is_cpu and (_has(example, "avx512_vnni") or not suits_onednn(example))


def _int8_matrix(rounded: Int8Weights) -> Matrix:
    return BlockedInt8(rounded) if has_integer_kernels(rounded.levels.device) else Int8Table(rounded)


def _has(weight: Tensor, instructions: str) -> bool:
    return suits_onednn(weight) and bool(torch.cpu.get_capabilities().get(instructions))


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y


def _padded(tokens: int) -> int:
    """oneDNN compiles and keeps a kernel for each number of tokens, and all of them would take 300 MB."""
    multiple = 1 if tokens <= 2 else 4 if tokens <= 32 else 16 if tokens <= 128 else 32
    return -(-tokens // multiple) * multiple


def _split_into_bytes(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Maps [tokens, inputs] to its high and low bytes [rows, 2, inputs], and each token's scale [tokens, 1].

    Rows beyond the tokens hold anything.
    """
    tokens, inputs = x.shape
    largest = x.abs().amax(1, keepdim=True)
    levels = torch.addcdiv(_OFFSET, x, largest, value=_LEVELS).int()
    halves = torch.empty(rows, 2, inputs, dtype=torch.uint8)
    high, low = (halves if rows == tokens else halves[:tokens]).unbind(1)
    low.copy_(levels)
    high.copy_(levels.bitwise_right_shift_(_BYTE_BITS))
    return halves, largest


def _join(products: Tensor, largest: Tensor) -> Tensor:
    """Maps the products of the high and the low bytes [rows, 2, outputs] to [tokens, outputs]."""
    tokens = largest.shape[0]
    high, low = (products if products.shape[0] == tokens else products[:tokens]).unbind(1)
    return torch.add(low, high, alpha=256).mul_(largest)
