"""Products with quantised panels. All arithmetic is float32, so no activation overflows it."""

from typing import Any

from shardwell.kernels.cpu.native.define import inline, native
from shardwell.kernels.cpu.native.formats import INT4, load_nibbles, read_header, read_weights
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, prefetch
from shardwell.kernels.cpu.native.products import for_each_height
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
from shardwell.kernels.cpu.native.unit import HEADER_BYTES, PANEL, STEP_BYTES

_PREFETCH_BYTES = 2048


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
multiply_tile = for_each_height(_multiply_tile, PANEL)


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


@native
def _multiply_int4_row(
    out: Floats, count: int, x: Floats, columns: int, group_size: int, panel: Bytes, size: int
) -> None:
    """The same, with scale and zero point applied to a group's sum and not to each weight.

    That takes a third fewer instructions, which are what limits int4 decoding. The price is that
    a lone row rounds differently from one in a batch.
    """
    for start in range(0, min(count, 2 * PANEL), PANEL):
        total = zeros(1, PANEL)
        for group in range(columns // group_size):
            scale, offset = read_header(panel)
            panel += HEADER_BYTES
            even, odd, plain = zeros(1, PANEL), zeros(1, PANEL), splat(0.0)
            inputs = x + group * group_size
            for k in range(group_size // LANES):
                plain += load(inputs + k * LANES, LANES)
            total = fma(offset, lane_sum(plain), total)
            for _ in range(group_size // 4):
                prefetch(panel + 2 * _PREFETCH_BYTES)
                even = fma(load_nibbles(panel, 0, 0), inputs[0], even)
                odd = fma(load_nibbles(panel, 0, 1), inputs[1], odd)
                even = fma(load_nibbles(panel, 16, 0), inputs[2], even)
                odd = fma(load_nibbles(panel, 16, 1), inputs[3], odd)
                panel += 4 * STEP_BYTES
                inputs += 4
            total = fma(fma(odd, 1 / 256, even), scale, total)
        store(out + start, 0, total, count - start)


multiply_row = _multiply_int4_row if INT4 else _multiply_row


@native
def dequantize(out: Floats, panel: Bytes, columns: int, group_size: int) -> None:
    """Write a panel as float32, for several tiles of rows to share."""
    for _ in range(columns // group_size):
        header = read_header(panel)
        panel += HEADER_BYTES
        for _ in range(group_size // 4):
            store(out, 0, read_weights(panel, 0, header), PANEL)
            store(out + PANEL, 0, read_weights(panel, 1, header), PANEL)
            store(out + 2 * PANEL, 0, read_weights(panel, 2, header), PANEL)
            store(out + 3 * PANEL, 0, read_weights(panel, 3, header), PANEL)
            out += 4 * PANEL
            panel += 4 * STEP_BYTES
