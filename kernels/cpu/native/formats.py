"""Reads quantised panels as float32.

Eight-bit codes lie input by input. In int4 and FP4, four inputs share ``PANEL / 2`` words, a byte
each: its lower nibble belongs to the first half of the outputs and its upper nibble to the second.
For integer dot products, four inputs of eight-bit codes share ``PANEL`` words in the same way.
"""

from typing import Any

from llvmlite import ir

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.pointers import (
    F32,
    I8,
    I16,
    I32,
    as_e4m3,
    as_floats,
    as_shorts,
    constant,
    read,
    shaped,
    widen,
)
from shardwell.kernels.cpu.native.tiles import (
    Tile,
    broadcast,
    concatenate,
    fma,
    from_rows,
    load,
    smaller,
)
from shardwell.kernels.cpu.native.unit import (
    FORMAT,
    HEADER_BYTES,
    PAIRED,
    PANEL,
    STEP_BYTES,
    TARGET,
)

INT4, INT8 = FORMAT in ("int4", "w4a8"), FORMAT in ("int8", "w8a8")
FP4, FP8 = FORMAT == "fp4", FORMAT == "fp8"
NIBBLES = INT4 or FP4

#: Taken from codes and zero points alike, where the processor wants signed bytes.
CODE_OFFSET = 128 if FORMAT == "w8a8" and TARGET.byte_dot != "vnni" else 0


@primitive
def load_nibbles(steps: Any, shift: Any, byte: Any) -> Any:
    """The codes in one ``byte`` of the words ``>> shift``, each left at its place value."""

    def emit(builder: Any, source: Any, shift: Any, byte: Any) -> Any:
        raw = read(builder, source, ir.VectorType(I32, PANEL // 2))
        shift, byte = (broadcast(builder, builder.trunc(n, I32), PANEL // 2) for n in (shift, byte))
        raw, position = builder.lshr(raw, shift), builder.mul(byte, constant(raw, 8))
        masks = (builder.shl(constant(raw, mask), position) for mask in (0x0F, 0xF0))
        halves = (builder.and_(raw, mask) for mask in masks)
        floats = (builder.sitofp(half, shaped(F32, raw)) for half in halves)
        return from_rows(builder, [concatenate(builder, *floats)])

    return Tile(1, PANEL), emit


@primitive
def _nibble_units() -> Any:
    kind = Tile(1, PANEL)
    units = [1.0] * (PANEL // 2) + [1 / 16] * (PANEL // 2)
    return kind, lambda builder: from_rows(builder, [kind.vector(units)])


@primitive
def _load_e4m3(pointer: Any) -> Any:
    """The values over 256: what their bits mean when moved to the same fields of a float16."""

    def emit(builder: Any, source: Any) -> Any:
        raw = read(builder, source, ir.VectorType(I8, PANEL))
        bits = builder.sext(raw, shaped(I16, raw))
        bits = builder.and_(builder.shl(bits, constant(bits, 7)), constant(bits, ~0x4000))
        return from_rows(builder, [widen(builder, "float16", bits)])

    return Tile(1, PANEL), emit


@primitive
def _load_e2m1(steps: Any, byte: Any) -> Any:
    """The values of the codes in one ``byte`` of the words."""

    def emit(builder: Any, source: Any, byte: Any) -> Any:
        raw = read(builder, source, ir.VectorType(I32, PANEL // 2))
        raw = builder.lshr(
            raw, broadcast(builder, builder.trunc(builder.shl(byte, byte.type(3)), I32), PANEL // 2)
        )
        codes = concatenate(builder, raw, builder.lshr(raw, constant(raw, 4)))
        fields = builder.shl(builder.and_(codes, constant(codes, 7)), constant(codes, 22))
        size = builder.bitcast(builder.add(fields, constant(codes, 126 << 23)), shaped(F32, codes))
        # That gives 0.5 and 0.75 for the two subnormal codes, which stand for 0 and 0.5.
        size = smaller(builder, size, builder.fsub(builder.fadd(size, size), constant(size, 1.0)))
        sign = builder.and_(builder.shl(codes, constant(codes, 28)), constant(codes, -1 << 31))
        bits = builder.or_(builder.bitcast(size, codes.type), sign)
        return from_rows(builder, [builder.bitcast(bits, size.type)])

    return Tile(1, PANEL), emit


@inline
def panel_bytes(columns: int, group_size: int) -> int:
    if PAIRED:
        columns += columns % 2
    return columns // group_size * HEADER_BYTES + columns * STEP_BYTES


@inline
def read_header(group: Any) -> Any:
    """The scale and offset that ``read_weights`` needs in this group."""
    if FP4:
        small = load(as_e4m3(group), PANEL)
        return small, small
    scale = load(as_floats(group), PANEL)
    if FP8:
        return scale * 256.0, scale
    if INT4:
        return scale * _nibble_units(), load(group + 4 * PANEL, PANEL) * scale * -1.0
    return scale, load(as_shorts(group + 4 * PANEL), PANEL) * scale * -1.0


@inline
def read_weights(steps: Any, k: int, header: Any) -> Any:
    """The weights of input ``k`` of the four that begin at ``steps``."""
    scale, offset = header
    if INT4:
        return fma(load_nibbles(steps, 8 * k, 0), scale, offset)
    if FP4:
        return _load_e2m1(steps, k) * scale
    if INT8:
        return fma(load(steps + k * STEP_BYTES, PANEL), scale, offset)
    return _load_e4m3(steps + k * STEP_BYTES) * scale
