"""Matmuls of activations with packed matrices, cut into tasks."""

from importlib import import_module

from shardwell.kernels.cpu.native.define import kernel
from shardwell.kernels.cpu.native.formats import panel_bytes
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, Ints, address
from shardwell.kernels.cpu.native.rows import add, times
from shardwell.kernels.cpu.native.unit import INTEGER, PAIRED, PANEL, QUANTIZED, TILE_ROWS

# Each has ``multiply_panels``: rows of ``x`` by the panels that hold the next ``count`` outputs.
# Its ``panels`` are the first, the size of each, the columns, the group size, and the last address
# that is worth prefetching.
if QUANTIZED:
    _ARITHMETIC = "integer" if INTEGER else "quantized"
else:
    _ARITHMETIC = "paired" if PAIRED else "dense"
_multiply_panels = import_module(f"{__package__}.{_ARITHMETIC}").multiply_panels


@kernel
def multiply(
    task: int,
    thread: int,
    out: Floats,
    x: Floats,
    x_stride: int,
    rows: int,
    matrix: Bytes,
    outputs: int,
    columns: int,
    group_size: int,
    output_scales: Floats,
    bias: Floats,
    segments: Ints,
    blocks: int,
    runs: int,
    task_panels: int,
    threads: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """One block of rows by one run of panels.

    The blocks are equal, unless ``segments`` gives each one's (first row, rows, matrix in a stack).
    ``output_scales`` and ``bias`` have a row for each matrix, and either may be missing.
    """
    block, run = task // runs, task % runs
    size = panel_bytes(columns, group_size)
    panels = (outputs + PANEL - 1) // PANEL
    which = 0
    if address(segments):
        row, rows, which = segments[3 * block], segments[3 * block + 1], segments[3 * block + 2]
        matrix += which * panels * size
    else:
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        row = tiles * block // blocks * TILE_ROWS
        rows = min(tiles * (block + 1) // blocks * TILE_ROWS, rows) - row
    if rows == 0:
        return
    x += row * x_stride
    out += row * outputs
    scratch += thread * scratch_stride
    start, stop = run * task_panels * PANEL, min((run + 1) * task_panels * PANEL, outputs)
    # A thread works through the tasks that it was dealt in order, and through others' singly.
    first_dealt, dealt = blocks * runs * thread // threads, blocks * runs * (thread + 1) // threads
    coming = dealt - task if first_dealt <= task < dealt else 1
    end = address(matrix) + min((run + coming) * task_panels, panels) * size - 1
    weights = matrix + run * task_panels * size, size, columns, group_size, end
    _multiply_panels(out + start, outputs, stop - start, x, rows, weights, scratch)
    for i in range(rows):
        target = out + i * outputs + start
        if address(output_scales):
            times(target, output_scales + which * outputs + start, stop - start)
        if address(bias):
            add(target, target, bias + which * outputs + start, stop - start)
