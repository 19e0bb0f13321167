"""Attention's weighted values from bfloat16 dot products, two keys at a time."""

from typing import Any

from shardwell.kernels.cpu.native.bfloat16_dots import add_pair_dots, pair_rows
from shardwell.kernels.cpu.native.define import inline
from shardwell.kernels.cpu.native.microkernel import for_each_height
from shardwell.kernels.cpu.native.pointers import Floats, Stored
from shardwell.kernels.cpu.native.tiles import load, load_column, load_like, store, zeros
from shardwell.kernels.cpu.native.unit import STRIP
from shardwell.kernels.cpu.target import SCORE_STRIDE
from shardwell.kernels.shapes import BLOCK_SIZE


@inline
def pair_block(strip: Floats, values: Stored, head_dim: int, begin: int, end: int) -> None:
    """A row for each two keys. One that is not from ``begin`` to ``end`` may be NaN, so is 0."""
    for key in range(0, min(BLOCK_SIZE, end), 2):
        first = load(values + key * head_dim, STRIP) if key >= begin else zeros(1, STRIP)
        second = load(values + (key + 1) * head_dim, STRIP) if key + 1 < end else zeros(1, STRIP)
        store(strip + key // 2 * STRIP, 0, pair_rows(first, second), STRIP)


@inline
def _mix_tile(
    total: Any, sums: Floats, stride: int, weights: Floats, strip: Floats, pairs: int
) -> None:
    total = load_like(total, sums, stride)
    for pair in range(pairs):
        column = load_column(total, weights + pair, SCORE_STRIDE)
        total = add_pair_dots(column, load(strip + pair * STRIP, STRIP), total)
    store(sums, stride, total, STRIP)


mix_rows = for_each_height(_mix_tile, STRIP)
