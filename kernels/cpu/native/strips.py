"""Multiplies many rows by panels, which are widened to float32 a strip at a time."""

from collections.abc import Callable
from typing import Any

from shardwell.kernels.cpu.native.define import native
from shardwell.kernels.cpu.native.microkernel import for_each_height, multiply_strip
from shardwell.kernels.cpu.native.pointers import Floats, as_floats
from shardwell.kernels.cpu.native.unit import PANEL, STRIP, TILE_ROWS
from shardwell.kernels.cpu.target import STRIP_FLOATS

_DEEPEST = STRIP_FLOATS // STRIP
_PANELS = STRIP // PANEL

multiply_tile = for_each_height(multiply_strip, STRIP, shortest=3)


def by_strips(first_tile: Callable[..., None]) -> Callable[..., None]:
    """A ``multiply_panels`` for 3 rows and up, given a ``multiply_tile`` that also fills the strip.

    Its last argument is the strip's source: two panels, the first input and the group size.
    """

    @native
    def by_strip(
        out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, strip: Floats
    ) -> None:
        first, size, columns, group_size, _ = panels
        partial = strip + STRIP_FLOATS  # the sums between one strip and the next
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        short, taller = rows // tiles, rows % tiles  # 7 rows are 4 + 3: a short tile wastes cycles
        # Few tiles are bound by memory, and leave more of the L1 cache to what is on its way.
        deepest = _DEEPEST if tiles > 2 else _DEEPEST // 2
        most = (columns - 1) // ((columns - 1) // deepest + 1) + 1
        most += -most % 16
        # All tiles share the fetching of the next strip, in two streams.
        nbytes = size * most // columns
        stream = nbytes * _PANELS // 2
        step = (stream - 1) // (tiles * most) + 1
        apart = size if _PANELS == 2 else stream
        for at in range(0, count, STRIP):
            second, cold = first + (size if count - at > PANEL else 0), first
            for start in range(0, columns, most):
                depth, row = min(most, columns - start), 0
                last = start + depth == columns
                cold = first + _PANELS * size if last else cold + nbytes
                for tile in range(tiles):
                    height, left = short + (tile < taller), x + row * columns + start
                    own = partial + row * STRIP
                    before = own if start else as_floats(0)
                    sums = before, STRIP, own, STRIP, STRIP
                    if last:
                        sums = before, STRIP, out + row * outputs + at, outputs, count - at
                    share = cold + tile * depth * step
                    ahead = share, share + apart, step
                    if tile:
                        multiply_tile(height, sums, left, columns, strip, depth, ahead)
                    else:
                        source = first, second, start, group_size
                        first_tile(height, sums, left, columns, strip, depth, ahead, source)
                    row += height
            first += _PANELS * size

    return by_strip
