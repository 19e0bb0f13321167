"""Typed pointers, with C's indexing and arithmetic. Narrow floats read and write as float32."""

import operator
import struct
from typing import Annotated, Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from shardwell.kernels.cpu.native.define import DEFERRED, binary_operator, primitive
from shardwell.kernels.cpu.native.unit import ELEMENT, TARGET, X86
from shardwell.kernels.shapes import FP8_MAX

Bytes = Annotated[Any, "uint8"]
Shorts = Annotated[Any, "int16"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Floats = Annotated[Any, "float32"]
Stored = Annotated[Any, ELEMENT]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
ADDRESS = I8.as_pointer()

# Each element's type in memory, its size, and the type that it is read as.
_ELEMENTS = {
    "uint8": (I8, 1, types.int64),
    "int16": (I16, 2, types.int64),
    "int32": (I32, 4, types.int64),
    "int64": (I64, 8, types.int64),
    "e4m3": (I8, 1, types.float32),
    "bfloat16": (I16, 2, types.float32),
    "float16": (I16, 2, types.float32),
    "float32": (F32, 4, types.float32),
    "float64": (F64, 8, types.float64),
}

_CONVERTS_HALVES = not X86 or "+f16c" in TARGET.features.split(",")


class Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        self.stored, self.itemsize, self.value = _ELEMENTS[element]
        super().__init__(f"{element}*")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, ADDRESS)


def shaped(element: Any, like: Any) -> Any:
    """``element``, or a vector of it if the value ``like`` is a vector."""
    is_vector = isinstance(like.type, ir.VectorType)
    return ir.VectorType(element, like.type.count) if is_vector else element


def constant(like: Any, value: float) -> Any:
    is_vector = isinstance(like.type, ir.VectorType)
    return like.type([value] * like.type.count if is_vector else value)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def call_on_target(builder: Any, intrinsic: str, result: Any, *values: Any) -> Any:
    """``call``, for an intrinsic that this host may lack."""
    llvm.add_symbol(DEFERRED + intrinsic, 1)
    return call(builder, DEFERRED + intrinsic, result, *values)


def advance(builder: Any, kind: Pointer, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [builder.mul(count, I64(kind.itemsize))])


def read(builder: Any, pointer: Any, stored: Any) -> Any:
    return builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def widen(builder: Any, element: str, raw: Any) -> Any:
    """The float32 value of a stored scalar or vector."""
    floats = shaped(F32, raw)
    if element == "e4m3":
        # In the same fields of a float16, its bits give 1/256 of it. NaN reads as 480.
        bits = builder.sext(raw, shaped(I16, raw))
        bits = builder.and_(builder.shl(bits, constant(bits, 7)), constant(bits, ~0x4000))
        small = widen(builder, "float16", bits)
        return builder.fmul(small, constant(small, 256.0))
    if element == "bfloat16":
        bits = builder.zext(raw, shaped(I32, raw))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)
    if element == "float16" and _CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(raw, shaped(ir.HalfType(), raw)), floats)
    if element == "float16":
        return _widen_half_by_hand(builder, raw)
    if element == "uint8":
        return builder.sitofp(builder.zext(raw, shaped(I32, raw)), floats)
    return raw if element == "float32" else builder.sitofp(raw, floats)


def _widen_half_by_hand(builder: Any, raw: Any) -> Any:
    bits = builder.sext(raw, shaped(I32, raw))
    bits = builder.and_(builder.shl(bits, constant(bits, 13)), constant(bits, 0x8FFFE000))
    value = builder.bitcast(bits, shaped(F32, raw))
    exponent = constant(raw, 0x7C00)
    special = builder.icmp_unsigned("==", builder.and_(raw, exponent), exponent)
    not_finite = builder.bitcast(builder.or_(bits, constant(bits, 0x7F800000)), value.type)
    return builder.select(special, not_finite, builder.fmul(value, constant(value, 2.0**112)))


def _round_off(builder: Any, bits: Any, dropped: int) -> Any:
    """Shift right, rounding to the nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, constant(bits, dropped)), constant(bits, 1))
    bias = builder.add(odd, constant(bits, (1 << dropped - 1) - 1))
    return builder.lshr(builder.add(bits, bias), constant(bits, dropped))


def _at_most(builder: Any, bits: Any, limit: int) -> Any:
    most = constant(bits, limit)
    return builder.select(builder.icmp_unsigned(">", bits, most), most, bits)


def narrow(builder: Any, element: str, value: Any) -> Any:
    """The stored form of a float32 scalar or vector."""
    if element == "float32":
        return value
    if element == "float16" and _CONVERTS_HALVES:
        half = builder.fptrunc(value, shaped(ir.HalfType(), value))
        return builder.bitcast(half, shaped(I16, value))
    bits = builder.bitcast(value, shaped(I32, value))
    size, width = builder.and_(bits, constant(bits, 0x7FFFFFFF)), 8 if element == "e4m3" else 16
    is_nan = builder.icmp_unsigned(">", size, constant(bits, 0x7F800000))
    if element == "float16":
        small = builder.fmul(builder.bitcast(size, value.type), constant(value, 2.0**-112))
        size = _at_most(builder, _round_off(builder, builder.bitcast(small, bits.type), 13), 0x7C00)
    elif element == "e4m3":
        size = _narrow_to_e4m3(builder, size)
    else:
        size = _round_off(builder, size, 16)
    sign = builder.lshr(builder.and_(bits, constant(bits, -1 << 31)), constant(bits, 32 - width))
    code = builder.select(is_nan, constant(bits, (1 << width - 1) - 1), builder.or_(size, sign))
    return builder.trunc(code, shaped(ir.IntType(width), value))


def _narrow_to_e4m3(builder: Any, bits: Any) -> Any:
    """Of a positive float32. What is too large becomes the largest number."""
    bits = _at_most(builder, bits, int.from_bytes(struct.pack(">f", FP8_MAX)))
    size = builder.bitcast(bits, shaped(F32, bits))
    normal = builder.sub(_round_off(builder, bits, 20), constant(bits, 120 << 3))
    # Beside 2**14, a float32's last place is e4m3's smallest number.
    subnormal = builder.bitcast(builder.fadd(size, constant(size, 2.0**14)), bits.type)
    return builder.select(
        builder.fcmp_ordered("<", size, constant(size, 2.0**-6)), subnormal, normal
    )


def _offset(kind: Pointer, _count: Any) -> Any:
    return kind, lambda builder, pointer, count: advance(builder, kind, pointer, count)


def _get(kind: Pointer, _index: Any) -> Any:
    def emit(builder: Any, pointer: Any, index: Any) -> Any:
        raw = read(builder, advance(builder, kind, pointer, index), kind.stored)
        if kind.value is types.int64:
            return (builder.zext if kind.element == "uint8" else builder.sext)(raw, I64)
        return widen(builder, kind.element, raw) if kind.value is types.float32 else raw

    return kind.value, emit


def _type_set(_context: Any) -> Any:
    def typer(kind: Any, index: Any, value: Any) -> Any:
        return types.void(kind, types.int64, kind.value) if isinstance(kind, Pointer) else None

    return typer


def _set(_context: Any, builder: Any, signature: Any, values: Any) -> None:
    kind, (pointer, index, value) = signature.args[0], values
    if kind.value is types.int64:
        value = builder.trunc(value, kind.stored)
    elif kind.value is types.float32:
        value = narrow(builder, kind.element, value)
    write(builder, advance(builder, kind, pointer, index), value)


binary_operator("add", Pointer, types.Integer, _offset)
binary_operator("getitem", Pointer, types.Integer, _get)
type_callable(operator.setitem)(_type_set)
lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)(_set)


def _caster(element: str) -> Any:
    def cast(source: Any) -> Any:
        def emit(builder: Any, value: Any) -> Any:
            return value if isinstance(source, Pointer) else builder.inttoptr(value, ADDRESS)

        return Pointer(element), emit

    return primitive(cast)


as_bytes, as_shorts, as_ints, as_longs = map(_caster, ("uint8", "int16", "int32", "int64"))
as_e4m3, as_floats, as_doubles = map(_caster, ("e4m3", "float32", "float64"))
as_stored = _caster(ELEMENT if ELEMENT in _ELEMENTS else "uint8")


@primitive
def address(pointer: Any) -> Any:
    """Zero for an argument that was given as None."""
    return types.int64, lambda builder, pointer: builder.ptrtoint(pointer, I64)


@primitive
def copy(target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, to: Any, origin: Any, count: Any) -> None:
        cgutils.raw_memcpy(builder, to, origin, count, target.itemsize)

    return types.void, emit


def emit_prefetch(builder: Any, pointer: Any, level: int = 1) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


@primitive
def prefetch(pointer: Any) -> Any:
    """Start reading a cache line. Any address will do."""
    return types.void, emit_prefetch
