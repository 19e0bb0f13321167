"""Tells the kernel which bytes of a mapped checkpoint are wanted, before they are touched.

Left alone, it reads far around each page fault, so a rank that takes a quarter of each row reads
all of it. But a disk is quickest at long reads. So a rank reads its own part and those of the
ranks that load beside it on its host, and they find theirs in the page cache.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from shardwell.core.machine import available_memory

#: The kernel cuts one piece of advice down to the device's read-ahead, and this is the usual least.
ADVICE_BYTES = 128 << 10

_LEAST_GAP = 2 * mmap.PAGESIZE  # skipping less would save hardly a page
_LONG_RUN = 8 << 20  # the kernel reads these faster by itself, and overshoots by little
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_LANE = 1 << 46  # of lock offsets, for one rank: more than any checkpoint has bytes
_MOST_RANKS = 256

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Neighbours:
    """How far the ranks on this host have come in a checkpoint. None ever waits for another.

    Each holds a shared lock on one byte of the folder, whose offset is its rank and position. That
    writes nothing, ends with the process, and for a folder stays on the host even with NFS.
    """

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._folder = os.open(folder, os.O_RDONLY)
        self.leave = weakref.finalize(self, os.close, self._folder)
        self._position = 0
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, rank, 0, 1)

    def move_to(self, position: int) -> None:
        if position != self._position:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self.rank, position, 1)
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self.rank, self._position, 1)
            self._position = position

    def within(self, distance: int) -> range:
        """From the lowest to the highest of the ranks that are so near, this one among them."""
        start, stop = max(self._position - distance, 0), self._position + distance + 1
        near = [
            rank
            for rank in range(self.world_size)
            if rank == self.rank
            or self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, rank, start, stop - start)
        ]
        return range(near[0], near[-1] + 1)

    def _lock(self, command: int, kind: int, rank: int, start: int, length: int) -> bool:
        """For a query, whether anyone has a lock there."""
        lane = (self.world_size * _MOST_RANKS + rank) * _LANE
        request = _FLOCK.pack(kind, os.SEEK_SET, lane + start, length, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(self._folder, command, request))[0] != fcntl.F_UNLCK)


class ReadAhead:
    """For one rank's load. It changes only what is read from the disk, never what is loaded."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        # What was read this long ago may have left the page cache, which loading also shrinks.
        self._cached_bytes = available_memory() // 4
        self._neighbours: Neighbours | None = None
        with contextlib.suppress(OSError, AttributeError, struct.error):  # a system without them
            self._neighbours = Neighbours(folder, rank, world_size)

    def fetch(self, view: Tensor, position: int) -> None:
        """``position`` counts the bytes of all the tensors that have been opened so far."""
        ranks = range(self._world_size)
        if self._neighbours:
            with contextlib.suppress(OSError):
                self._neighbours.move_to(position)
                ranks = self._neighbours.within(self._cached_bytes)
        if len(ranks) == self._world_size:  # one of them wants whatever the kernel reads
            return
        shares = self._rank - ranks.start, ranks.stop - 1 - self._rank
        for start, stop in runs(view, *(count / self._world_size for count in shares)):
            if stop - start < _LONG_RUN:
                for at in range(start - start % mmap.PAGESIZE, stop, ADVICE_BYTES):
                    _madvise(at, min(ADVICE_BYTES, stop - at), mmap.MADV_WILLNEED)

    def finish(self) -> None:
        if self._neighbours:
            self._neighbours.leave()
            self._neighbours = None


def runs(view: Tensor, before: float, after: float) -> Iterator[tuple[int, int]]:
    """The addresses of a view, with these fractions of a stored row before and after each row."""
    if not view.numel():
        return
    steps = (view.element_size() * stride for stride in view.stride())
    axes = sorted((step, size) for step, size in zip(steps, view.shape, strict=True) if size > 1)
    pitch, rows = axes.pop() if axes else (0, 1)
    first = view.data_ptr()
    length = view.element_size() + sum(step * (size - 1) for step, size in axes)
    end = first + pitch * (rows - 1) + length
    left, right = round(before * pitch), round(after * pitch)
    if pitch - left - length - right < _LEAST_GAP:
        yield first, end
    else:
        for start in range(first, end, pitch):
            yield max(start - left, first), min(start + length + right, end)
