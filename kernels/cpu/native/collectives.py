"""Collectives over shared memory. Each returns True if the exchange was aborted.

In a round every rank fills a slot, raises its counter and waits for all the others' counters.
Rounds alternate between two slots: nobody can be two rounds ahead, so one barrier is enough.
"""

from typing import Any

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, as_bytes, as_floats, as_longs, copy
from shardwell.kernels.cpu.native.rows import add
from shardwell.kernels.cpu.native.waiting import LINE, atomic_load, atomic_store, back_off, now_ns
from shardwell.kernels.cpu.target import LINE_BYTES, SLOT_BYTES

_SLOT_FLOATS = SLOT_BYTES // 4


@inline
def _slots(shared: Bytes, size: int, round: int) -> Any:
    return shared + (1 + size) * LINE_BYTES + round % 2 * size * SLOT_BYTES


@native
def _swap(shared: Bytes, rank: int, size: int, data: Bytes, nbytes: int) -> tuple[bool, Any]:
    """One round. Returns whether it was aborted, and the slots of all ranks."""
    aborted = as_longs(shared)
    counters = aborted + LINE
    round = counters[rank * LINE] + 1
    slots = _slots(shared, size, round)
    if atomic_load(aborted):  # a rank that left a round early must not overwrite the one before
        return True, slots
    copy(slots + rank * SLOT_BYTES, data, nbytes)
    atomic_store(counters + rank * LINE, round)
    since = now_ns()
    for peer in range(size):
        while atomic_load(counters + peer * LINE) < round:
            # Looking again lets a round end well if the peer finished it and then left.
            if atomic_load(aborted) and atomic_load(counters + peer * LINE) < round:
                return True, slots
            back_off(since)
    return False, slots


@kernel
def all_reduce(
    task: int, thread: int, shared: Bytes, rank: int, size: int, x: Floats, count: int
) -> bool:
    for start in range(0, count, _SLOT_FLOATS):
        piece, length = x + start, min(_SLOT_FLOATS, count - start)
        aborted, slots = _swap(shared, rank, size, as_bytes(piece), 4 * length)
        if aborted:
            return True
        total = as_floats(slots)
        for peer in range(1, size):  # in the same order on every rank
            add(piece, total, as_floats(slots + peer * SLOT_BYTES), length)
            total = piece
    return False


@kernel
def all_gather(
    task: int, thread: int, shared: Bytes, rank: int, size: int, x: Bytes, nbytes: int, out: Bytes
) -> bool:
    for start in range(0, nbytes, SLOT_BYTES):
        length = min(SLOT_BYTES, nbytes - start)
        aborted, slots = _swap(shared, rank, size, x + start, length)
        if aborted:
            return True
        for peer in range(size):
            copy(out + peer * nbytes + start, slots + peer * SLOT_BYTES, length)
    return False


@kernel
def broadcast(
    task: int, thread: int, shared: Bytes, rank: int, size: int, x: Bytes, nbytes: int
) -> bool:
    for start in range(0, nbytes, SLOT_BYTES):
        length = min(SLOT_BYTES, nbytes - start)
        aborted, slots = _swap(shared, rank, size, x + start, 0 if rank else length)
        if aborted:
            return True
        if rank:
            copy(x + start, slots, length)
    return False
