"""Matmuls of integer weights with activations that are rounded to int8.

For each group of the weights, a rounded row holds minus the sum of its values, which meets the zero
points. Then come the group's spans, each a float32 scale and its codes.
"""

from typing import Any

from numba import float32

from shardwell.kernels.cpu.native.byte_dots import DOT_INPUTS, add_dots
from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.formats import INT4
from shardwell.kernels.cpu.native.panel_tiles import by_tiles
from shardwell.kernels.cpu.native.pointers import (
    Bytes,
    Floats,
    as_bytes,
    as_floats,
    as_shorts,
)
from shardwell.kernels.cpu.native.streams import fetch_share
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    ROUNDER,
    fma,
    lane_max,
    lane_sum,
    load,
    load_column,
    maximum,
    splat,
    store,
    store_low_bits,
    to_floats,
)
from shardwell.kernels.cpu.native.unit import HEADER_BYTES, PANEL, STEP_BYTES, TARGET, TILE_ROWS
from shardwell.kernels.cpu.target import SPAN, rounded_words

assert SPAN == 2 * DOT_INPUTS == 2 * LANES

_TILE_ROWS = 4 if TARGET.byte_dot in ("avx2", "neon") else TILE_ROWS  # they need spare registers

_rounded_words = native(rounded_words)


@kernel
def round_row(
    row: int, thread: int, out: Floats, stride: int, x: Floats, columns: int, group_size: int
) -> None:
    """NaN or infinity makes its group's sum NaN, and with it every output."""
    out, x = out + row * stride, x + row * columns
    span = SPAN // 2 if group_size % SPAN else SPAN
    spans = group_size // span
    for _ in range(columns // group_size):
        head, total = out, splat(0.0)
        out += 1
        for _ in range(spans):
            first, last = load(x, LANES), load(x + (span - LANES), LANES)
            sizes = maximum(maximum(first, first * -1.0), maximum(last, last * -1.0))
            largest = max(lane_max(sizes), float32(1e-30))
            inverse = float32(127.0) / largest
            out[0] = scale = largest * float32(1 / 127)
            for i in range(0, span, LANES):
                codes = load(x + i, LANES) * inverse + ROUNDER
                store_low_bits(as_bytes(out + 1) + i, codes)
                total = fma(codes - ROUNDER, scale, total)
            out += 1 + span // 4
            x += span
        head[0] = -lane_sum(total)


@inline
def _multiply_tile(
    zero: Any,
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    shape: Any,
    panel: Bytes,
    ahead: Any,
) -> None:
    stride, _, groups, halves, wholes = shape
    fetching = ahead[0], ahead[0]
    total = zero
    for _ in range(groups):
        scales, points = as_floats(panel), panel + 4 * PANEL
        part = load_column(zero, x, stride) * load(_as_points(points), PANEL)
        panel += HEADER_BYTES
        x += 1
        # Two loops, since a test within one would make LLVM copy all the sums.
        for _ in range(halves):
            fetching = fetch_share(fetching, ahead)
            sums = add_dots(zero, x + 1, stride, panel)
            part = fma(to_floats(sums), load_column(zero, x, stride), part)
            panel += DOT_INPUTS * STEP_BYTES
            x += 1 + DOT_INPUTS // 4
        for _ in range(wholes):
            fetching = fetch_share(fetching, ahead)
            sums = add_dots(zero, x + 1, stride, panel)
            sums = add_dots(sums, x + 1 + DOT_INPUTS // 4, stride, panel + DOT_INPUTS * STEP_BYTES)
            part = fma(to_floats(sums), load_column(zero, x, stride), part)
            panel += SPAN * STEP_BYTES
            x += 1 + SPAN // 4
        total = fma(part, load(scales, PANEL), total)
    store(out, outputs, total, count)


_as_points = as_bytes if INT4 else as_shorts
_multiply_tiles = by_tiles(_multiply_tile, _TILE_ROWS)


@native
def multiply_panels(
    out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, scratch: Floats
) -> None:
    columns, group_size = panels[2], panels[3]
    stride, groups = _rounded_words(columns, group_size), columns // group_size
    halves, wholes = (2 * group_size // SPAN, 0) if group_size % SPAN else (0, group_size // SPAN)
    shape = stride, groups * (halves + wholes), groups, halves, wholes
    _multiply_tiles(out, outputs, count, x, rows, panels, shape)
