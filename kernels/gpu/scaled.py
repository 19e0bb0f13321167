# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Activations for FP8 tensor cores, and torch's matmul of them.

Each row is scaled by its own largest element in each of the weights' groups, so it is rounded alike
in any batch.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu import dependent
from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.packing import SCALE_BLOCK, Matrices, PackedFormat
from shardwell.kernels.shapes import FP8_MAX

_MAX = tl.constexpr(FP8_MAX)
#: Of cuBLAS's sides. With scales by block that goes for the number of rows too.
_ALIGNMENT = 16


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def _quantize(
    codes, scales, x, rows, padded_rows, groups,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """``GROUPS`` groups, of one row or of several. Rows beyond those of ``x`` become zeros."""
    dependent.wait(launch_pdl)
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    row = index // groups
    column = tl.arange(0, WIDTH)[None, :]
    at = index.to(tl.int64)[:, None] * GROUP + column
    real = (row < rows)[:, None]
    largest = tl.full([GROUPS], 1e-30, tl.float32)  # so that a group of zeros has a scale
    for start in tl.static_range(0, GROUP, WIDTH):
        values = tl.load(x + at + start, real & (column < GROUP - start), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(values), 1))
    # The maximum passes over NaN, but e4m3 has a code for it. Infinity becomes that too, times 0.
    scale = largest / _MAX
    inverse = (1 / scale)[:, None]
    for start in tl.static_range(0, GROUP, WIDTH):
        values = tl.load(x + at + start, real & (column < GROUP - start), 0.0).to(tl.float32)
        inside = (row < padded_rows)[:, None] & (column < GROUP - start)
        tl.store(codes + at + start, (values * inverse).to(tl.float8e4nv), inside)
    tl.store(scales + index % groups * padded_rows + row, scale, row < padded_rows)


def quantize(card: Card, x: Tensor, group: int, alignment: int = 1) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and float32 ``[groups, rows]`` scales. Rows are padded to ``alignment``."""
    rows, groups = ceil_div(len(x), alignment) * alignment, x.shape[1] // group
    codes = x.new_empty(rows, x.shape[1], dtype=torch.float8_e4m3fn)
    scales = x.new_empty(groups, rows, dtype=torch.float32)
    width = min(power_of_two(group), 16_384)
    together = max(2048 // width, 1)
    _quantize[(ceil_div(rows * groups, together),)](
        codes, scales, x, len(x), rows, groups, group, together, width,
        num_warps=max(width // 1024, 4), launch_pdl=card.launches_early,
    )  # fmt: skip
    return codes, scales


def suits_torch(card: Card, matrix: Matrices) -> bool:
    if matrix.format != PackedFormat.E4M3 or matrix.outputs % _ALIGNMENT:
        return False
    by_block = matrix.scale_columns == SCALE_BLOCK and card.scales_blocks
    return by_block or matrix.scale_columns == matrix.columns


def linear(card: Card, x: Tensor, matrix: Matrices, bias: Tensor | None) -> Tensor:
    """By ``scaled_mm``, which wants both operands' columns contiguous, and scales by group."""
    assert matrix.scales is not None
    kinds, by_row = F.ScalingType, matrix.scale_columns == matrix.columns
    codes, scales = quantize(card, x, matrix.scale_columns, 1 if by_row else _ALIGNMENT)
    if by_row:
        scaling = scales.view(-1, 1), kinds.RowWise, matrix.scales[0], kinds.RowWise
    elif matrix.block_scales is None:
        scaling = scales.T, kinds.BlockWise1x128, matrix.scales[0].T, kinds.BlockWise1x128
    else:
        scaling = scales.T, kinds.BlockWise1x128, matrix.block_scales.T, kinds.BlockWise128x128
    out = F.scaled_mm(codes, matrix.values[0].T, *scaling, output_dtype=x.dtype)[: len(x)]
    return out if bias is None else out.add_(bias)  # which not every recipe can do by itself
