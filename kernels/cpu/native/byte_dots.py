"""Exact dot products of bytes, in each processor's instructions.

Each takes a vector of 32-bit sums, a vector with four codes for each sum, and four activations
repeated to the same length. Activations lie within 127 of zero. Eight-bit codes are unsigned for
VNNI and signed for the others.
"""

from typing import Any

from llvmlite import ir

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.formats import INT4
from shardwell.kernels.cpu.native.pointers import (
    I8,
    I16,
    I32,
    I64,
    advance,
    call,
    call_on_target,
    constant,
    read,
)
from shardwell.kernels.cpu.native.tiles import broadcast, from_rows, join, shuffle, split
from shardwell.kernels.cpu.native.unit import PANEL, STEP_BYTES, TARGET, X86

#: Inputs that ``add_dots`` takes.
DOT_INPUTS = 16
# Where a dot product takes several instructions, LLVM would spill those of a longer run.
_UNROLLED = 4 if TARGET.byte_dot in ("avx2", "neon") else DOT_INPUTS

_SUMS = ir.VectorType(I32, PANEL // 2 if X86 else 4)  # one register
_PAIRS, _BYTES = ir.VectorType(I16, 2 * _SUMS.count), ir.VectorType(I8, 4 * _SUMS.count)


def _vnni(builder: Any, sums: Any, codes: Any, inputs: Any) -> Any:
    words = (builder.bitcast(each, _SUMS) for each in (codes, inputs))
    name = f"llvm.x86.avx512.vpdpbusd.{32 * _SUMS.count}"  # AVX-VNNI's too
    return call_on_target(builder, name, _SUMS, sums, *words)


def _avx2(builder: Any, sums: Any, codes: Any, inputs: Any) -> Any:
    if not INT4:
        # Pairs are summed in 16 bits, and saturate. With its sign moved over, a code is at most
        # 128, and 2 * 128 * 127 fits.
        inputs = call_on_target(builder, "llvm.x86.avx2.psign.b", _BYTES, inputs, codes)
        codes = call(builder, "llvm.abs.v32i8", _BYTES, codes, ir.IntType(1)(0))
    pairs = call_on_target(builder, "llvm.x86.avx2.pmadd.ub.sw", _PAIRS, codes, inputs)
    fours = call_on_target(builder, "llvm.x86.avx2.pmadd.wd", _SUMS, pairs, constant(pairs, 1))
    return builder.add(sums, fours)


def _sdot(builder: Any, sums: Any, codes: Any, inputs: Any) -> Any:
    return call_on_target(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _SUMS, sums, codes, inputs)


def _neon(builder: Any, sums: Any, codes: Any, inputs: Any) -> Any:
    products = builder.mul(
        *(builder.sext(each, ir.VectorType(I16, 16)) for each in (codes, inputs))
    )
    halves = (shuffle(builder, products, products, range(i, i + 8)) for i in (0, 8))
    pairs = call_on_target(builder, "llvm.aarch64.neon.addp.v8i16", _PAIRS, *halves)
    fours = call_on_target(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", _SUMS, pairs)
    return builder.add(sums, fours)


_dot = {"vnni": _vnni, "avx2": _avx2, "sdot": _sdot, "neon": _neon}[str(TARGET.byte_dot)]


def _read_codes(builder: Any, steps: Any, k: int) -> list[Any]:
    """The registers that hold inputs ``k`` to ``k + 4`` of a panel."""
    offsets = range(k * STEP_BYTES, (k + 4) * STEP_BYTES, _BYTES.count)
    codes = [read(builder, builder.gep(steps, [I64(at)]), _BYTES) for at in offsets]
    if not INT4:
        return codes
    upper = [builder.lshr(each, constant(each, 4)) for each in codes]
    return [builder.and_(each, constant(each, 15)) for each in codes] + upper


@primitive
def _add_unrolled(sums: Any, x: Any, stride: Any, steps: Any) -> Any:
    """Add the products of ``_UNROLLED`` inputs to a tile whose bits are taken as integers."""
    count = _SUMS.count

    def emit(builder: Any, tile: Any, left: Any, stride: Any, steps: Any) -> Any:
        rows = [split(builder, builder.extract_value(tile, i), _SUMS) for i in range(sums.rows)]
        for k in range(0, _UNROLLED, 4):
            codes = _read_codes(builder, steps, k)
            for i, row in enumerate(rows):
                at = advance(
                    builder, x, left, builder.add(builder.mul(stride, I64(i)), I64(k // 4))
                )
                inputs = builder.bitcast(broadcast(builder, read(builder, at, I32), count), _BYTES)
                row[:] = (_dot(builder, *each, inputs) for each in zip(row, codes, strict=True))
        return from_rows(builder, [join(builder, row) for row in rows])

    return sums, emit


@inline
def _add_in_a_loop(sums: Any, x: Any, stride: int, steps: Any) -> Any:
    for k in range(DOT_INPUTS // _UNROLLED):
        sums = _add_unrolled(sums, x + k, stride, steps + k * _UNROLLED * STEP_BYTES)
    return sums


add_dots = _add_unrolled if _UNROLLED == DOT_INPUTS else _add_in_a_loop
