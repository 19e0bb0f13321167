"""Matmuls with quantised panels. All arithmetic is float32, so no activation overflows it."""

from typing import Any

from shardwell.kernels.cpu.native.define import inline, native
from shardwell.kernels.cpu.native.formats import INT4, load_nibbles, read_header, read_weights
from shardwell.kernels.cpu.native.microkernel import for_each_height
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, prefetch
from shardwell.kernels.cpu.native.strips import by_strips, multiply_tile
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    fma,
    lane_sum,
    load,
    load_column,
    splat,
    store,
    zeros,
)
from shardwell.kernels.cpu.native.unit import HEADER_BYTES, PANEL, STEP_BYTES, STRIP

_PREFETCH_BYTES = 2048
_CODED_TILE_ROWS = 4  # a taller tile leaves no registers for dequantising


@inline
def _add_four(total: Any, x: Floats, stride: int, steps: Bytes, header: Any, ahead: int) -> Any:
    """Four inputs, written out: a step is so short that a loop's own instructions would slow it."""
    prefetch(steps + ahead)
    total = fma(load_column(total, x, stride), read_weights(steps, 0, header), total)
    total = fma(load_column(total, x + 1, stride), read_weights(steps, 1, header), total)
    total = fma(load_column(total, x + 2, stride), read_weights(steps, 2, header), total)
    return fma(load_column(total, x + 3, stride), read_weights(steps, 3, header), total)


@inline
def _multiply_tile(
    total: Any,
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    columns: int,
    group_size: int,
    panel: Bytes,
) -> None:
    for _ in range(columns // group_size):
        header = read_header(panel)
        panel += HEADER_BYTES
        for _ in range(group_size // 4):
            total = _add_four(total, x, columns, panel, header, _PREFETCH_BYTES)
            panel += 4 * STEP_BYTES
            x += 4
    store(out, outputs, total, count)


#: One tile of rows by one panel, which is dequantised in registers.
_multiply_coded = for_each_height(_multiply_tile, PANEL, _CODED_TILE_ROWS)


@native
def _multiply_row(
    out: Floats, count: int, x: Floats, columns: int, group_size: int, first: Bytes, size: int
) -> None:
    """One row by two panels: one has too few independent sums to keep a core busy."""
    second = first + (size if count > PANEL else 0)
    ahead = 2 * size if size < 16 * _PREFETCH_BYTES else _PREFETCH_BYTES
    total, other = zeros(1, PANEL), zeros(1, PANEL)
    for _ in range(columns // group_size):
        header, other_header = read_header(first), read_header(second)
        first += HEADER_BYTES
        second += HEADER_BYTES
        for _ in range(group_size // 4):
            total = _add_four(total, x, 0, first, header, ahead)
            other = _add_four(other, x, 0, second, other_header, ahead)
            first += 4 * STEP_BYTES
            second += 4 * STEP_BYTES
            x += 4
    store(out, 0, total, count)
    store(out + PANEL, 0, other, count - PANEL)


@inline
def _add_four_codes(sums: Any, x: Floats, steps: Bytes, ahead: int) -> Any:
    """The second sum is 256 times too large, because its codes are left in their byte."""
    prefetch(steps + ahead)
    even = fma(load_nibbles(steps, 0, 0), x[0], sums[0])
    odd = fma(load_nibbles(steps, 0, 1), x[1], sums[1])
    return fma(load_nibbles(steps, 16, 0), x[2], even), fma(load_nibbles(steps, 16, 1), x[3], odd)


@inline
def _add_group(total: Any, sums: Any, inputs: float, group: Bytes) -> Any:
    scale, offset = read_header(group)
    return fma(fma(sums[1], 1 / 256, sums[0]), scale, fma(offset, inputs, total))


@native
def _multiply_int4_row(
    out: Floats, count: int, x: Floats, columns: int, group_size: int, first: Bytes, size: int
) -> None:
    """The same, with scale and zero point applied to a group's sum and not to each weight.

    That takes a third fewer instructions, which are what limits int4 decoding. The price is that
    a lone row rounds differently from one in a batch.
    """
    second = first + (size if count > PANEL else 0)
    ahead = 2 * size if size < 16 * _PREFETCH_BYTES else _PREFETCH_BYTES
    total = other = zero = zeros(1, PANEL)
    for _ in range(columns // group_size):
        plain = splat(0.0)
        for k in range(group_size // LANES):
            plain += load(x + k * LANES, LANES)
        inputs = lane_sum(plain)
        sums = other_sums = zero, zero
        at = HEADER_BYTES
        for _ in range(group_size // 4):
            sums = _add_four_codes(sums, x, first + at, ahead)
            other_sums = _add_four_codes(other_sums, x, second + at, ahead)
            at += 4 * STEP_BYTES
            x += 4
        total = _add_group(total, sums, inputs, first)
        other = _add_group(other, other_sums, inputs, second)
        first += at
        second += at
    store(out, 0, total, count)
    store(out + PANEL, 0, other, count - PANEL)


_multiply_lone_row = _multiply_int4_row if INT4 else _multiply_row


@native
def _dequantize(strip: Floats, panel: Bytes, start: int, depth: int, group_size: int) -> None:
    """Write ``depth`` inputs of a panel as float32, for several tiles of rows to share."""
    stop = start + depth
    for group in range(start // group_size, (stop + group_size - 1) // group_size):
        header = read_header(panel + group * (HEADER_BYTES + group_size * STEP_BYTES))
        for k in range(max(start, group * group_size), min(stop, (group + 1) * group_size), 4):
            steps = panel + (group + 1) * HEADER_BYTES + k * STEP_BYTES
            store(strip, 0, read_weights(steps, 0, header), PANEL)
            store(strip + STRIP, 0, read_weights(steps, 1, header), PANEL)
            store(strip + 2 * STRIP, 0, read_weights(steps, 2, header), PANEL)
            store(strip + 3 * STRIP, 0, read_weights(steps, 3, header), PANEL)
            strip += 4 * STRIP


@native
def _dequantize_and_multiply(
    rows: int,
    sums: Any,
    x: Floats,
    stride: int,
    strip: Floats,
    depth: int,
    ahead: Any,
    source: Any,
) -> None:
    first, second, start, group_size = source
    _dequantize(strip, first, start, depth, group_size)
    if STRIP > PANEL:
        _dequantize(strip + PANEL, second, start, depth, group_size)
    multiply_tile(rows, sums, x, stride, strip, depth, ahead)


_multiply_strips = by_strips(_dequantize_and_multiply)


@native
def multiply_panels(
    out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, scratch: Floats
) -> None:
    first, size, columns, group_size, _ = panels
    if rows == 1:
        for at in range(0, count, 2 * PANEL):
            panel = first + at // PANEL * size
            _multiply_lone_row(out + at, count - at, x, columns, group_size, panel, size)
    elif rows <= _CODED_TILE_ROWS:
        for at in range(0, count, PANEL):
            panel = first + at // PANEL * size
            _multiply_coded(rows, out + at, outputs, count - at, x, columns, group_size, panel)
    else:
        _multiply_strips(out, outputs, count, x, rows, panels, scratch)
