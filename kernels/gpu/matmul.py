# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Matmuls straight from packed weights, for linear layers and for groups of experts.

Weights are the left operand, which tensor cores take from registers, so they are unpacked where
they are used and a batch of one row wastes only the narrow side of a tile. Codes become exact
small numbers, their terms add up in float32, and the scale is applied to that sum: no
intermediate is ever a float16 that could overflow. An FP4 code times its group's scale is still
exact in 16 bits, so there only the scale of the whole row is left for the sum.

The tallest tiles have no registers for a second sum. There the codes are scaled first, which rounds
them to the weights of a 16-bit checkpoint. FP8 tensor cores take their codes as they are.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu import dependent, scaled
from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.packing import ZERO_BITS, Matrices, PackedFormat

_DENSE = tl.constexpr(PackedFormat.DENSE.value)
_INT4 = tl.constexpr(PackedFormat.INT4.value)
_FP8 = tl.constexpr(PackedFormat.FP8.value)
_FP4 = tl.constexpr(PackedFormat.FP4.value)
_E4M3 = tl.constexpr(PackedFormat.E4M3.value)
_TALL = tl.constexpr(128)
#: This many tiles of rows meet all the outputs before the next begin. Their inputs then stay in the
#: L2 cache, and those of one matrix read its weights at the same time.
_BAND = tl.constexpr(8)
_FP4_SHRINKAGE = tl.constexpr(128.0)
_INT4_ZERO = tl.constexpr((1 << ZERO_BITS[PackedFormat.INT4]) - 1)
_INT8_ZERO = tl.constexpr((1 << ZERO_BITS[PackedFormat.INT8]) - 1)


@triton.jit
def _halves(pairs, RUN: tl.constexpr):
    """The 16-bit halves of ``[outputs, words, ...]``, in the order of the columns."""
    OUTPUTS: tl.constexpr = pairs.shape[0]
    THREADS: tl.constexpr = 4 if pairs.shape[1] >= 4 else pairs.shape[1]
    STEP: tl.constexpr = 2 * pairs.numel // OUTPUTS
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    dealt = halves.reshape(OUTPUTS, THREADS, STEP // (THREADS * RUN), RUN)
    return dealt.permute(0, 2, 1, 3).reshape(OUTPUTS, STEP)


@triton.jit
def _centre_bfloat16(pairs, zero):
    """The low nibble of each half of ``pairs``, less ``zero``, as two bfloat16 values.

    This is the float16 case of ``_unpack`` with 128 for 1024. It is in PTX because the compiler
    takes six instructions over what needs two, and that would set the pace of a decode.
    """
    negated = zero | 0xC300
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 biased, one;
        lop3.b32 biased, $1, 0x000F000F, 0x43004300, 0xEA;
        mov.b32 one, 0x3F803F80;
        fma.rn.bf16x2 $0, biased, one, $2;
        }""",  # ((pairs & nibbles) | 128) * 1 + -(128 + zero)
        "=r,r,r",
        [pairs, negated << 16 | negated],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _unpack(words, scales, FORMAT: tl.constexpr, RUN: tl.constexpr, DTYPE: tl.constexpr):
    """One step of some outputs: ``[outputs, step]`` exact numbers, and the scale of each row.

    Integers are placed in the mantissa of a power of two, which is then subtracted along with the
    zero point. The instruction that converts an integer is too slow to keep up with memory.
    """
    if FORMAT == _FP8:
        # With its exponent in the low four bits of float16's five, e4m3 reads as 1/256 of itself.
        pairs = tl.join(words << 8, words)
        pairs = (pairs >> 1 & 0x3F803F80) | (pairs & ~0x7FFF7FFF)
        numbers = _halves(pairs, RUN).to(tl.float16, bitcast=True).to(DTYPE)
    else:
        if FORMAT == _INT4:
            pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
            zero = scales & _INT4_ZERO
        else:
            pairs = tl.join(words, words >> 8)
            zero = scales & _INT8_ZERO
        scales ^= zero
        if FORMAT == _INT4 and tl.bfloat16 == DTYPE:
            pairs = _centre_bfloat16(pairs, zero[:, None, None, None])
            numbers = _halves(pairs, RUN).to(DTYPE, bitcast=True)
        else:
            pairs &= 0x000F000F if FORMAT == _INT4 else 0x00FF00FF
            numbers = _halves(pairs | 0x64006400, RUN).to(tl.float16, bitcast=True)  # 1024 + code
            numbers -= (zero | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)[:, None]
            numbers = numbers.to(DTYPE)
    return numbers, scales.to(tl.float32, bitcast=True)


@triton.jit
def _unpack_fp4(
    words, scales, step, STEPS_PER_SCALE: tl.constexpr, RUN: tl.constexpr, DTYPE: tl.constexpr
):
    """One step of some outputs, times their groups' scales and over ``_FP4_SHRINKAGE``.

    A code's bits, moved to the same fields of a wider float, give a tiny fixed fraction of it. The
    scale is made as large as that type allows, which brings the product back into range.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    STEP: tl.constexpr = 8 * words.shape[1]
    GROUPS: tl.constexpr = 4 // STEPS_PER_SCALE
    scales >>= step % STEPS_PER_SCALE * (8 * GROUPS)
    small = scales[:, None] >> 8 * tl.arange(0, GROUPS)[None, :] & 0x7F
    small = (small << 7).to(tl.int16).to(tl.float16, bitcast=True)  # 1/256 of it
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    signs = pairs << 12 & ~0x7FFF7FFF
    if tl.bfloat16 == DTYPE:
        numbers = _halves(signs | (pairs << 6 & 0x01C001C0), RUN).to(DTYPE, bitcast=True)
        large = (small.to(tl.float32) * 2.0**127).to(DTYPE)
    else:
        numbers = _halves(signs | (pairs << 9 & 0x0E000E00), RUN).to(tl.float16, bitcast=True)
        large = (small.to(tl.float32) * 2.0**15).to(tl.float16)
    numbers = numbers.reshape(OUTPUTS, GROUPS, STEP // GROUPS) * large[:, :, None]
    return numbers.reshape(OUTPUTS, STEP).to(DTYPE)


@triton.jit(do_not_specialize=["rows", "fan_out", "row_weights"])
def _matmul(
    out, x, x_scales, values, scales, output_scales, bias, tile_rows, tile_matrices, row_weights,
    rows, fan_out, outputs, columns,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    WORDS: tl.constexpr, RUN: tl.constexpr, STEPS_PER_SCALE: tl.constexpr, STAGES: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """One tile of ``out[rows, splits, outputs]``, from one split of the columns."""
    dependent.wait(launch_pdl)
    blocks = tl.cdiv(outputs, OUTPUTS)
    program = tl.program_id(0)
    tiles = tl.num_programs(0) // blocks
    tile, block = tl.swizzle2d(program // blocks, program % blocks, tiles, blocks, _BAND)
    output = block * OUTPUTS + tl.arange(0, OUTPUTS)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    steps = tl.cdiv(columns, STEP)
    row = tile * ROWS + tl.arange(0, ROWS)
    source = row
    matrix = tl.full([], 0, tl.int64)
    if tile_matrices is not None:
        matrix = tl.load(tile_matrices + tile).to(tl.int64)
        if matrix < 0:
            return
        row = tl.load(tile_rows + row)
        source = row // fan_out
    real = row < rows
    held = output < outputs
    column = tl.arange(0, STEP)
    x += source.to(tl.int64)[None, :] * columns + column[:, None]
    if FORMAT == _DENSE or FORMAT == _E4M3:  # noqa: SIM109 (Triton has no ``in``)
        values += (matrix * outputs + output)[:, None] * columns + column[None, :]
    else:
        word = tl.arange(0, WORDS)[None, :]
        values += (matrix * steps * outputs + output)[:, None] * WORDS + word
    if FORMAT != _DENSE:
        groups = tl.cdiv(steps, STEPS_PER_SCALE) if STEPS_PER_SCALE else 1
        scales += matrix * groups * outputs + output

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    # Stages given here, rather than at the launch, also prefetch the scales.
    for step in tl.range(split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES):
        if FORMAT == _DENSE:
            inside = column < columns - step * STEP
            inputs = tl.load(x + step * STEP, real[None, :] & inside[:, None], 0.0)
            numbers = tl.load(values + step * STEP, held[:, None] & inside[None, :], 0.0)
            total = tl.dot(numbers, inputs, total, input_precision="ieee")
        elif FORMAT == _E4M3:
            inputs = tl.load(x + step * STEP, real[None, :], 0.0)
            numbers = tl.load(values + step * STEP, held[:, None], 0.0)
            if STEPS_PER_SCALE:
                group = step // STEPS_PER_SCALE
                factor = tl.load(scales + group * outputs, held, 0.0)
                x_factor = tl.load(x_scales + group * (rows // fan_out) + source, real, 0.0)
                total += tl.dot(numbers, inputs) * factor[:, None] * x_factor[None, :]
            else:  # Hopper's own FP8 sums keep only 14 bits, so each step's is added apart
                total = tl.dot(numbers, inputs, total, max_num_imprecise_acc=STEP)
        else:
            inputs = tl.load(x + step * STEP, real[None, :], 0.0)
            words = tl.load(values + tl.cast(outputs, tl.int64) * WORDS * step, held[:, None], 0)
            scale = tl.load(
                scales + tl.cast(outputs, tl.int64) * (step // STEPS_PER_SCALE), held, 0
            )
            if FORMAT == _FP4:
                numbers = _unpack_fp4(words, scale, step, STEPS_PER_SCALE, RUN, inputs.dtype)
                total = tl.dot(numbers, inputs, total, input_precision="ieee")
            else:
                numbers, factor = _unpack(words, scale, FORMAT, RUN, inputs.dtype)
                if ROWS >= _TALL:
                    total = tl.dot(numbers * factor.to(inputs.dtype)[:, None], inputs, total)
                else:
                    total += tl.dot(numbers, inputs, input_precision="ieee") * factor[:, None]

    own = matrix * outputs + output
    if not STEPS_PER_SCALE:
        total *= (
            tl.load(scales, held, 0.0)[:, None] * tl.load(x_scales + source, real, 0.0)[None, :]
        )
    if FORMAT == _FP4:
        total *= (tl.load(output_scales + own, held, 0.0) * _FP4_SHRINKAGE)[:, None]
    if bias is not None:
        total += tl.load(bias + own, held & (split == 0), 0.0).to(tl.float32)[:, None]
    if row_weights is not None:
        total *= tl.load(row_weights + row, real, 0.0)[None, :]
    at = (row.to(tl.int64) * splits + split)[None, :] * outputs + output[:, None]
    tl.store(out + at, total, real[None, :] & held[:, None])


@triton.jit
def _dequantize(
    out, values, scales, output_scales, outputs, columns, STEPS_PER_SCALE: tl.constexpr,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, WORDS: tl.constexpr,
    RUN: tl.constexpr,
):  # fmt: skip
    step = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    held = output < outputs
    at = (step * outputs + output)[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(values + at, held[:, None], 0)
    scale = tl.load(scales + step // STEPS_PER_SCALE * outputs + output, held, 0)
    if FORMAT == _FP4:
        numbers = _unpack_fp4(words, scale, tl.program_id(0), STEPS_PER_SCALE, RUN, tl.float32)
        factor = tl.load(output_scales + output, held, 0.0) * _FP4_SHRINKAGE
    else:
        numbers, factor = _unpack(words, scale, FORMAT, RUN, tl.float32)
    targets = (
        out + output.to(tl.int64)[:, None] * columns + step * STEP + tl.arange(0, STEP)[None, :]
    )
    tl.store(targets, numbers * factor[:, None], held[:, None])


@dataclass(frozen=True)
class Groups:
    """Rows sorted into tiles, each of which multiplies one matrix of a stack."""

    rows: int
    tile_rows: Tensor  # [tiles, rows in a tile]; ``rows`` marks an empty place
    tile_matrices: Tensor  # [tiles]; -1 marks an empty tile


def tile_height(card: Card, matrices: Matrices, rows: int, dtype: torch.dtype) -> int:
    """Rows in a tile, for a matrix that is expected to meet ``rows`` of them."""
    if dtype == torch.float32:
        return 16
    # FP8's two sums and FP4's unpacking fit only where the inputs need no registers.
    large = card.roomy and card.capability >= 90
    fits = large or matrices.format not in (PackedFormat.E4M3, PackedFormat.FP4)
    if rows > 256 and fits and card.uses_tensor_cores(dtype):
        return 128
    return min(max(power_of_two(rows), 16), 64)


def _tile_width(card: Card, height: int, dtype: torch.dtype) -> int:
    if not card.uses_tensor_cores(dtype):
        return 32
    return 128 if height >= 64 else 64


def count_splits(
    card: Card, matrices: Matrices, tiles: int, height: int, dtype: torch.dtype
) -> int:
    """Into how many parts to cut the columns, so that ``tiles`` of rows fill the card."""
    programs = tiles * ceil_div(matrices.outputs, _tile_width(card, height, dtype))
    wanted = (1 if height >= 64 else 4) * card.processors
    return max(min(wanted // programs, matrices.columns // 256, 16), 1)


def _steps_per_scale(matrices: Matrices) -> int:
    """0 for FP8 tensor cores with one scale for each row, which waits until the sum is whole."""
    if matrices.format == PackedFormat.E4M3 and matrices.scale_columns == matrices.columns:
        return 0
    return 1 if matrices.scales is None else matrices.scale_columns // matrices.step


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
    """``[rows, splits, outputs]``, whose sum over the splits is the result.

    With ``groups``, each row of ``x`` stands for ``groups.rows / len(x)`` consecutive rows, and
    ``bias`` has a row for each matrix.
    """
    if groups is None:
        rows, height = len(x), tile_height(card, matrices, len(x), x.dtype)
        tiles = ceil_div(rows, height)
    else:
        rows, (tiles, height) = groups.rows, groups.tile_rows.shape
    width = _tile_width(card, height, x.dtype)
    out = x.new_empty(rows, splits, matrices.outputs, dtype=dtype)
    x_scales = None
    if matrices.format == PackedFormat.E4M3:
        x, x_scales = scaled.quantize(card, x, matrices.scale_columns)
    _matmul[tiles * ceil_div(matrices.outputs, width), splits](
        out, x, x_scales, matrices.values, matrices.scales, matrices.output_scales, bias,
        groups and groups.tile_rows, groups and groups.tile_matrices, row_weights,
        rows, rows // max(len(x), 1), matrices.outputs, matrices.columns,
        matrices.format.value, height, width, matrices.step or 128 // x.element_size(),
        matrices.words, matrices.run, _steps_per_scale(matrices),
        4 if card.roomy or height < 64 else 3, num_warps=8 if height >= 64 else 4,
        launch_pdl=card.launches_early,
    )  # fmt: skip
    return out


def dequantize(matrix: Matrices, dtype: torch.dtype) -> Tensor:
    """The dense ``[outputs, columns]`` form of a single quantised matrix."""
    out = matrix.values.new_empty(matrix.outputs, matrix.columns, dtype=dtype)
    _dequantize[matrix.columns // matrix.step, ceil_div(matrix.outputs, 32)](
        out, matrix.values, matrix.scales, matrix.output_scales, matrix.outputs, matrix.columns,
        _steps_per_scale(matrix), matrix.format.value, 32, matrix.step, matrix.words, matrix.run,
    )  # fmt: skip
    return out
