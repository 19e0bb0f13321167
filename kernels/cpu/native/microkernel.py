"""The inner loop of every float32 matmul, whether with weights, keys or values.

Its right side is a strip: ``[depth, STRIP]`` floats, widened once for all the tiles of rows. Every
sum is one chain of multiply-adds in the order of the inputs, so it does not depend on the height
of its tile or on where the strips are cut.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.pointers import (
    F32,
    I32,
    Floats,
    address,
    constant,
    prefetch,
    read,
    shaped,
    widen,
)
from shardwell.kernels.cpu.native.tiles import (
    Tile,
    concatenate,
    fma,
    from_rows,
    load,
    load_column,
    load_like,
    store,
    zeros,
)
from shardwell.kernels.cpu.native.unit import ELEMENT, STRIP, TARGET, TILE_ROWS


@primitive
def load_run(like: Any, pointer: Any) -> Any:
    """One row as wide as ``like``, in the order that is cheapest: see ``place``."""

    def emit(builder: Any, _like: Any, source: Any) -> Any:
        if not TARGET.pairs(pointer.element, like.width):
            raw = read(builder, source, ir.VectorType(pointer.stored, like.width))
            return from_rows(builder, [widen(builder, pointer.element, raw)])
        pairs = read(builder, source, ir.VectorType(I32, like.width // 2))
        even = builder.shl(pairs, constant(pairs, 16))
        odd = builder.and_(pairs, constant(pairs, -1 << 16))
        halves = (builder.bitcast(half, shaped(F32, pairs)) for half in (even, odd))
        return from_rows(builder, [concatenate(builder, *halves)])

    return Tile(1, like.width), emit


@primitive
def place(lane: Any, width: Any) -> Any:
    """Where in a stored run of ``width`` to put what ``load_run`` should return in ``lane``."""

    def emit(builder: Any, lane: Any, _width: Any) -> Any:
        if not TARGET.pairs(ELEMENT, width.literal_value):
            return lane
        half = lane.type(width.literal_value // 2)
        pair = builder.urem(lane, half)
        return builder.add(builder.add(pair, pair), builder.udiv(lane, half))

    return types.int64, emit


def for_each_height(
    function: Callable[..., None], width: int, tallest: int = TILE_ROWS, shortest: int = 1
) -> Callable[..., None]:
    """Turn ``function(zero_tile, *arguments)`` into one of ``(rows, *arguments)``, for up to 8."""
    # Heights outside the range become copies of its ends, which the compiler drops.
    h1, h2, h3, h4, h5, h6, h7, h8 = (min(max(rows, shortest), tallest) for rows in range(1, 9))

    @inline
    def dispatch(rows: int, *arguments: Any) -> None:
        if rows == h8:
            function(zeros(h8, width), *arguments)
        elif rows == h7:
            function(zeros(h7, width), *arguments)
        elif rows == h6:
            function(zeros(h6, width), *arguments)
        elif rows == h5:
            function(zeros(h5, width), *arguments)
        elif rows == h4:
            function(zeros(h4, width), *arguments)
        elif rows == h3:
            function(zeros(h3, width), *arguments)
        elif rows == h2:
            function(zeros(h2, width), *arguments)
        else:
            function(zeros(h1, width), *arguments)

    return dispatch


@inline
def multiply_strip(
    total: Any, sums: Any, left: Floats, stride: int, strip: Floats, depth: int, ahead: Any
) -> None:
    """A tile of rows times a strip.

    ``sums`` is where the sums so far are, if there are any, and their stride; then where to put the
    new ones, their stride and how many columns to keep. ``ahead`` is two addresses to prefetch
    from, and how many bytes further for each input.
    """
    before, before_stride, after, after_stride, count = sums
    first, second, step = ahead
    if address(before):
        total = load_like(total, before, before_stride)
    for _ in range(depth >> 1):
        prefetch(first)
        prefetch(second)
        total = fma(load_column(total, left, stride), load(strip, STRIP), total)
        total = fma(load_column(total, left + 1, stride), load(strip + STRIP, STRIP), total)
        first += 2 * step
        second += 2 * step
        left += 2
        strip += 2 * STRIP
    if depth & 1:
        total = fma(load_column(total, left, stride), load(strip, STRIP), total)
    store(after, after_stride, total, count)
