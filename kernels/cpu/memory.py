"""Where weights, KV blocks and activations live."""

import math
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 64 << 20
_ALIGNMENT = 128
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # named by Python only from 3.13


def reserve(nbytes: int) -> Tensor:
    """Zeroed bytes that take no memory until they are touched.

    Huge pages spare a pass over weights or KV blocks most of its TLB misses.
    """
    huge_pages = nbytes >= _HUGE_PAGE
    slack = _HUGE_PAGE if huge_pages else 0
    try:
        pages = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise MemoryError(f"The system refused {nbytes:,} bytes of memory: {error}") from error
    if huge_pages:
        with suppress(AttributeError, OSError):  # advice that only some systems take
            pages.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(pages, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE if huge_pages else 0
    return data[start : start + nbytes]


class Slabs:
    """Lays matrices end to end, so that small ones get huge pages too.

    A slab is returned to the system when the last matrix in it is dropped.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        if nbytes > _SLAB_BYTES // 2:
            return reserve(nbytes)
        if nbytes > len(self._rest):
            self._rest = reserve(_SLAB_BYTES)
        taken = self._rest[:nbytes]
        self._rest = self._rest[nbytes + -nbytes % _ALIGNMENT :]
        return taken


class BufferPool:
    """Lends buffers as tensors. A buffer comes back when the last view of its tensor dies."""

    def __init__(self, buffers: Sequence[Tensor] = ()) -> None:
        self.buffers = {buffer.data_ptr(): buffer for buffer in buffers}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        for buffer in buffers:
            self._free[len(buffer)].append(buffer)

    def trim(self, largest: int) -> None:
        """Give the free buffers of more than this many bytes back to the system."""
        for size, free in list(self._free.items()):
            while size > largest and free:
                del self.buffers[free.pop().data_ptr()]

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        size = max(mmap.PAGESIZE, 1 << (count * dtype.itemsize - 1).bit_length())
        free = self._free[size]
        try:
            buffer = free.pop()
        except IndexError:
            buffer = reserve(size)
            self.buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # a new object, which the tensor's storage alone keeps alive
        weakref.finalize(loan, free.append, buffer).atexit = False
        return torch.frombuffer(loan, dtype=dtype, count=count).view(shape)
