"""AVX-512's dot products of bfloat16. Each word of a tile holds a pair, and sums are float32."""

from typing import Any

from llvmlite import ir

from shardwell.kernels.cpu.native.define import primitive
from shardwell.kernels.cpu.native.pointers import F32, I16, I32, call_on_target, constant, shaped
from shardwell.kernels.cpu.native.tiles import LANES, Tile, elementwise, from_rows, join, split

# llvmlite has no bfloat16. LLVM's parser takes integers instead, as its older versions declared.
_WORDS, _HALVES = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)
_FLOATS = ir.VectorType(F32, LANES)


@primitive
def add_pair_dots(a: Any, b: Any, sums: Any) -> Any:
    """``fma`` for pairs. The two products are exact, and are added one after the other."""

    def emit_row(builder: Any, a: Any, b: Any, sums: Any) -> Any:
        name, results = "llvm.x86.avx512bf16.dpbf16ps.512", []
        for total, *pairs in zip(*(split(builder, r, _WORDS) for r in (sums, a, b)), strict=True):
            total = call_on_target(builder, name, _FLOATS, builder.bitcast(total, _FLOATS), *pairs)
            results.append(builder.bitcast(total, _WORDS))
        return join(builder, results)

    return elementwise(emit_row, a, b, sums)


@primitive
def round_to_pairs(row: Any) -> Any:
    """A row of half the width, in which neighbours are paired. Subnormal numbers become 0."""

    def emit(builder: Any, tile: Any) -> Any:
        words = split(builder, builder.extract_value(tile, 0), _WORDS)
        floats = [builder.bitcast(each, _FLOATS) for each in words]
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        halves = zip(floats[1::2], floats[::2], strict=True)
        pairs = (call_on_target(builder, name, _HALVES, *each) for each in halves)
        return from_rows(builder, [join(builder, [builder.bitcast(p, _WORDS) for p in pairs])])

    return Tile(1, row.width // 2), emit


@primitive
def pair_rows(first: Any, second: Any) -> Any:
    """Pairs of one from each. Both must have been widened from bfloat16."""

    def emit_row(builder: Any, *rows: Any) -> Any:
        low, high = (builder.bitcast(row, shaped(I32, row)) for row in rows)
        pairs = builder.or_(builder.lshr(low, constant(low, 16)), high)
        return builder.bitcast(pairs, rows[0].type)

    return elementwise(emit_row, first, second)
