"""Matmuls of bfloat16 weights with activations that are rounded to bfloat16, as a GPU's are.

A 32-bit word holds two neighbouring inputs, in a panel and in a rounded row alike. Their products
are exact, and are summed in float32 in the order of the inputs.
"""

from typing import Any

from shardwell.kernels.cpu.native.bfloat16_dots import add_pair_dots, round_to_pairs
from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.panel_tiles import by_tiles
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, as_floats
from shardwell.kernels.cpu.native.streams import FETCH_BYTES, fetch_share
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
    (stride, _, pairs), weights = shape, as_floats(panel)
    fetching = ahead[0], ahead[0]
    for start in range(0, pairs, _RUN):
        fetching = fetch_share(fetching, ahead)
        for pair in range(start, min(start + _RUN, pairs)):
            total = add_pair_dots(load_column(total, x + pair, stride), load(weights, PANEL), total)
            weights += PANEL
    store(out, outputs, total, count)


_multiply_tiles = by_tiles(_multiply_tile, STREAMED_ROWS)


@native
def multiply_panels(
    out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, scratch: Floats
) -> None:
    pairs = (panels[2] + 1) // 2
    shape = _paired_words(panels[2]), (pairs + _RUN - 1) // _RUN, pairs
    _multiply_tiles(out, outputs, count, x, rows, panels, shape)
