# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Matrix products straight from packed weights, for linear layers and for groups of experts.

Weights are the left operand, which tensor cores take from registers, so they are unpacked where
they are used and a batch of one row wastes only the narrow side of a tile. Codes become exact
small numbers, their products add up in float32, and the scale is applied to that sum: no
intermediate is ever a float16 that could overflow.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.packing import ZERO_BITS, Format, Matrices

_DENSE = tl.constexpr(Format.DENSE.value)
_INT4 = tl.constexpr(Format.INT4.value)
_INT8 = tl.constexpr(Format.INT8.value)
_INT4_ZERO = tl.constexpr((1 << ZERO_BITS[Format.INT4]) - 1)
_INT8_ZERO = tl.constexpr((1 << ZERO_BITS[Format.INT8]) - 1)


@triton.jit
def _unpack(
    values, scales, step, steps_per_group, output, outputs,
    FORMAT: tl.constexpr, STEP: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """One step of some outputs: ``[outputs, STEP]`` exact numbers, and the scale of each row.

    Integers are placed in the mantissa of a power of two, which is then subtracted along with the
    zero point. The instruction that converts an integer is too slow to keep up with memory.
    """
    OUTPUTS: tl.constexpr = output.shape[0]
    BYTES: tl.constexpr = STEP // 2 if FORMAT == _INT4 else STEP
    inside = output < outputs
    at = (step.to(tl.int64) * outputs + output)[:, None] * BYTES + tl.arange(0, BYTES)[None, :]
    codes = tl.load(values + at, inside[:, None], 0)
    word = tl.load(scales + (step // steps_per_group).to(tl.int64) * outputs + output, inside, 0)
    if FORMAT == _INT4:
        codes = codes.reshape(OUTPUTS, 4, BYTES // 4).permute(0, 2, 1).reshape(OUTPUTS, BYTES)
        codes = tl.join(codes & 15, codes >> 4).reshape(OUTPUTS, STEP)
        zero = (word & _INT4_ZERO)[:, None]
        word &= ~_INT4_ZERO
    else:
        codes = codes.reshape(OUTPUTS, 4, BYTES // 8, 2).permute(0, 2, 1, 3).reshape(OUTPUTS, STEP)
        if FORMAT == _INT8:
            zero = (word & _INT8_ZERO)[:, None]
            word &= ~_INT8_ZERO

    if FORMAT != _INT4 and FORMAT != _INT8:
        # With its exponent in the low four bits of float16's five, e4m3 reads as 1/256 of itself.
        bits = codes.to(tl.uint16)
        numbers = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        numbers = numbers.to(tl.float32).to(DTYPE)
    elif DTYPE == tl.float16 or (DTYPE == tl.bfloat16 and FORMAT == _INT4):
        BASE: tl.constexpr = 0x6400 if DTYPE == tl.float16 else 0x4300  # 1024 and 128
        numbers = (codes.to(tl.int16) | BASE).to(DTYPE, bitcast=True)
        numbers -= (zero | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        wide = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)  # 2**23
        numbers = (wide - (zero | 0x4B000000).to(tl.float32, bitcast=True)).to(DTYPE)
    return numbers, word.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "fan_out", "steps_per_group", "row_weights"])
def _product(
    out, x, values, scales, bias, tile_rows, tile_matrices, row_weights,
    rows, fan_out, outputs, columns, steps_per_group,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One tile of ``out[rows, splits, outputs]``, from one split of the columns."""
    tile = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    steps = tl.cdiv(columns, STEP)
    row = tile * ROWS + tl.arange(0, ROWS)
    if tile_matrices is not None:
        matrix = tl.load(tile_matrices + tile).to(tl.int64)
        if matrix < 0:
            return
        row = tl.load(tile_rows + row)
        source = row // fan_out
        values += (
            matrix * outputs * steps * (STEP // 2)
            if FORMAT == _INT4
            else matrix * outputs * columns
        )
        if scales is not None:
            scales += matrix * outputs * (steps // steps_per_group)
    else:
        source = row
    real = row < rows
    x += source.to(tl.int64)[None, :] * columns

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        column = step * STEP + tl.arange(0, STEP)
        if FORMAT == _DENSE:
            inputs = tl.load(x + column[:, None], real[None, :] & (column < columns)[:, None], 0.0)
            at = output.to(tl.int64)[:, None] * columns + column[None, :]
            inside = (output < outputs)[:, None] & (column < columns)[None, :]
            total = tl.dot(tl.load(values + at, inside, 0.0), inputs, total, input_precision="ieee")
        else:
            inputs = tl.load(x + column[:, None], real[None, :], 0.0)
            numbers, scale = _unpack(
                values, scales, tl.cast(step, tl.int32), steps_per_group, output, outputs,
                FORMAT, STEP, inputs.dtype,
            )  # fmt: skip
            total += tl.dot(numbers, inputs, input_precision="ieee") * scale[:, None]

    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)[:, None]
    if row_weights is not None:
        total *= tl.load(row_weights + row, real, 0.0)[None, :]
    at = (row.to(tl.int64) * splits + split)[None, :] * outputs + output[:, None]
    tl.store(out + at, total, real[None, :] & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["steps_per_group"])
def _dequantize(
    out, values, scales, outputs, columns, steps_per_group,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    step = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    numbers, scale = _unpack(
        values, scales, step, steps_per_group, output, outputs, FORMAT, STEP, tl.float32
    )
    at = output.to(tl.int64)[:, None] * columns + (step * STEP + tl.arange(0, STEP))[None, :]
    tl.store(out + at, numbers * scale[:, None], (output < outputs)[:, None])


@dataclass(frozen=True)
class Groups:
    """Rows sorted into tiles, each of which multiplies one matrix of a stack."""

    rows: int
    tile_rows: Tensor  # [tiles, rows in a tile]; ``rows`` marks an empty place
    tile_matrices: Tensor  # [tiles]; -1 marks an empty tile


def tile_height(rows: int, dtype: torch.dtype) -> int:
    """Rows in a tile, for a matrix that is expected to meet ``rows`` of them."""
    return 16 if dtype == torch.float32 else min(max(power_of_two(rows), 16), 64)


def _tile_width(height: int, dtype: torch.dtype) -> int:
    return 32 if dtype == torch.float32 else 128 if height == 64 else 64


def count_splits(
    card: Card, matrices: Matrices, tiles: int, height: int, dtype: torch.dtype
) -> int:
    """Into how many parts to cut the columns, so that ``tiles`` of rows fill the card."""
    programs = tiles * ceil_div(matrices.outputs, _tile_width(height, dtype))
    wanted = (1 if height == 64 else 4) * card.processors
    return max(min(wanted // programs, matrices.columns // 256, 16), 1)


def _steps_per_group(matrices: Matrices) -> int:
    return 1 if matrices.scales is None else matrices.values.shape[1] // matrices.scales.shape[1]


def multiply(
    card: Card,
    x: Tensor,
    matrices: Matrices,
    splits: int,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """``[rows, splits, outputs]``, whose sum over the splits is the product.

    With ``groups``, each row of ``x`` stands for ``groups.rows / len(x)`` consecutive rows.
    """
    if groups is None:
        rows, height = len(x), tile_height(len(x), x.dtype)
        tiles = ceil_div(rows, height)
    else:
        rows, (tiles, height) = groups.rows, groups.tile_rows.shape
    width = _tile_width(height, x.dtype)
    out = x.new_empty(rows, splits, matrices.outputs, dtype=dtype)
    _product[tiles, ceil_div(matrices.outputs, width), splits](
        out, x, matrices.values, matrices.scales, bias,
        groups and groups.tile_rows, groups and groups.tile_matrices, row_weights,
        rows, rows // max(len(x), 1), matrices.outputs, matrices.columns,
        _steps_per_group(matrices),
        matrices.format.value, height, width, matrices.step or 128 // x.element_size(),
        num_warps=8 if height == 64 else 4, num_stages=4 if card.roomy or height < 64 else 3,
    )  # fmt: skip
    return out


def dequantize(matrix: Matrices, dtype: torch.dtype) -> Tensor:
    """The dense ``[outputs, columns]`` form of a single quantised matrix."""
    out = matrix.values.new_empty(matrix.outputs, matrix.columns, dtype=dtype)
    _dequantize[matrix.columns // matrix.step, ceil_div(matrix.outputs, 32)](
        out, matrix.values, matrix.scales, matrix.outputs, matrix.columns,
        _steps_per_group(matrix), matrix.format.value, 32, matrix.step,
    )  # fmt: skip
    return out
