"""Attention's scores from 16-bit integers, which VNNI multiplies twice as fast as floats.

Each query and each key is scaled to a length of 32,767, so that no dot product overflows. A feature
then errs by at most 2**-16 of its vector's length, and a dot product by about 1e-5 of the
product of their lengths.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32

from shardwell.kernels.cpu.native.define import inline, native, primitive
from shardwell.kernels.cpu.native.microkernel import for_each_height
from shardwell.kernels.cpu.native.pointers import (
    I32,
    Floats,
    as_ints,
    as_shorts,
    call,
    call_on_target,
    constant,
    prefetch,
)
from shardwell.kernels.cpu.native.rows import sum_of_squares
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    ROUNDER,
    elementwise,
    fma,
    join,
    load,
    load_column,
    load_some,
    repeat,
    split,
    store,
    store_low_bits,
    to_floats,
)
from shardwell.kernels.cpu.native.unit import PANEL, STRIP, TILE_ROWS

_LENGTH = 32767.0
_TINY = 1e-30  # keeps a vector of zeros from dividing by zero
_SUMS = ir.VectorType(I32, PANEL // 2)  # one register


@primitive
def _square_root(x: Any) -> Any:
    return elementwise(lambda builder, x: call(builder, f"llvm.sqrt.v{STRIP}f32", x.type, x), x)


@primitive
def _pair(first: Any, second: Any) -> Any:
    """The low 16 bits of each, in one word."""

    def emit_row(builder: Any, *rows: Any) -> Any:
        low, high = (builder.bitcast(row, ir.VectorType(I32, STRIP)) for row in rows)
        low, high = builder.and_(low, constant(low, 0xFFFF)), builder.shl(high, constant(high, 16))
        return builder.bitcast(builder.or_(low, high), rows[0].type)

    return elementwise(emit_row, first, second)


@primitive
def _add_pair_dots(a: Any, b: Any, sums: Any) -> Any:
    """``fma`` for tiles whose bits are pairs of 16-bit integers, and 32-bit sums."""

    def emit_row(builder: Any, a: Any, b: Any, sums: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * _SUMS.count}"  # AVX-VNNI's too
        registers = zip(*(split(builder, row, _SUMS) for row in (sums, a, b)), strict=True)
        return join(builder, [call_on_target(builder, name, _SUMS, *each) for each in registers])

    return elementwise(emit_row, a, b, sums)


@native
def place_query(queries: Floats, row: int, width: int, query: Floats, head_dim: int) -> None:
    """Round ``query``, which is overwritten. A tile of rows is stored pair by pair, then scales."""
    length = float32(math.sqrt(sum_of_squares(query, head_dim) + _TINY))
    inverse, pairs = float32(_LENGTH) / length, (head_dim + 1) // 2
    for i in range(0, head_dim, LANES):
        codes = fma(load_some(query + i, head_dim - i, 0.0), inverse, ROUNDER)
        store_low_bits(as_shorts(query) + i, codes)
    queries += (row - row % TILE_ROWS) * width + row % TILE_ROWS
    for pair in range(pairs):
        as_ints(queries)[pair * TILE_ROWS] = as_ints(query)[pair]
    queries[pairs * TILE_ROWS] = length / _LENGTH + length * 0.0  # NaN unless all of it is finite


@native
def prepare_keys(strip: Floats, head_dim: int) -> None:
    """In place, into a row for each pair of features and then a row of scales."""
    squares = repeat(_TINY, STRIP)
    for feature in range(head_dim):
        keys = load(strip + feature * STRIP, STRIP)
        squares = fma(keys, keys, squares)
    lengths = _square_root(squares)
    inverses, pairs = repeat(_LENGTH, STRIP) / lengths, (head_dim + 1) // 2
    for pair in range(pairs):  # an odd feature out is paired with anything, as the query has 0
        first, second = (
            load(strip + 2 * pair * STRIP, STRIP),
            load(strip + (2 * pair + 1) * STRIP, STRIP),
        )
        codes = _pair(fma(first, inverses, ROUNDER), fma(second, inverses, ROUNDER))
        store(strip + pair * STRIP, 0, codes, STRIP)
    store(strip + pairs * STRIP, 0, fma(lengths, 1 / _LENGTH, lengths * 0.0), STRIP)


@inline
def _score_tile(
    total: Any, sums: Any, queries: Floats, width: int, strip: Floats, head_dim: int, ahead: Any
) -> None:
    scores, stride, cold, step = sums[2], sums[3], ahead[0], ahead[2]
    for _ in range((head_dim + 1) // 2):
        prefetch(cold)
        total = _add_pair_dots(load_column(total, queries, 1), load(strip, STRIP), total)
        cold += 2 * step
        queries += TILE_ROWS
        strip += STRIP
    total = to_floats(total) * load(strip, STRIP) * load_column(total, queries, 1)
    store(scores, stride, total, STRIP)


#: Like ``microkernel.multiply_strip``, with no sums so far and one stream of prefetches.
score_rows = for_each_height(_score_tile, STRIP)
