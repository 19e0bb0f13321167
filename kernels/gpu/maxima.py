# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Reductions over rows as wide as a vocabulary. Few rows are cut into parts to fill the card."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PARTS = tl.constexpr(64)  # the most for one row
BLOCK = tl.constexpr(512)
_FAR = tl.constexpr(1 << 30)


def count_parts(rows: int, width: int) -> int:
    """Parts for each row. The card plays no role, so that all ranks draw the same tokens."""
    return max(min(2048 // max(rows, 1), width // (4 * BLOCK.value), int(PARTS.value)), 1)


@triton.jit
def part_range(width):
    """The columns of this program's part. It starts at a whole block, and may be empty."""
    span = tl.cdiv(width, tl.num_programs(1) * BLOCK) * BLOCK
    begin = tl.program_id(1) * span
    return begin, tl.minimum(begin + span, width)


@triton.jit
def first_maximum(values, columns):
    """The maximum of values that are not NaN, and the lowest column that holds it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, columns, _FAR))


@triton.jit
def load_maximum(peaks, places, row, parts):
    """A row's maximum and its column, from those of its parts; and whether a part was NaN."""
    part = tl.arange(0, PARTS)
    values = tl.load(peaks + row * parts + part, part < parts, -float("inf"))
    columns = tl.load(places + row * parts + part, part < parts, _FAR)
    best, column = first_maximum(tl.where(values == values, values, -float("inf")), columns)
    return best, column, tl.max((values != values).to(tl.int32)) > 0


@triton.jit(do_not_specialize=["strict"])
def _part_maxima(peaks, places, logits, stride, width, strict):
    row = tl.program_id(0).to(tl.int64)
    begin, end = part_range(width)
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    place = tl.zeros([BLOCK], tl.int32)
    broken = tl.zeros([BLOCK], tl.int32)
    for start in tl.range(begin, end, BLOCK, num_stages=3):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + column, column < width, 0.0)
        broken |= tl.where(tl.abs(values) < float("inf"), 0, strict)
        better = (values > best) & (column < width)
        best = tl.where(better, values, best)
        place = tl.where(better, column, place)
    peak, first = first_maximum(best, place)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + at, tl.where(tl.max(broken) > 0, float("nan"), peak))
    tl.store(places + at, first)


def part_maxima(logits: Tensor, width: int, *, strict: bool) -> tuple[Tensor, Tensor]:
    """``[rows, parts]`` maxima and their columns. If ``strict``, any non-finite value gives NaN."""
    shape = len(logits), count_parts(len(logits), width)
    peaks, places = logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int32)
    _part_maxima[shape](peaks, places, logits, logits.stride(0), width, int(strict))
    return peaks, places


@triton.jit(do_not_specialize=["parts", "first_id"])
def _best_tokens(out, peaks, places, parts, first_id):
    row = tl.program_id(0).to(tl.int64)
    best, column, broken = load_maximum(peaks, places, row, parts)
    tl.store(out + 2 * row, tl.where(broken, float("nan"), best))
    tl.store(out + 2 * row + 1, (tl.where(broken, 0, column) + first_id).to(tl.float32))


def best_tokens(logits: Tensor, width: int, first_id: int) -> Tensor:
    peaks, places = part_maxima(logits, width, strict=True)
    out = logits.new_empty(len(logits), 2)
    _best_tokens[(len(out),)](out, peaks, places, peaks.shape[1], first_id, num_warps=1)
    return out


@triton.jit
def _flag_rows(flags, x, stride, width, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    finite = tl.full([SPAN], 1, tl.int32)
    for start in range(0, width, SPAN):
        column = start + tl.arange(0, SPAN)
        values = tl.load(x + row * stride + column, column < width, 0.0).to(tl.float32)
        finite &= (tl.abs(values) < float("inf")).to(tl.int32)
    tl.store(flags + row, tl.min(finite))


def finite_rows(x: Tensor) -> Tensor:
    rows, width = x.shape
    flags = x.new_empty(rows, dtype=torch.int32)
    _flag_rows[(rows,)](flags, x, x.stride(0), width, 4096)
    return flags
