"""Flash attention over the paged KV cache.

For each block and KV head the cache holds keys as ``[head_dim, BLOCK_SIZE]`` and then values as
``[BLOCK_SIZE, head_dim]``. Both halves of attention are then the register-tiled matmul that
weights use, with no sums across a vector, and decoding is a prefill of one token.

A row is one query head of one token. It runs ``KEY_PARTS`` softmaxes, each with its "sums": the
weighted values, padded to whole strips, then a strip of summed weights, then the largest score.
"""

import math
from typing import Any

from shardwell.kernels.cpu.native import paired_values, short_scores
from shardwell.kernels.cpu.native.bfloat16_dots import round_to_pairs
from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.microkernel import for_each_height, load_run, multiply_strip
from shardwell.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Stored,
    address,
    as_bytes,
    as_floats,
    as_ints,
    as_longs,
    prefetch,
)
from shardwell.kernels.cpu.native.rows import rescale
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    LOG2_E,
    exp2,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    repeat,
    splat,
    store,
    zeros,
)
from shardwell.kernels.cpu.native.unit import ELEMENT, FORMAT, PAIRED, STRIP, TARGET, TILE_ROWS
from shardwell.kernels.cpu.target import FORMATS, KEY_CHUNK, KEY_PARTS, SCORE_STRIDE, STRIP_FLOATS
from shardwell.kernels.shapes import BLOCK_SIZE

assert BLOCK_SIZE == LANES, "a block's keys are one row of a tile"

_NO_SCORE = -3e38  # finite, so that a row which has seen no key yet does not compute inf - inf
_STRIP_BLOCKS = STRIP // BLOCK_SIZE
_COLD_RUNS = 2 * _STRIP_BLOCKS
_VALUE_DEPTH = min(STRIP_FLOATS // STRIP, KEY_CHUNK) // 64 * 64  # keys in a strip of values
_RUN_BYTES = BLOCK_SIZE * FORMATS[FORMAT].bits // 8  # one feature of a block

# The cache is rounded more coarsely than these integers only if it is bfloat16.
_SHORTS = ELEMENT == "bfloat16" and TARGET.byte_dot == "vnni"
_TILE_RUNS = 1 if _SHORTS else 2  # that a tile of scores has the time to fetch

_mix_rows = for_each_height(multiply_strip, STRIP)
_score_rows = short_scores.score_rows if _SHORTS else _mix_rows


@inline
def _page(pages: Any, block: int) -> Any:
    """A block's keys and values. One that no row sees may be freed, so the nearest stands in."""
    cache, table, block_stride, _, first, last = pages
    return cache + table[min(max(block, first), last)] * block_stride


@inline
def _later(block: int, count: int, following: int) -> int:
    """The block that is read ``count`` later, if the next chunk begins at ``following``."""
    beyond = block % (KEY_CHUNK // BLOCK_SIZE) + count - KEY_CHUNK // BLOCK_SIZE
    return block + count if beyond < 0 else following // BLOCK_SIZE + beyond


@native
def _score(
    scores: Floats, queries: Floats, strip: Floats, pages: Any, seen: Any, span: Any, following: int
) -> None:
    """Score the whole strips that hold the keys of ``span``, in each tile that sees them."""
    (lows, highs, rows), (begin, end), head_dim = seen, span, pages[3]
    cold = as_longs(strip + (head_dim + 1) * STRIP)
    width = head_dim + -head_dim % STRIP
    for key in range(begin - begin % STRIP, end, STRIP):
        # Meanwhile these keys' values and the next keys are fetched, all blocks' side by side. Each
        # tile takes its share, and the widening takes what is left.
        block = key // BLOCK_SIZE
        for i in range(_STRIP_BLOCKS):
            cold[i] = address(_page(pages, block + i) + BLOCK_SIZE * head_dim)
            later = _later(block + i, _STRIP_BLOCKS, following)
            cold[_STRIP_BLOCKS + i] = address(_page(pages, later))
        for i in range(_COLD_RUNS):
            cold[_COLD_RUNS + i] = address(strip) if i // _TILE_RUNS * TILE_ROWS < rows else cold[i]
        for i in range(_STRIP_BLOCKS):
            keys = _page(pages, block + i)
            for feature in range(head_dim):
                turn = i * head_dim + feature
                which = turn & _COLD_RUNS - 1
                prefetch(
                    as_bytes(cold[_COLD_RUNS + which])
                    + (turn - which) * (_RUN_BYTES // _STRIP_BLOCKS)
                )
                run = load_run(zeros(1, BLOCK_SIZE), keys + feature * BLOCK_SIZE)
                store(strip + feature * STRIP + i * BLOCK_SIZE, 0, run, BLOCK_SIZE)
        if _SHORTS:
            short_scores.prepare_keys(strip, head_dim)
        taken = 0
        for row in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - row)
            if lows[row] < key + STRIP and key < highs[row + height - 1]:
                ahead = as_bytes(strip), as_bytes(strip), 0
                if taken < _COLD_RUNS:
                    ahead = (
                        as_bytes(cold[taken]),
                        as_bytes(cold[taken + _TILE_RUNS - 1]),
                        _RUN_BYTES,
                    )
                    taken += _TILE_RUNS
                sums = as_floats(0), 0, scores + row * SCORE_STRIDE + key, SCORE_STRIDE, STRIP
                _score_rows(height, sums, queries + row * width, width, strip, head_dim, ahead)


@native
def _mix(
    sums: Floats, size: int, weights: Floats, strip: Floats, pages: Any, seen: Any, span: Any
) -> None:
    """Add the weighted values of the keys that a tile sees, and of no others: they may be NaN."""
    (lows, highs, rows), (begin, end), head_dim = seen, span, pages[3]
    ahead = as_bytes(strip), as_bytes(strip), 0
    for start in range(begin - begin % BLOCK_SIZE, end, _VALUE_DEPTH):
        stop = min(start + _VALUE_DEPTH, end)
        for feature in range(0, head_dim, STRIP):
            for key in range(start, stop, BLOCK_SIZE):
                values = _page(pages, key // BLOCK_SIZE) + BLOCK_SIZE * head_dim + feature
                target = strip + (key - start) * STRIP
                for i in range(BLOCK_SIZE):
                    store(target + i * STRIP, 0, load(values + i * head_dim, STRIP), STRIP)
            for row in range(0, rows, TILE_ROWS):
                height = min(TILE_ROWS, rows - row)
                low, high = max(lows[row], start), min(highs[row + height - 1], stop)
                if low < high:
                    own, left = sums + row * size + feature, weights + row * SCORE_STRIDE + low
                    right, both = strip + (low - start) * STRIP, (own, size, own, size, STRIP)
                    _mix_rows(height, both, left, SCORE_STRIDE, right, high - low, ahead)


@native
def _mix_pairs(
    sums: Floats, size: int, weights: Floats, strip: Floats, pages: Any, seen: Any, span: Any
) -> None:
    """``_mix`` for weights that are rounded to bfloat16, and so take half of their rows."""
    (lows, highs, rows), (begin, end), head_dim = seen, span, pages[3]
    weights += begin // KEY_CHUNK * (KEY_CHUNK // 2)
    for start in range(begin - begin % BLOCK_SIZE, end, 2 * _VALUE_DEPTH):
        stop = min(start + 2 * _VALUE_DEPTH, end)
        for feature in range(0, head_dim, STRIP):
            for key in range(start, stop, BLOCK_SIZE):
                values = _page(pages, key // BLOCK_SIZE) + BLOCK_SIZE * head_dim + feature
                target = strip + (key - start) // 2 * STRIP
                paired_values.pair_block(target, values, head_dim, begin - key, end - key)
            for row in range(0, rows, TILE_ROWS):
                height = min(TILE_ROWS, rows - row)
                low, high = max(lows[row], start), min(highs[row + height - 1], stop)
                if low < high:
                    first, count = low // 2, (high + 1) // 2 - low // 2
                    own, left = sums + row * size + feature, weights + row * SCORE_STRIDE + first
                    right = strip + (first - start // 2) * STRIP
                    paired_values.mix_rows(height, own, size, left, right, count)


_mix_values = _mix_pairs if PAIRED else _mix


@inline
def _oldest(position: int, window: int, chunked: int) -> int:
    return max(position - position % window if chunked else position + 1 - window, 0)


@native
def _cap(scores: Floats, begin: int, end: int, cap: float) -> None:
    """``cap * tanh(score / cap)``."""
    for i in range(begin, end, LANES):
        growth = exp2(minimum(load(scores + i, LANES) * (2 * LOG2_E / cap), 64.0))
        store(scores + i, 0, (growth - 1.0) / (growth + 1.0) * cap, LANES)


@native
def _hide(scores: Floats, begin: int, end: int) -> None:
    for i in range(begin, end, LANES):
        store(scores + i, 0, splat(-math.inf), end - i)


@native
def _soften(scores: Floats, sums: Floats, width: int, seen: Any, span: Any, cap: float) -> None:
    """Turn scores into weights. A key that its tile sees but a row does not gets 0."""
    (lows, highs, rows), size = seen, width + STRIP + LANES
    for first in range(0, rows, TILE_ROWS):
        last = min(first + TILE_ROWS, rows)
        begin, end = max(lows[first], span[0]), min(highs[last - 1], span[1])
        if begin >= end:
            continue
        begin, end = begin - begin % STRIP, end + -end % STRIP
        # In two passes, so that no row's work waits for the long chain that finds its maximum.
        for row in range(first, last):
            own, mine = scores + row * SCORE_STRIDE, sums + row * size
            if cap:
                _cap(own, begin, end, cap)
            if begin < lows[row] or highs[row] < end:
                _hide(own, begin, min(lows[row], end))
                _hide(own, max(highs[row], begin), end)
            running = repeat(mine[width + STRIP], STRIP)
            for i in range(begin, end, STRIP):
                running = maximum(running, load(own + i, STRIP))
            mine[width + STRIP + 1] = lane_max(running)
        for row in range(first, last):
            own, mine = scores + row * SCORE_STRIDE, sums + row * size
            before, largest = mine[width + STRIP], mine[width + STRIP + 1]
            mine[width + STRIP] = largest
            shrink = exp2(repeat(before - largest, STRIP))
            for i in range(0, width, STRIP):
                store(mine + i, 0, load(mine + i, STRIP) * shrink, STRIP)
            total = load(mine + width, STRIP) * shrink
            for i in range(begin, end, STRIP):
                weights = exp2(load(own + i, STRIP) - largest)
                if PAIRED:
                    pairs = own + (i + i // KEY_CHUNK * KEY_CHUNK) // 2
                    store(pairs, 0, round_to_pairs(weights), STRIP // 2)
                else:
                    store(own + i, 0, weights, STRIP)
                total += weights
            store(mine + width, 0, total, STRIP)


@inline
def _layout(head_dim: int, length: int) -> tuple[int, int, int]:
    """The padded width of a head, the size of one of a row's sums, and how many are in use."""
    width = head_dim + -head_dim % STRIP
    return width, width + STRIP + LANES, min((length + KEY_CHUNK - 1) // KEY_CHUNK, KEY_PARTS)


@native
def _sweep(
    part: int, sums: Floats, width: int, room: Any, pages: Any, seen: Any, options: Any
) -> None:
    """Run all the rows over one part of their keys."""
    (strip, scores, queries), (lows, highs, rows), size = room, seen, width + STRIP + LANES
    cap, sinks, first_head, heads = options
    for row in range(rows):
        for i in range(0, width + STRIP, STRIP):
            store(sums + row * size + i, 0, zeros(1, STRIP), STRIP)
        sums[row * size + width + STRIP] = _NO_SCORE
        if part == 0 and address(sinks):  # a key of weight 1 so far, whose value is 0
            sums[row * size + width] = 1.0
            sums[row * size + width + STRIP] = sinks[first_head + row % heads] * LOG2_E
    begin, end = lows[0], highs[rows - 1]
    oldest = begin // KEY_CHUNK
    oldest += (part - oldest) % KEY_PARTS
    for chunk in range(oldest * KEY_CHUNK, end, KEY_PARTS * KEY_CHUNK):
        by_key, span = scores + -chunk, (max(begin, chunk), min(end, chunk + KEY_CHUNK))
        following = chunk + KEY_PARTS * KEY_CHUNK
        if following >= end:
            following = (oldest + 1) * KEY_CHUNK
        _score(by_key, queries, strip, pages, seen, span, following)
        _soften(by_key, sums, width, seen, span, cap)
        _mix_values(sums, size, by_key, strip, pages, seen, span)


@native
def _merge(sums: Floats, other: Floats, width: int) -> None:
    """Add another part's sums to a row's. One in which it saw no key adds exactly nothing."""
    own, theirs = sums[width + STRIP], other[width + STRIP]
    sums[width + STRIP] = largest = max(own, theirs)
    kept, share = exp2(repeat(own - largest, STRIP)), exp2(repeat(theirs - largest, STRIP))
    for i in range(0, width + STRIP, STRIP):
        total = fma(load(other + i, STRIP), share, load(sums + i, STRIP) * kept)
        store(sums + i, 0, total, STRIP)


@native
def _finish(out: Floats, sums: Floats, width: int, head_dim: int, scale: float) -> None:
    rescale(out, sums, scale / lane_sum(load(sums + width, STRIP)), head_dim)


@native
def _find_piece(piece: int, starts: Ints, num_decodes: int, piece_tokens: int) -> tuple[int, int]:
    """The sequence and the first token of a piece."""
    sequence = min(piece, num_decodes)
    piece -= sequence
    while starts[sequence] + piece * piece_tokens >= starts[sequence + 1]:
        piece -= (starts[sequence + 1] - starts[sequence] + piece_tokens - 1) // piece_tokens
        sequence += 1
    return sequence, starts[sequence] + piece * piece_tokens


@kernel
def attend(
    task: int,
    thread: int,
    out: Floats,
    query: Floats,
    cache: Stored,
    block_stride: int,
    query_starts: Ints,
    seq_lens: Ints,
    table_rows: Ints,
    block_tables: Ints,
    table_stride: int,
    num_decodes: int,
    piece_tokens: int,
    window: int,
    chunked: int,
    scale: float,
    soft_cap: float,
    sinks: Floats,
    value_scale: float,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    group_size: int,
    group_offset: int,
    partials: Floats,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """Up to ``piece_tokens`` tokens of one sequence, in all the query heads of one KV head.

    With ``partials``, which only a batch of decodes may have, a task takes one part of the keys and
    leaves its sums there for ``merge_parts``.
    """
    first_part, last_part = 0, KEY_PARTS
    if address(partials):
        first_part, last_part = task % KEY_PARTS, task % KEY_PARTS + 1
        task //= KEY_PARTS
    kv_head = task % num_kv_heads
    sequence, token = _find_piece(task // num_kv_heads, query_starts, num_decodes, piece_tokens)
    remaining, length = query_starts[sequence + 1] - token, seq_lens[sequence]
    width, size, parts = _layout(head_dim, length)
    if first_part >= parts:
        return
    tokens, position = min(piece_tokens, remaining), length - remaining
    first_head = max(kv_head * group_size - group_offset, 0)
    heads = min((kv_head + 1) * group_size - group_offset, num_heads) - first_head
    page = 2 * BLOCK_SIZE * head_dim
    table = block_tables + table_rows[sequence] * table_stride
    rows = tokens * heads

    strip = scratch + thread * scratch_stride
    scores = strip + max(_VALUE_DEPTH, head_dim + 2) * STRIP
    sums = scores + rows * SCORE_STRIDE
    queries = sums + 2 * rows * size
    lows = as_ints(queries + (rows + TILE_ROWS) * width)
    highs = lows + rows  # a row sees the keys from its low up to its high
    for i in range(tokens):
        source = query + ((token + i) * num_heads + first_head) * head_dim
        low = _oldest(position + i, window or length, chunked)
        for row in range(i * heads, (i + 1) * heads):
            lows[row], highs[row] = low, position + i + 1
            rescale(strip if _SHORTS else queries + row * width, source, LOG2_E * scale, head_dim)
            if _SHORTS:
                short_scores.place_query(queries, row, width, strip, head_dim)
            source += head_dim
    blocks = lows[0] // BLOCK_SIZE, (position + tokens - 1) // BLOCK_SIZE
    pages = cache + kv_head * page, table, block_stride, head_dim, blocks[0], blocks[1]

    room, seen = (strip, scores, queries), (lows, highs, rows)
    options = soft_cap * LOG2_E, sinks, first_head, heads
    for part in range(first_part, min(last_part, parts)):
        mine = sums + (rows * size if part else 0)
        if address(partials):
            mine = partials + ((token * KEY_PARTS + part) * num_heads + first_head) * size
        _sweep(part, mine, width, room, pages, seen, options)
        if part and not address(partials):
            for row in range(rows):
                _merge(sums + row * size, mine + row * size, width)
    if not address(partials):
        for i in range(tokens):
            for head in range(heads):
                target = out + ((token + i) * num_heads + first_head + head) * head_dim
                _finish(target, sums + (i * heads + head) * size, width, head_dim, value_scale)


@kernel
def merge_parts(
    sequence: int,
    thread: int,
    out: Floats,
    partials: Floats,
    seq_lens: Ints,
    num_heads: int,
    head_dim: int,
    value_scale: float,
) -> None:
    width, size, parts = _layout(head_dim, seq_lens[sequence])
    for head in range(num_heads):
        sums = partials + (sequence * KEY_PARTS * num_heads + head) * size
        for part in range(1, parts):
            _merge(sums, sums + part * num_heads * size, width)
        _finish(out + (sequence * num_heads + head) * head_dim, sums, width, head_dim, value_scale)
