"""Moves weights into panels, and rows of an embedding table out of them.

Panels start zeroed, so the outputs that pad the last one need no writing.
"""

import math

from numba import float32

from shardwell.kernels.cpu.native.define import inline, kernel
from shardwell.kernels.cpu.native.formats import (
    CODE_OFFSET,
    FP4,
    FP8,
    INT4,
    INT8,
    NIBBLES,
    panel_bytes,
)
from shardwell.kernels.cpu.native.microkernel import place
from shardwell.kernels.cpu.native.pointers import (
    Bytes,
    Floats,
    Ints,
    Shorts,
    Stored,
    as_floats,
    as_ints,
    as_shorts,
    as_stored,
)
from shardwell.kernels.cpu.native.unit import (
    FORMAT,
    HEADER_BYTES,
    INTEGER,
    PAIRED,
    PANEL,
    QUANTIZED,
    STEP_BYTES,
)

_as_bits = as_ints if FORMAT == "float32" else as_shorts
_SPAN = 256  # inputs transposed at a time, so that what is being written stays in the L1 cache


@inline
def _position(lane: int, k: int) -> int:
    """Of a dense panel's weight for one output and input."""
    return (k & -2) * PANEL + 2 * lane + (k & 1) if PAIRED else k * PANEL + place(lane, PANEL)


def pack(
    panel: int, thread: int, packed: Bytes, values: Stored, stride: int, outputs: int, columns: int
) -> None:
    target = _as_bits(packed + panel * panel_bytes(columns, columns))
    for start in range(0, columns, _SPAN):
        for lane in range(min(PANEL, outputs - panel * PANEL)):
            source = _as_bits(values) + (panel * PANEL + lane) * stride + start
            column = target + start * PANEL
            for k in range(min(_SPAN, columns - start)):
                column[_position(lane, k)] = source[k]


def embed(
    row: int,
    thread: int,
    out: Floats,
    token_ids: Ints,
    table: Bytes,
    first_id: int,
    count: int,
    columns: int,
    scale: float,
) -> None:
    index = token_ids[row] - first_id
    source, lane = as_stored(table + index // PANEL * panel_bytes(columns, columns)), index % PANEL
    held = 0 <= index < count
    for k in range(columns):
        out[row * columns + k] = source[_position(lane, k)] * float32(scale) if held else 0.0


def pack_codes(
    panel: int,
    thread: int,
    packed: Bytes,
    codes: Bytes,
    scales: Bytes,
    zero_points: Shorts,
    outputs: int,
    columns: int,
    group_size: int,
) -> None:
    groups = columns // group_size
    header = packed + panel * panel_bytes(columns, group_size)
    for group in range(groups):
        steps = header + HEADER_BYTES
        for lane in range(min(PANEL, outputs - panel * PANEL)):
            index = (panel * PANEL + lane) * groups + group
            source = codes + index * group_size
            if FP4:
                header[lane] = scales[index]
            else:
                as_floats(header)[lane] = as_floats(scales)[index]
            if INT4:
                header[4 * PANEL + lane] = zero_points[index]
            if INT8:
                as_shorts(header + 4 * PANEL)[lane] = zero_points[index] - CODE_OFFSET
            for k in range(group_size):
                if NIBBLES:
                    shift = lane // STEP_BYTES * 4
                    steps[(k - k % 4) * STEP_BYTES + lane % STEP_BYTES * 4 + k % 4] |= (
                        source[k] << shift
                    )
                elif INTEGER:
                    steps[(k - k % 4) * STEP_BYTES + lane * 4 + k % 4] = source[k] - CODE_OFFSET
                else:
                    steps[k * STEP_BYTES + lane] = source[k]
                if FP8 and source[k] & 0x7F == 0x7F:  # NaN, which matmuls would read as 480
                    as_floats(header)[lane] = math.nan
        header = steps + group_size * STEP_BYTES


if QUANTIZED:
    kernel(pack_codes)
else:
    kernel(pack)
    kernel(embed)
