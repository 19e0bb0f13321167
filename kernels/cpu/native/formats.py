"""Reads the panels of the unit's format as float32. A dense panel is one group with no header."""

from typing import Any

from llvmlite import ir

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.pointers import (
    F32,
    I8,
    I16,
    I32,
    as_floats,
    as_shorts,
    as_stored,
    constant,
    read,
    shaped,
    widen,
)
from shardwell.kernels.cpu.native.products import load_run
from shardwell.kernels.cpu.native.tiles import Tile, concatenate, fma, from_rows, load, zeros
from shardwell.kernels.cpu.native.unit import FORMAT, HEADER_BYTES, PANEL, QUANTIZED, STEP_BYTES

INT4, INT8, FP8 = (name == FORMAT for name in ("int4", "int8", "fp8"))


@primitive
def _load_nibbles(pointer: Any) -> Any:
    """The low halves of ``PANEL / 2`` bytes, then their high halves."""

    def emit(builder: Any, source: Any) -> Any:
        raw = read(builder, source, ir.VectorType(I8, PANEL // 2))
        both = builder.zext(raw, shaped(I32, raw))
        halves = builder.and_(both, constant(both, 15)), builder.lshr(both, constant(both, 4))
        floats = (builder.sitofp(half, shaped(F32, raw)) for half in halves)
        return from_rows(builder, [concatenate(builder, *floats)])

    return Tile(1, PANEL), emit


@primitive
def _load_e4m3(pointer: Any) -> Any:
    """The values over 256: what their bits mean when moved to the same fields of a float16."""

    def emit(builder: Any, source: Any) -> Any:
        raw = read(builder, source, ir.VectorType(I8, PANEL))
        bits = builder.sext(raw, shaped(I16, raw))
        bits = builder.and_(builder.shl(bits, constant(bits, 7)), constant(bits, ~0x4000))
        return from_rows(builder, [widen(builder, "float16", bits)])

    return Tile(1, PANEL), emit


@inline
def panel_bytes(columns: int, group_size: int) -> int:
    return columns // group_size * HEADER_BYTES + columns * STEP_BYTES


@inline
def read_header(group: Any) -> Any:
    """The scale and offset that ``read_weights`` needs in this group."""
    if not QUANTIZED:
        return zeros(1, PANEL), zeros(1, PANEL)
    scale = load(as_floats(group), PANEL)
    if FP8:
        return scale * 256.0, scale
    if INT4:
        return scale, load(group + 4 * PANEL, PANEL) * scale * -1.0
    return scale, load(as_shorts(group + 4 * PANEL), PANEL) * scale * -1.0


@inline
def read_weights(step: Any, scale: Any, offset: Any) -> Any:
    """One input's weights. They are scaled before they meet an activation, however large."""
    if INT4:
        return fma(_load_nibbles(step), scale, offset)
    if INT8:
        return fma(load(step, PANEL), scale, offset)
    if FP8:
        return _load_e4m3(step) * scale
    return load_run(scale, as_stored(step))
