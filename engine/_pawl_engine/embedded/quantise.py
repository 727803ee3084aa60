"""Rounds weights to 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A matrix is turned into float32 in blocks of this many weights, so that no copy of a whole vocabulary is made.
_BLOCK_WEIGHTS = 2**20
_MAX_LEVEL = 127
# Columns are rounded this many at a time. Fewer is slower, and hardly more exact.
_COLUMNS_AT_ONCE = 128
# How much a weight's own error counts, beside the error of the outputs on the sample, which is small.
_DAMPING = 0.25
# An activation is massive if it is this many times a typical token's largest.
_MASSIVE = 50
_MAX_MASSIVE_COLUMNS = 8
# A remainder lies within half a level either way, and is stored as a whole number of these parts of a level.
_PARTS = 14


@dataclass(frozen=True)
class Int8Weights:
    levels: Tensor  # [outputs, inputs], in int8.
    scales: Tensor  # [outputs]


def row_blocks(weight: Tensor) -> tuple[Tensor, ...]:
    blocks: tuple[Tensor, ...] = weight.split(max(_BLOCK_WEIGHTS // weight.shape[1], 1))
    return blocks


def round_to_nearest(weight: Tensor) -> Int8Weights:
    levels, scales = weight.new_empty(weight.shape, dtype=torch.int8), []
    for source, target in zip(row_blocks(weight), row_blocks(levels), strict=True):
        scales.append(_row_scales(source))
        target.copy_((source / scales[-1][:, None]).round_())
    return Int8Weights(levels, torch.cat(scales))


class Remainders:
    """What `round_to_nearest` took from each weight, in 4 bits."""

    def __init__(self, weight: Tensor, rounded: Int8Weights) -> None:
        self._steps = rounded.scales / _PARTS
        self._packed = weight.new_empty(len(weight), weight.shape[1] // 2, dtype=torch.uint8)
        rows = len(row_blocks(weight)[0])
        whole = (weight, rounded.levels, rounded.scales[:, None], self._packed)
        for source, levels, scales, target in zip(*(each.split(rows) for each in whole), strict=True):
            codes = (source / scales).sub_(levels).mul_(_PARTS).round_().add_(_PARTS // 2).to(torch.uint8)
            low, high = codes.chunk(2, 1)
            target.copy_(low | high << 4)

    def rows(self, ids: Tensor) -> Tensor:
        """Maps [...] to [..., inputs], in float32."""
        packed = self._packed[ids]
        return torch.cat([packed & 15, packed >> 4], -1).float().sub_(_PARTS // 2).mul_(self._steps[ids, None])


def massive_columns(sample: Tensor) -> Tensor:
    """The indices of the columns in which some token of `sample` [tokens, inputs] has a massive activation.

    Many models give one to a sequence's first token, to which all later ones attend. It magnifies its column's
    rounding error thousands of times, and so shifts every reply the same way.
    """
    sizes = sample.abs()
    peaks = sizes.amax(0).topk(min(_MAX_MASSIVE_COLUMNS, sample.shape[1]))
    columns: Tensor = peaks.indices[peaks.values > _MASSIVE * sizes.amax(1).median()]
    return columns


def round_for_inputs(weight: Tensor, sample: Tensor) -> tuple[Int8Weights, Tensor]:
    """Rounds so that outputs change least for inputs like `sample` [tokens, inputs].

    Returns the weights, and factors [inputs] by which inputs must be multiplied first. Columns with large inputs get
    finer steps, as in AWQ. Then each block of columns makes up for the error of those before it, as in GPTQ.
    """
    sample = sample / sample.norm(dim=1, keepdim=True).clamp_(min=1e-20)
    energy = _floored(sample.square().sum(0))
    stretch = (energy / _floored(sum(block.float().square().sum(0) for block in row_blocks(weight)))) ** 0.125  # type: ignore[arg-type]
    stretch /= stretch.median()
    sample, energy = sample / stretch, energy / stretch**2
    # The columns that matter most go first, while there are many left to make up for them.
    order = energy.argsort(descending=True, stable=True)
    columns = sample[:, order].split(_COLUMNS_AT_ONCE, 1)
    gains = _gains(columns, energy[order].split(_COLUMNS_AT_ONCE))
    levels, scales = weight.new_empty(weight.shape, dtype=torch.int8), []
    for source, target in zip(row_blocks(weight), row_blocks(levels), strict=True):
        stretched = source * stretch
        scales.append(_row_scales(stretched))
        exact = stretched.div_(scales[-1][:, None]).T[order]  # [inputs, rows]
        # What the columns so far have added to each output on the sample: [tokens, rows].
        error = sample.new_zeros(len(sample), len(source))
        for part, inputs, gain in zip(exact.split(_COLUMNS_AT_ONCE), columns, gains, strict=True):
            rounded = torch.addmm(part, gain, error, alpha=-1).round_().clamp_(-_MAX_LEVEL, _MAX_LEVEL)
            error.addmm_(inputs, rounded - part)
            part.copy_(rounded)
        target.copy_(exact[order.argsort()].T)
    return Int8Weights(levels, torch.cat(scales)), 1 / stretch


def _gains(columns: tuple[Tensor, ...], energies: tuple[Tensor, ...]) -> list[Tensor]:
    """For each block, the matrix [columns, tokens] that maps an error on the sample to the block's correction.

    It is ridge regression on this block and all later ones, solved over the tokens, which are fewer than the inputs.
    """
    gram, gains = torch.eye(len(columns[0]), device=columns[0].device), []
    for inputs, energy in zip(reversed(columns), reversed(energies), strict=True):
        weighted = inputs / (_DAMPING * energy)
        gram.addmm_(weighted, inputs.T)
        gains.append(torch.cholesky_solve(weighted, torch.linalg.cholesky(gram)).T)
    return gains[::-1]


def _floored(energy: Tensor) -> Tensor:
    """A column that is silent in the sample may not be so elsewhere."""
    return energy + (0.05 * energy.mean() + 1e-20)


def _row_scales(weight: Tensor) -> Tensor:
    return (weight.abs().amax(1).float() / _MAX_LEVEL).clamp_(min=torch.finfo().tiny)
