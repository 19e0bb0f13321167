"""Runs kernels on a team of threads, at once or as a recorded program.

A call is a record of 64-bit words, and a program is a run of records. Native code walks the
program, so a replayed pass costs Python one call however many kernels it has.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwell.kernels.cpu.library import Library, NativeFunction
from shardwell.kernels.cpu.memory import BufferPool, reserve
from shardwell.kernels.cpu.target import LINE_BYTES, TEAM_LINES
from shardwell.kernels.interface import ExchangeAborted

Output = TypeVar("Output")

# Between these sizes malloc tends to hand back fresh pages, and faulting them in slows a prefill.
_POOLED_BYTES = range(512 << 10, (64 << 20) + 1)

_DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "bfloat16", "float16", "int16", "int32", "int64")
} | {"e4m3": torch.uint8}


@dataclass
class _Recording:
    arena: BufferPool
    records: list[bytes] = field(default_factory=list)
    operands: list[Tensor] = field(default_factory=list)  # kept alive for the replays

    def of(self, run: Callable[[], Output]) -> Output:
        token = _recording.set(self)
        try:
            return run()
        finally:
            _recording.reset(token)

    def add(self, record: bytes, arguments: Sequence[object]) -> None:
        self.records.append(record)
        # Holding an intermediate would stop later ones from reusing its buffer.
        self.operands += [
            tensor
            for tensor in arguments
            if isinstance(tensor, Tensor)
            and tensor.untyped_storage().data_ptr() not in self.arena.buffers
        ]


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def is_recording() -> bool:
    return _recording.get() is not None


def strided(x: Tensor) -> tuple[Tensor, int]:
    """A matrix whose rows may lie apart, as a kernel takes it."""
    return x if x.is_contiguous() else x[:1], x.stride(0)


def _encode(function: NativeFunction, tasks: int, arguments: Sequence[Any]) -> bytes:
    words = list(arguments)
    for index, kind in enumerate(function.parameters):
        if kind == "int" or kind == "float":
            continue
        tensor = words[index]
        if tensor is None:
            words[index] = 0
        elif tensor.is_contiguous() and (kind == "uint8" or tensor.dtype is _DTYPES[kind]):
            words[index] = tensor.data_ptr()
        else:
            raise TypeError(
                f"Argument {index} of the CPU kernel {function.name} must be contiguous {kind}, "
                f"but is {tensor.dtype} of shape {tuple(tensor.shape)}, strides {tensor.stride()}."
            )
    return function.record.pack(function.address, tasks, len(words), *words)


def _bind(function: NativeFunction, *parameters: Any) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)(function.address)  # releases the GIL


class KernelLauncher:
    """The calling thread and ``threads - 1`` helpers, which sleep while there is no work."""

    def __init__(self, library: Library, threads: int) -> None:
        word = ctypes.c_int64
        self.threads = threads
        self._state = reserve((TEAM_LINES + threads) * LINE_BYTES)
        self._team = self._state.data_ptr()
        self._execute = _bind(library["execute"], word, ctypes.c_char_p, word)
        self._turn = threading.Lock()
        self._pool = BufferPool()
        self._scratch = torch.empty(0)
        self._arena: list[Tensor] = []  # the intermediates of every recorded program

        _bind(library["assemble"], word, word)(self._team, threads)
        serve = _bind(library["serve"], word, word)
        helpers = [
            threading.Thread(target=serve, args=(self._team, i), name=f"kernels-{i}", daemon=True)
            for i in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, _bind(library["dismiss"], word), self._state, helpers)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor for a kernel to fill."""
        if (recording := _recording.get()) is not None:
            return recording.arena.take(shape, dtype)
        if math.prod(shape) * dtype.itemsize in _POOLED_BYTES:
            return self._pool.take(shape, dtype)
        return torch.empty(shape, dtype=dtype)

    def scratch(self, floats: int) -> tuple[Tensor, int]:
        """Room for each thread during one kernel, and the distance between the threads' rooms.

        All kernels get the same, so that a thread finds it in its own cache.
        """
        if self._scratch.shape[0] < self.threads * floats:
            self._scratch = reserve(4 * self.threads * max(1 << floats.bit_length(), 1024)).view(
                torch.float32
            )
        return self._scratch, self._scratch.shape[0] // self.threads

    def launch(
        self, function: NativeFunction, tasks: int, *arguments: Tensor | float | None
    ) -> None:
        """Call a kernel once for each of ``tasks``, in any order and on any of the threads."""
        record = _encode(function, tasks, arguments)
        if (recording := _recording.get()) is not None:
            recording.add(record, arguments)
        else:
            self._run(record)

    def record(self, run: Callable[[], Output]) -> Callable[[], Output]:
        """Note what ``run`` launches, through any launcher, without running any of it."""
        recording = _Recording(BufferPool(self._arena))
        output = recording.of(run)
        self._arena = list(recording.arena.buffers.values())
        program, operands = b"".join(recording.records), recording.operands

        def replay(_alive: object = operands) -> Output:
            self._run(program)
            return output

        return replay

    def defer(self, run: Callable[[], Output]) -> Output:
        """Call ``run``, but hold back what it launches until it returns.

        Between two large kernels, Python would find the caches cold and take five times as long.
        """
        recording = _Recording(self._pool)
        try:
            output = recording.of(run)
            self._run(b"".join(recording.records))
        finally:
            self._pool.trim(_POOLED_BYTES[-1])
        return output

    def _run(self, program: bytes) -> None:
        with self._turn:
            stopped = self._execute(self._team, program, len(program) // 8)
        if stopped:
            raise ExchangeAborted("The exchange between the ranks was aborted.")


def _dismiss(dismiss: Callable[..., int], state: Tensor, helpers: list[threading.Thread]) -> None:
    dismiss(state.data_ptr())
    for helper in helpers:
        if helper is not threading.current_thread():
            helper.join()
