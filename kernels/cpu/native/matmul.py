"""Products of float32 activations with packed matrices."""

from typing import Any

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.formats import panel_bytes, read_header, read_weights
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, Ints, address, as_stored, prefetch
from shardwell.kernels.cpu.native.products import accumulate, for_each_height
from shardwell.kernels.cpu.native.rows import add
from shardwell.kernels.cpu.native.tiles import fma, store, zeros
from shardwell.kernels.cpu.native.unit import HEADER_BYTES, PANEL, QUANTIZED, STEP_BYTES
from shardwell.kernels.cpu.target import TILE_ROWS

_PREFETCH_BYTES = 1024


@inline
def _multiply_tile(
    total: Any,
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    columns: int,
    weights: Any,
    ahead: Bytes,
    ahead_step: int,
) -> None:
    total = accumulate(total, x, columns, weights, PANEL, columns, ahead, ahead_step)
    store(out, outputs, total, count)


_multiply_rows = for_each_height(_multiply_tile, PANEL)


@native
def _multiply_panel(
    out: Floats,
    outputs: int,
    count: int,
    x: Floats,
    rows: int,
    columns: int,
    weights: Any,
    following: Bytes,
    size: int,
) -> None:
    """All rows by one panel. Fetching the ``following`` panel is spread over the whole of it."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    step = (size - 1) // (tiles * columns) + 1
    row = 0
    for tile in range(tiles):
        height = (rows - row) // (tiles - tile)  # 7 rows are 3 + 4: a short tile wastes cycles
        ahead = following + tile * columns * step
        left = x + row * columns
        target = out + row * outputs
        _multiply_rows(height, target, outputs, count, left, columns, weights, ahead, step)
        row += height


@native
def _multiply_one_row(
    out: Floats, count: int, x: Floats, columns: int, group_size: int, first: Bytes, size: int
) -> None:
    """One row by two panels: one panel has too few independent sums to keep a core busy."""
    second = first + (size if count > PANEL else 0)
    total, other = zeros(1, PANEL), zeros(1, PANEL)
    for group in range(columns // group_size):
        scale, offset = read_header(first)
        other_scale, other_offset = read_header(second)
        first += HEADER_BYTES
        second += HEADER_BYTES
        for k in range(group_size):
            prefetch(first + 2 * size)
            prefetch(second + 2 * size)
            value = x[group * group_size + k]
            total = fma(read_weights(first, scale, offset), value, total)
            other = fma(read_weights(second, other_scale, other_offset), value, other)
            first += STEP_BYTES
            second += STEP_BYTES
    store(out, 0, total, count)
    store(out + PANEL, 0, other, count - PANEL)


@native
def _dequantize(out: Floats, panel: Bytes, columns: int, group_size: int) -> None:
    for _ in range(columns // group_size):
        scale, offset = read_header(panel)
        panel += HEADER_BYTES
        for _ in range(group_size):
            store(out, 0, read_weights(panel, scale, offset), PANEL)
            out += PANEL
            panel += STEP_BYTES


@kernel
def multiply(
    task: int,
    thread: int,
    out: Floats,
    x: Floats,
    rows: int,
    matrix: Bytes,
    outputs: int,
    columns: int,
    group_size: int,
    bias: Floats,
    segments: Ints,
    blocks: int,
    strips: int,
    task_panels: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """One block of rows by one strip of panels.

    The blocks are equal, unless ``segments`` gives each one's (first row, rows, matrix in a stack).
    """
    block, strip = task // strips, task % strips
    size = panel_bytes(columns, group_size)
    panels = (outputs + PANEL - 1) // PANEL
    if address(segments):
        row, rows = segments[3 * block], segments[3 * block + 1]
        matrix += segments[3 * block + 2] * panels * size
    else:
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        row = tiles * block // blocks * TILE_ROWS
        rows = min(tiles * (block + 1) // blocks * TILE_ROWS, rows) - row
    if rows == 0:
        return
    x += row * columns
    out += row * outputs
    scratch += thread * scratch_stride

    first, last = strip * task_panels, min((strip + 1) * task_panels, panels)
    for index in range(first, last, 2 if rows == 1 else 1):
        panel, target, count = matrix + index * size, out + index * PANEL, outputs - index * PANEL
        if rows == 1:
            _multiply_one_row(target, count, x, columns, group_size, panel, size)
        elif QUANTIZED:
            _dequantize(scratch, panel, columns, group_size)
            _multiply_panel(target, outputs, count, x, rows, columns, scratch, panel + size, size)
        else:
            weights = as_stored(panel)
            _multiply_panel(target, outputs, count, x, rows, columns, weights, panel + size, size)
    if address(bias):
        start, stop = first * PANEL, min(last * PANEL, outputs)
        for i in range(rows):
            target = out + i * outputs + start
            add(target, target, bias + start, stop - start)
