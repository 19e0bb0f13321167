"""The device's thread, and the kernels that wait for it.

A kernel is a closure over raw addresses and scalars, never over tensors, so it keeps no memory
alive. The native half queues it or records it in a graph, and the thread runs it later.
"""

import ctypes
import itertools
import json
import os
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from vgpu import DRY, lib

_ILLEGAL_ADDRESS, _DEVICE_ASSERT = 700, 710
_DEFECTS = json.loads(os.environ.get("VGPU_DEFECTS", "{}"))

#: Kernels that have run, by name, and how many were "captured" and "replayed".
counts = Counter()
_kernels = {}
_numbers = itertools.count(1)
_listings = []


@contextmanager
def listing_launches():
    """The names of what the host launches meanwhile: kernels, and "graph" for each replay."""
    _listings.append(names := [])
    try:
        yield names
    finally:
        _listings.pop()


def note_launch(name):
    for names in _listings:
        names.append(name)


def require_mapped(pointer):
    if not lib.vgpu_mapped(ctypes.c_void_p(pointer)):
        raise MemoryError(f"{pointer:#x} is not allocated")


class Address:
    """All that a kernel knows about a tensor."""

    def __init__(self, tensor):
        self.pointer, self.dtype = tensor.data_ptr(), tensor.dtype
        self.shape, self.strides = tensor.shape, tensor.stride()

    def data_ptr(self):
        if self.pointer:
            require_mapped(self.pointer)
        return self.pointer

    def view(self):
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        sides = zip(self.shape, self.strides, strict=True)
        span = 1 + sum((size - 1) * step for size, step in sides)
        memory = (ctypes.c_char * (span * self.dtype.itemsize)).from_address(self.data_ptr())
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.shape, self.strides)


def map_leaves(function, value):
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def defect(name):
    """How this card gets the kernel ``name`` wrong, if it does; see the README."""
    return _DEFECTS.get(name) or _DEFECTS.get(f"{name}@{os.environ.get('CUDA_VISIBLE_DEVICES')}")


def submit(name, kernel):
    """Queue or capture ``kernel`` on the current stream. Returns CUDA's error text, if any."""
    number, captured = next(_numbers), torch._C._cuda_isCurrentStreamCapturing()
    if captured and defect("graphs"):
        torch.cuda.current_stream().synchronize()  # which spoils the capture
    _kernels[number] = name, kernel, captured
    counts["captured"] += captured
    stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
    if error := lib.vgpu_submit(ctypes.c_void_p(stream), ctypes.c_long(number)):
        runtime = torch.cuda.cudart()
        return runtime.cudaGetErrorString(runtime.cudaError(error))
    return None


def start():
    for card in json.loads(Path(os.environ["FAKE_NVML"]).read_text()):
        uuid, total = card["uuid"].encode(), ctypes.c_size_t(card["total"])
        lib.vgpu_add_card(uuid, total, *card["capability"], card["lost"])
    threading.Thread(target=_run, name="vgpu", daemon=True).start()


def _run():
    np.seterr(all="ignore")
    torch.set_grad_enabled(False)
    while True:
        number = lib.vgpu_next()
        name, kernel, captured = _kernels[number]
        if not captured:
            del _kernels[number]
        counts[name] += 1
        counts["replayed"] += captured
        try:
            if not DRY:
                kernel()
        except Exception as error:  # a kernel cannot raise: its context is lost instead
            os.write(2, f"vgpu: {name} faulted\n{traceback.format_exc()}".encode())
            illegal = isinstance(error.__cause__ or error, MemoryError)
            lib.vgpu_poison(_ILLEGAL_ADDRESS if illegal else _DEVICE_ASSERT)
