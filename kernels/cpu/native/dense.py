"""Matmuls with panels of floats."""

from typing import Any

from shardwell.kernels.cpu.native.define import inline, native
from shardwell.kernels.cpu.native.microkernel import for_each_height, load_run
from shardwell.kernels.cpu.native.pointers import (
    Floats,
    Stored,
    address,
    as_bytes,
    as_stored,
    prefetch,
)
from shardwell.kernels.cpu.native.streams import FETCH_BYTES, fetch_ahead
from shardwell.kernels.cpu.native.strips import by_strips
from shardwell.kernels.cpu.native.tiles import (
    fma,
    load_column,
    load_like,
    side_by_side,
    store,
    zeros,
)
from shardwell.kernels.cpu.native.unit import PANEL, STEP_BYTES, STRIP, TILE_ROWS
from shardwell.kernels.cpu.target import STREAMED_ROWS

_PREFETCH_BYTES = 1024
_FETCH_INPUTS = FETCH_BYTES // STEP_BYTES
_STREAMED_ROWS = STREAMED_ROWS if STRIP > PANEL else TILE_ROWS


@inline
def _widen_and_multiply(
    total: Any,
    sums: Any,
    x: Floats,
    stride: int,
    strip: Floats,
    depth: int,
    ahead: Any,
    source: Any,
) -> None:
    before, before_stride, after, after_stride, count = sums
    first, second = as_stored(source[0]), as_stored(source[1])
    if address(before):
        total = load_like(total, before, before_stride)
    for k in range(depth):
        prefetch(ahead[0] + k * ahead[2])
        prefetch(ahead[1] + k * ahead[2])
        at, like = (source[2] + k) * PANEL, zeros(1, PANEL)
        weights = side_by_side(load_run(like, first + at), load_run(like, second + at), STRIP)
        store(strip + k * STRIP, 0, weights, STRIP)
        total = fma(load_column(total, x + k, stride), weights, total)
    store(after, after_stride, total, count)


_multiply_strips = by_strips(for_each_height(_widen_and_multiply, STRIP, shortest=TILE_ROWS - 2))


@inline
def _stream(
    total: Any,
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    columns: int,
    weights: Stored,
    end: int,
) -> None:
    """A few rows by one panel, at the speed of memory."""
    for start in range(0, columns, _FETCH_INPUTS):
        fetch_ahead(address(weights), end)
        for k in range(start, min(start + _FETCH_INPUTS, columns)):
            total = fma(load_column(total, x + k, columns), load_run(total, weights), total)
            weights += PANEL
    store(out, outputs, total, count)


_stream_rows = for_each_height(_stream, PANEL, _STREAMED_ROWS)


@native
def _multiply_row(out: Floats, count: int, x: Floats, columns: int, first: Stored) -> None:
    """One row by two narrow panels: one has too few independent sums to keep a core busy."""
    second = first + (columns * PANEL if count > PANEL else 0)
    total, other = zeros(1, PANEL), zeros(1, PANEL)
    for k in range(columns):
        prefetch(as_bytes(first) + _PREFETCH_BYTES)
        prefetch(as_bytes(second) + _PREFETCH_BYTES)
        total = fma(load_run(total, first), x[k], total)
        other = fma(load_run(other, second), x[k], other)
        first += PANEL
        second += PANEL
    store(out, 0, total, count)
    store(out + PANEL, 0, other, count - PANEL)


@native
def multiply_panels(
    out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, scratch: Floats
) -> None:
    first, size, columns, _, end = panels
    if rows == 1 and STRIP == PANEL:
        for at in range(0, count, 2 * PANEL):
            _multiply_row(out + at, count - at, x, columns, as_stored(first + at // PANEL * size))
    elif rows <= _STREAMED_ROWS:
        for at in range(0, count, PANEL):
            weights = as_stored(first + at // PANEL * size)
            _stream_rows(rows, out + at, outputs, count - at, x, columns, weights, end)
    else:
        _multiply_strips(out, outputs, count, x, rows, panels, scratch)
