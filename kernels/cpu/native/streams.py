"""Prefetching for a pass that reads weights once and in order.

An Intel core's own prefetcher runs only a few lines ahead within a page, so a single stream of
reads gets a fifth less bandwidth than four do. While one window of pages is read, the next is
therefore fetched a line from each page at a time. AMD's follows one stream well, and that order
would cost it a quarter of its bandwidth or more.
"""

from typing import Any

from numba import types

from shardwell.kernels.cpu.native.define import inline, primitive
from shardwell.kernels.cpu.native.pointers import I64, as_bytes, emit_prefetch
from shardwell.kernels.cpu.native.unit import TARGET

_PAGE, _PAGES, _LINE = 4096, 4, 64
_WINDOW_BYTES = _PAGES * _PAGE

#: ``fetch_ahead`` is to be called each time that this many bytes are read.
FETCH_BYTES = 8 * _LINE

_ZEN = TARGET.zen


@primitive
def _fetch_in_order(first: Any) -> Any:
    def emit(builder: Any, first: Any) -> None:
        for offset in range(0, FETCH_BYTES, _LINE):
            emit_prefetch(builder, builder.gep(first, [I64(offset)]), level=2)

    return types.void, emit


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
    window = (position | _WINDOW_BYTES - 1) + 1
    if window < end and not _ZEN:
        _fetch_lines(as_bytes(window + (position & _WINDOW_BYTES - FETCH_BYTES) // _PAGES))


@inline
def plan_fetching(size: int, tiles: int, turns: int) -> tuple[int, int]:
    """How far ahead of a panel of ``size`` bytes to begin, and how many to fetch in each turn.

    A lone tile fetches just ahead of itself, if at all. Several share the next panel.
    """
    step = (size - 1) // (tiles * turns) + 1
    if tiles == 1:
        return 0, 0 if _ZEN else step
    return size if _ZEN else max(size - _WINDOW_BYTES // 2, 0), step


@inline
def fetch_share(fetching: tuple[int, int], ahead: tuple[int, int, int]) -> tuple[int, int]:
    """One turn's share of the prefetching. The pair is how far that has come and how far is due."""
    (_, step, end), (fetched, due) = ahead, fetching
    while fetched < due + step:
        if not _ZEN:
            fetch_ahead(fetched, end)
        elif fetched < end:
            _fetch_in_order(as_bytes(fetched))
        fetched += FETCH_BYTES
    return fetched, due + step
