"""Triton's launches: each is queued, and its interpreter then works on the device's own memory."""

import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from ptx import evaluate_ptx
from shortcuts import take_shortcuts
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from vgpu import DRY, device


def _widen(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(data):
    rounded = torch.from_numpy(np.array(data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _teach_bfloat16(builder):
    """The interpreter holds bfloat16 as integers, and would do integer arithmetic on them."""
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, x, to):
        return _narrow(_widen(x).data) if to.scalar == tl.bfloat16 else cast(self, _widen(x), to)

    def binary_op(self, a, b, operation):
        result = binary(self, _widen(a), _widen(b), operation)
        rounds = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return _narrow(result.data) if rounds else result

    def inline_asm(self, source, constraints, values, *_):
        result = TensorHandle(evaluate_ptx(source, [value.data for value in values]), tl.int32)
        return SimpleNamespace(get_result=lambda _: result)

    builder.create_inline_asm = inline_asm
    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.get_bf16 = lambda self, value: _narrow([value])


def _teach_fp8(builder):
    """The interpreter rounds to e4m3 wrongly at a power of two, and reads its NaN as a number."""
    convert, dot = builder.create_fp_to_fp, builder.create_dot

    def fp_to_fp(self, x, to, rounding):
        if to.scalar != tl.float8e4nv:
            return convert(self, x, to, rounding)
        saturated = torch.from_numpy(np.array(_widen(x).data, np.float32)).clamp(-448, 448)
        return TensorHandle(saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), to.scalar)

    def decode(x):
        if x.dtype.scalar != tl.float8e4nv:
            return x
        codes = torch.from_numpy(np.array(x.data)).view(torch.float8_e4m3fn)
        return TensorHandle(codes.float().numpy(), tl.float32)

    builder.create_fp_to_fp = fp_to_fp
    builder.create_dot = lambda self, a, b, *rest: dot(self, decode(a), decode(b), *rest)


def _guard_stores(builder):
    """A store to memory that nobody has allocated is an illegal address, as on a card."""
    store = builder.create_masked_store

    def guarded(self, pointers, values, mask, *rest):
        targets = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if targets.size:
            device.require_mapped(int(targets.min()))
            device.require_mapped(int(targets.max()))
        return store(self, pointers, values, mask, *rest)

    builder.create_masked_store = guarded


def _patch_each_module_once():
    """Triton patches its language for every call, which takes most of the interpreter's time."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            # Triton 3.6's own fails under numpy 2.4 and later.
            tl.tensor.__index__ = lambda self: int(self.handle.data.squeeze())
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _pointer(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.numel() and not (value.is_cuda or value.is_pinned()):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return device.Address(value)


def _launch(function, *args, grid, warmup, **kwargs):
    if not callable(grid) and max(grid[1:], default=0) > 65535:
        raise RuntimeError("Triton Error [CUDA]: invalid argument")
    device.note_launch(function.__name__)
    if DRY:  # a Triton kernel allocates nothing
        device.counts[function.__name__] += 1
        return
    args, kwargs = device.map_leaves(_pointer, (args, kwargs))
    if (defect := device.defect(function.__name__)) == "too large":
        raise triton.OutOfResources(81920, 65536, "shared memory")

    def run():
        GridExecutor(function.rewrite(), function.arg_names, grid)(*args, **kwargs)
        if defect == "wrong":
            args[0].view().mul_(2)
        elif defect == "faults":
            device.require_mapped(8)
        elif defect == "hangs":
            threading.Event().wait()

    if error := device.submit(function.__name__, run):
        raise RuntimeError(f"Triton Error [CUDA]: {error}")


def attach():
    take_shortcuts()
    _teach_bfloat16(InterpreterBuilder)
    _teach_fp8(InterpreterBuilder)
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # no launch starts early here
    _guard_stores(InterpreterBuilder)
    _patch_each_module_once()
    interpreter.InterpretedFunction.run = _launch
    GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    triton.runtime.driver.set_active(SimpleNamespace(get_current_device=torch.cuda.current_device))
