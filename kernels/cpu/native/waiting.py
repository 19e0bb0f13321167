"""Atomic words, calls into the C library, and how to wait for another core."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardwell.kernels.cpu.native.define import native, primitive
from shardwell.kernels.cpu.native.pointers import I32, I64, call, call_on_target
from shardwell.kernels.cpu.native.unit import TARGET, X86
from shardwell.kernels.cpu.target import LINE_BYTES

#: 64-bit words in a line.
LINE = LINE_BYTES // 8

# A peer that is running arrives within the spin. One that is not may need this very core, so the
# wait goes on by yielding it, and after that by sleeping.
_SPIN_NS = 20_000
_YIELD_NS = 2_000_000
_LONGEST_NAP_US = 2000


def _word(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I64.as_pointer())


@primitive
def atomic_load(pointer: Any) -> Any:
    return types.int64, lambda builder, at: builder.load_atomic(_word(builder, at), "seq_cst", 8)


@primitive
def atomic_store(pointer: Any, value: Any) -> Any:
    """A release: whoever loads the value also sees all that was written before it."""

    def emit(builder: Any, at: Any, value: Any) -> None:
        builder.store_atomic(value, _word(builder, at), "release", 8)

    return types.void, emit


@primitive
def atomic_add(pointer: Any, value: Any) -> Any:
    """Returns the value before."""

    def emit(builder: Any, at: Any, value: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, at), value, "seq_cst")

    return types.int64, emit


@primitive
def libc(name: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of pointers and words, and ignore its result."""

    def emit(builder: Any, _name: Any, values: Any) -> None:
        call(builder, name.literal_value, I32, *cgutils.unpack_tuple(builder, values))

    return types.void, emit


@primitive
def now_ns() -> Any:
    def emit(builder: Any) -> Any:
        clock = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(clock), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64, emit


@primitive
def _spin_hint() -> Any:
    def emit(builder: Any) -> None:
        if X86:
            call_on_target(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif TARGET.triple.startswith(("aarch64", "arm64")):
            call_on_target(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void, emit


@native
def linger(since: int) -> bool:
    """Pass a moment awake, unless the wait that began at ``since`` has gone on too long for it."""
    waited = now_ns() - since
    if waited < _SPIN_NS:
        _spin_hint()
    elif waited < _YIELD_NS:
        libc("sched_yield", ())
    return bool(waited < _YIELD_NS)


@native
def back_off(since: int) -> None:
    """Pass a moment of a wait that nobody will signal the end of. Naps add at most 1/32 to it."""
    if not linger(since):
        libc("usleep", (min((now_ns() - since) // 32_000, _LONGEST_NAP_US),))
