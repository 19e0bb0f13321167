"""Multiplies rounded rows by panels as they are stored, a tile of rows at a time."""

from collections.abc import Callable
from typing import Any

from shardwell.kernels.cpu.native.define import inline
from shardwell.kernels.cpu.native.microkernel import for_each_height
from shardwell.kernels.cpu.native.pointers import Floats, address
from shardwell.kernels.cpu.native.streams import plan_fetching
from shardwell.kernels.cpu.native.unit import PANEL


def by_tiles(multiply_tile: Callable[..., None], tallest: int) -> Callable[..., None]:
    """The loops around ``multiply_tile``, to which ``shape`` is handed on.

    That begins with the rows' stride, and the turns that a tile takes at ``fetch_share``.
    """
    multiply_rows = for_each_height(multiply_tile, PANEL, tallest)

    @inline
    def by_tile(
        out: Floats, outputs: int, count: int, x: Floats, rows: int, panels: Any, shape: Any
    ) -> None:
        (panel, size, _, _, end), stride, turns = panels, shape[0], shape[1]
        tiles = (rows + tallest - 1) // tallest
        short, taller = rows // tiles, rows % tiles
        lead, step = plan_fetching(size, tiles, turns)
        for at in range(0, count, PANEL):
            row = 0
            for tile in range(tiles):
                height, target = short + (tile < taller), out + row * outputs + at
                ahead = address(panel) + lead + tile * turns * step, step, end
                left = x + row * stride
                multiply_rows(height, target, outputs, count - at, left, shape, panel, ahead)
                row += height
            panel += size

    return by_tile
