"""Prefetching for a pass that reads weights once and in order.

A core's own prefetcher runs only a few lines ahead within a page, so a single stream of reads gets
a fifth less bandwidth than four do. While one window of pages is read, the next is therefore
fetched a line from each page at a time.
"""

from typing import Any

from numba import types

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.pointers import I64, as_bytes, emit_prefetch

_PAGE, _PAGES, _LINE = 4096, 4, 64
WINDOW_BYTES = _PAGES * _PAGE

#: ``fetch_ahead`` is to be called each time that this many bytes are read.
FETCH_BYTES = 8 * _LINE


@primitive
def _fetch_lines(first: Any) -> Any:
    def emit(builder: Any, first: Any) -> None:
        for line in range(FETCH_BYTES // _LINE):
            offset = I64(line % _PAGES * _PAGE + line // _PAGES * _LINE)
            emit_prefetch(builder, builder.gep(first, [offset]))

    return types.void, emit


@inline
def fetch_ahead(position: int, end: int) -> None:
    """Both are addresses. What lies beyond ``end`` is another thread's, and is left alone."""
    window = (position | WINDOW_BYTES - 1) + 1
    if window < end:
        _fetch_lines(as_bytes(window + (position & WINDOW_BYTES - FETCH_BYTES) // _PAGES))


@inline
def fetch_share(fetching: tuple[int, int], ahead: tuple[int, int, int]) -> tuple[int, int]:
    """One turn's share of the prefetching. The pair is how far that has come and how far is due."""
    (_, step, end), (fetched, due) = ahead, fetching
    while fetched < due + step:
        fetch_ahead(fetched, end)
        fetched += FETCH_BYTES
    return fetched, due + step
