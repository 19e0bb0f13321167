"""Tiles: small float32 matrices that live in vector registers.

A row is one LLVM vector, which LLVM splits into as many registers as the host needs for it.
Arithmetic is elementwise, and scalars and one-row tiles are broadcast.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from shardwell.kernels.cpu.native.define import binary_operator, primitive
from shardwell.kernels.cpu.native.pointers import (
    F32,
    I32,
    I64,
    advance,
    call,
    constant,
    narrow,
    read,
    shaped,
    widen,
    write,
)

#: The width of the one-row tiles with which kernels walk along a row.
LANES = 16

LOG2_E = float(np.log2(np.e))

#: Adding this to a float leaves the nearest integer in its lowest bits.
ROUNDER = 1.5 * 2**23


class Tile(types.Type):  # type: ignore[misc]
    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width
        self.vector = ir.VectorType(F32, width)
        super().__init__(f"tile{rows}x{width}")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Tile) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.vector, kind.rows))


def from_rows(builder: Any, rows: list[Any]) -> Any:
    tile = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for index, row in enumerate(rows):
        tile = builder.insert_value(tile, row, index)
    return tile


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def concatenate(builder: Any, first: Any, second: Any) -> Any:
    return shuffle(builder, first, second, range(2 * first.type.count))


def split(builder: Any, row: Any, register: Any) -> list[Any]:
    """The bits of a row of floats, as vectors of 32-bit integers."""
    words = builder.bitcast(row, shaped(I32, row))
    starts = range(0, row.type.count, register.count)
    return [shuffle(builder, words, words, range(at, at + register.count)) for at in starts]


def join(builder: Any, registers: list[Any]) -> Any:
    """The inverse of ``split``."""
    while len(registers) > 1:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [concatenate(builder, *pair) for pair in pairs]
    return builder.bitcast(registers[0], shaped(F32, registers[0]))


def broadcast(builder: Any, value: Any, width: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, I32(0))
    return shuffle(builder, vector, vector, [0] * width)


def _row(builder: Any, value: Any, index: int, width: int) -> Any:
    """Row ``index`` of a tile or a floating-point scalar, after broadcasting."""
    if isinstance(value.type, ir.ArrayType):
        return builder.extract_value(value, index % value.type.count)
    return broadcast(builder, builder.fptrunc(value, F32), width)


def elementwise(emit_row: Callable[..., Any], *kinds: Any) -> Any:
    result = max((kind for kind in kinds if isinstance(kind, Tile)), key=lambda kind: kind.rows)

    def emit(builder: Any, *values: Any) -> Any:
        rows = [
            emit_row(builder, *(_row(builder, value, index, result.width) for value in values))
            for index in range(result.rows)
        ]
        return from_rows(builder, rows)

    return result, emit


def _define_arithmetic(name: str, emit_row: Callable[..., Any]) -> None:
    for right in (Tile, types.Float):
        binary_operator(name, Tile, right, lambda a, b: elementwise(emit_row, a, b))


_define_arithmetic("add", ir.IRBuilder.fadd)
_define_arithmetic("sub", ir.IRBuilder.fsub)
_define_arithmetic("mul", ir.IRBuilder.fmul)
_define_arithmetic("truediv", ir.IRBuilder.fdiv)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


@primitive
def fma(a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""
    return elementwise(_fma, a, b, c)


@primitive
def maximum(a: Any, b: Any) -> Any:
    """``a`` where either is NaN."""
    return elementwise(_larger, a, b)


@primitive
def minimum(a: Any, b: Any) -> Any:
    """``a`` where either is NaN."""
    return elementwise(smaller, a, b)


@primitive
def to_floats(sums: Any) -> Any:
    """The values of a tile whose bits are 32-bit integers."""

    def emit_row(builder: Any, row: Any) -> Any:
        return builder.sitofp(builder.bitcast(row, shaped(I32, row)), row.type)

    return elementwise(emit_row, sums)


# 2**f = 1 + f * p(f) on [-1/2, 1/2], to float32's precision. The form makes 2**0 exactly 1.
_EXP2_SERIES = np.polynomial.Chebyshev.interpolate(
    lambda f: np.log(2) * np.exp2(f / 2) * np.sinc(f * np.log(2) / 2j / np.pi).real, 4, (-0.5, 0.5)
).convert(kind=np.polynomial.Polynomial)


@primitive
def exp2(x: Any) -> Any:
    """``2**x`` for ``x`` up to 128. Exactly 0 from -127 down, and NaN for NaN."""

    def emit_row(builder: Any, x: Any) -> Any:
        x = _larger(builder, x, constant(x, -127.0))
        # Adding this leaves round(x) + 127, a float's exponent field, in the lowest bits.
        magic = constant(x, ROUNDER + 127)
        shifted = builder.fadd(x, magic)
        fraction = builder.fsub(x, builder.fsub(shifted, magic))
        terms = [constant(x, float(term)) for term in (1.0, *_EXP2_SERIES.coef)]
        series = terms.pop()
        while terms:
            series = _fma(builder, series, fraction, terms.pop())
        bits = builder.bitcast(shifted, shaped(I32, x))
        power = builder.bitcast(builder.shl(bits, constant(bits, 23)), x.type)
        return builder.fmul(series, power)

    return elementwise(emit_row, x)


def _reduction(combine: Callable[..., Any]) -> Any:
    def reduce(tile: Any) -> Any:
        def emit(builder: Any, tile: Any) -> Any:
            row = builder.extract_value(tile, 0)
            while half := row.type.count // 2:
                halves = (shuffle(builder, row, row, range(i, i + half)) for i in (0, half))
                row = combine(builder, *halves)
            return builder.extract_element(row, I32(0))

        return types.float32, emit

    return primitive(reduce)


lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(_larger)


@primitive
def zeros(rows: Any, width: Any) -> Any:
    kind = Tile(rows.literal_value, width.literal_value)
    return kind, lambda _builder, _rows, _width: ir.ArrayType(kind.vector, kind.rows)(None)


@primitive
def splat(value: Any) -> Any:
    """One row of ``LANES`` copies."""
    return Tile(1, LANES), lambda builder, x: from_rows(builder, [_row(builder, x, 0, LANES)])


@primitive
def repeat(value: Any, width: Any) -> Any:
    """One row of ``width`` copies."""
    kind = Tile(1, width.literal_value)
    return kind, lambda builder, x, _width: from_rows(builder, [_row(builder, x, 0, kind.width)])


@primitive
def side_by_side(left: Any, right: Any, width: Any) -> Any:
    """One row of ``width``: ``left``, and then ``right`` if there is room."""
    kind = Tile(1, width.literal_value)

    def emit(builder: Any, left: Any, right: Any, _width: Any) -> Any:
        first, second = (builder.extract_value(half, 0) for half in (left, right))
        return from_rows(builder, [shuffle(builder, first, second, range(kind.width))])

    return kind, emit


def _row_addresses(builder: Any, kind: Any, pointer: Any, stride: Any, rows: int) -> list[Any]:
    # The mask hides that the offsets are multiples of one stride. LLVM would otherwise save
    # registers by adding them up again in each turn of a loop.
    offsets = (builder.and_(builder.mul(stride, I64(i)), I64((1 << 48) - 1)) for i in range(rows))
    return [advance(builder, kind, pointer, offset) for offset in offsets]


@primitive
def load(pointer: Any, width: Any) -> Any:
    """One row of ``width`` elements, as float32."""
    stored = ir.VectorType(pointer.stored, width.literal_value)

    def emit(builder: Any, source: Any, _width: Any) -> Any:
        return from_rows(builder, [widen(builder, pointer.element, read(builder, source, stored))])

    return Tile(1, stored.count), emit


@primitive
def load_like(like: Any, pointer: Any, stride: Any) -> Any:
    """A tile of the shape of ``like``, from rows that are ``stride`` floats apart."""

    def emit(builder: Any, _like: Any, source: Any, stride: Any) -> Any:
        rows = _row_addresses(builder, pointer, source, stride, like.rows)
        return from_rows(builder, [read(builder, row, like.vector) for row in rows])

    return like, emit


@primitive
def load_column(like: Any, pointer: Any, stride: Any) -> Any:
    """A tile of the shape of ``like``, whose row ``i`` repeats ``pointer[i * stride]``."""

    def emit(builder: Any, _like: Any, source: Any, stride: Any) -> Any:
        rows = _row_addresses(builder, pointer, source, stride, like.rows)
        return from_rows(
            builder, [broadcast(builder, read(builder, r, F32), like.width) for r in rows]
        )

    return like, emit


def _mask(builder: Any, count: Any, width: int) -> Any:
    counts = broadcast(builder, builder.trunc(count, I32), width)
    return builder.icmp_signed("<", counts.type(list(range(width))), counts)


def _is_whole(builder: Any, count: Any, width: int) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, I64(width)), likely=True)


@primitive
def load_some(pointer: Any, count: Any, fill: Any) -> Any:
    """One row of ``LANES`` floats. Only the first ``count`` are read; the rest are ``fill``."""
    kind = Tile(1, LANES)

    def emit(builder: Any, source: Any, count: Any, fill: Any) -> Any:
        with _is_whole(builder, count, LANES) as (whole, part):
            with whole:
                all_lanes = read(builder, source, kind.vector), builder.block
            with part:
                rest = I32(4), _mask(builder, count, LANES), _row(builder, fill, 0, LANES)
                name = f"llvm.masked.load.v{LANES}f32.p0"
                some_lanes = call(builder, name, kind.vector, source, *rest), builder.block
        row = builder.phi(kind.vector)
        row.add_incoming(*all_lanes)
        row.add_incoming(*some_lanes)
        return from_rows(builder, [row])

    return kind, emit


@primitive
def store_spaced(pointer: Any, spacing: Any, row: Any) -> Any:
    """Write one row in the pointer's own type, with its elements ``spacing`` apart."""

    def emit(builder: Any, target: Any, _spacing: Any, tile: Any) -> None:
        stored = narrow(builder, pointer.element, builder.extract_value(tile, 0))
        if spacing.literal_value == 1:
            return write(builder, target, stored)
        for lane in range(row.width):
            at = advance(builder, pointer, target, I64(lane * spacing.literal_value))
            write(builder, at, builder.extract_element(stored, I32(lane)))

    return types.void, emit


@primitive
def store_low_bits(pointer: Any, row: Any) -> Any:
    """Write one row, to which ``ROUNDER`` was added, as integers of the pointer's type."""

    def emit(builder: Any, target: Any, tile: Any) -> None:
        words = builder.bitcast(builder.extract_value(tile, 0), ir.VectorType(I32, row.width))
        write(builder, target, builder.trunc(words, shaped(pointer.stored, words)))

    return types.void, emit


@primitive
def store(pointer: Any, stride: Any, tile: Any, count: Any) -> Any:
    """Write the first ``count`` columns of a tile to rows that are ``stride`` floats apart."""

    def emit(builder: Any, target: Any, stride: Any, value: Any, count: Any) -> None:
        addresses = _row_addresses(builder, pointer, target, stride, tile.rows)
        rows = [(builder.extract_value(value, i), at) for i, at in enumerate(addresses)]
        with _is_whole(builder, count, tile.width) as (whole, part):
            with whole:
                for row, at in rows:
                    write(builder, at, row)
            with part:
                mask = _mask(builder, count, tile.width)
                name = f"llvm.masked.store.v{tile.width}f32.p0"
                for row, at in rows:
                    call(builder, name, ir.VoidType(), row, at, I32(4), mask)

    return types.void, emit
