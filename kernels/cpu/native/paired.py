"""Matmuls of bfloat16 weights with activations that are rounded to bfloat16, as a GPU's are.

A 32-bit word holds two neighbouring inputs, in a panel and in a rounded row alike. Their products
are exact, and are summed in float32 in the order of the inputs.
"""

from typing import Any

from shardwell.kernels.cpu.native.bfloat16_dots import add_pair_dots, round_to_pairs
from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.microkernel import for_each_height
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, address, as_floats
from shardwell.kernels.cpu.native.streams import FETCH_BYTES, WINDOW_BYTES, fetch_share
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    load,
    load_column,
    load_some,
    side_by_side,
    store,
)
from shardwell.kernels.cpu.native.unit import PANEL, STEP_BYTES
from shardwell.kernels.cpu.target import STREAMED_ROWS, paired_words

_RUN = FETCH_BYTES // STEP_BYTES  # pairs of inputs between two turns at prefetching

_paired_words = native(paired_words)


@kernel
def round_row(
    row: int, thread: int, out: Floats, stride: int, x: Floats, columns: int, group_size: int
) -> None:
    out, x = out + row * stride, x + row * columns
    for i in range(0, columns, PANEL):
        first = load_some(x + i, columns - i, 0.0)
        second = load_some(x + i + LANES, columns - i - LANES, 0.0)
        store(out + i // 2, 0, round_to_pairs(side_by_side(first, second, PANEL)), LANES)


@inline
def _multiply_tile(
    total: Any,
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    shape: Any,
    panel: Bytes,
    ahead: Any,
) -> None:
    (stride, pairs), weights = shape, as_floats(panel)
    fetching = ahead[0], ahead[0]
    for start in range(0, pairs, _RUN):
        fetching = fetch_share(fetching, ahead)
        for pair in range(start, min(start + _RUN, pairs)):
            total = add_pair_dots(load_column(total, x + pair, stride), load(weights, PANEL), total)
            weights += PANEL
    store(out, outputs, total, count)


_multiply_rows = for_each_height(_multiply_tile, PANEL, STREAMED_ROWS)


@native
def multiply_panels(
    out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, scratch: Floats
) -> None:
    panel, size, columns, _, end = panels
    stride, pairs = _paired_words(columns), (columns + 1) // 2
    runs, tiles = (pairs + _RUN - 1) // _RUN, (rows + STREAMED_ROWS - 1) // STREAMED_ROWS
    short, taller = rows // tiles, rows % tiles
    # A lone tile fetches just ahead of itself. Several share the fetching of the next panel.
    step = (size - 1) // (tiles * runs) + 1
    lead = max(size - WINDOW_BYTES // 2, 0) if tiles > 1 else 0
    for at in range(0, count, PANEL):
        row, shape = 0, (stride, pairs)
        for tile in range(tiles):
            height, target = short + (tile < taller), out + row * outputs + at
            ahead = address(panel) + lead + tile * runs * step, step, end
            left = x + row * stride
            _multiply_rows(height, target, outputs, count - at, left, shape, panel, ahead)
            row += height
        panel += size
