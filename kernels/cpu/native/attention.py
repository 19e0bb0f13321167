"""RoPE, the KV cache, and flash attention over it.

For each block and KV head the cache holds keys as ``[head_dim, BLOCK_SIZE]`` and then values as
``[BLOCK_SIZE, head_dim]``. Both halves of attention are then the register-tiled product that
weights use, with no sums across a vector, and decoding is a prefill of one token.
"""

import math
from typing import Any

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.pointers import Floats, Ints, Stored, address, copy
from shardwell.kernels.cpu.native.products import (
    accumulate,
    for_each_height,
    in_stored_order,
    place,
)
from shardwell.kernels.cpu.native.rows import normalize
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    LOG2_E,
    exp2,
    lane_max,
    lane_sum,
    load,
    load_like,
    load_some,
    maximum,
    splat,
    store,
)
from shardwell.kernels.cpu.target import KEY_CHUNK, TILE_ROWS
from shardwell.kernels.shapes import BLOCK_SIZE

assert BLOCK_SIZE == LANES, "a block's scores are one row of a tile"

_NO_SCORE = -3e38  # finite, so that a row which has seen no key yet does not compute inf - inf


@native
def _rotate(head: Floats, cos: Floats, sin: Floats, pairs: int, interleaved: int) -> None:
    if interleaved:
        for i in range(pairs):
            a, b = head[2 * i], head[2 * i + 1]
            head[2 * i], head[2 * i + 1] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
        return
    for i in range(0, pairs, LANES):
        left = pairs - i
        first, second = load_some(head + i, left, 0.0), load_some(head + pairs + i, left, 0.0)
        c, s = load_some(cos + i, left, 0.0), load_some(sin + i, left, 0.0)
        store(head + i, 0, first * c - second * s, left)
        store(head + pairs + i, 0, second * c + first * s, left)


@kernel
def rope_and_cache(
    task: int,
    thread: int,
    out: Floats,
    qkv: Floats,
    tokens: int,
    cache: Stored,
    slots: Ints,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    cos: Floats,
    sin: Floats,
    rope_rows: Ints,
    pairs: int,
    interleaved: int,
    query_norm: Floats,
    key_norm: Floats,
    eps: float,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """A block's worth of tokens, because the keys of neighbours share cache lines."""
    key = scratch + thread * scratch_stride
    for token in range(task * BLOCK_SIZE, min((task + 1) * BLOCK_SIZE, tokens)):
        angles = rope_rows[token] * pairs
        block, offset = slots[token] // BLOCK_SIZE, slots[token] % BLOCK_SIZE
        for head in range(num_heads + num_kv_heads):
            source = qkv + (token * (num_heads + 2 * num_kv_heads) + head) * head_dim
            is_key = head >= num_heads
            target = key if is_key else out + (token * num_heads + head) * head_dim
            if address(query_norm):
                normalize(target, source, key_norm if is_key else query_norm, head_dim, eps)
            else:
                copy(target, source, head_dim)
            _rotate(target, cos + angles, sin + angles, pairs, interleaved)
            if is_key:
                page = cache + (block * num_kv_heads + head - num_heads) * 2 * BLOCK_SIZE * head_dim
                for i in range(head_dim):
                    page[i * BLOCK_SIZE + place(offset, BLOCK_SIZE)] = key[i]
                    page[(BLOCK_SIZE + offset) * head_dim + i] = source[num_kv_heads * head_dim + i]


@inline
def _score_tile(
    zero: Any,
    scores: Floats,
    queries: Floats,
    stride: int,
    pages: Any,
    begin: int,
    end: int,
    cold: bool,
) -> None:
    """Score the whole blocks that hold keys ``begin`` to ``end``."""
    cache, table, block_stride, head_dim, last_block = pages
    step = 2 * BLOCK_SIZE if cold else 0  # fetches the next block's keys and values
    for block in range(begin // BLOCK_SIZE, (end + BLOCK_SIZE - 1) // BLOCK_SIZE):
        keys = cache + table[block] * block_stride
        ahead = cache + table[min(block + 1, last_block)] * block_stride
        total = accumulate(zero, queries, stride, keys, BLOCK_SIZE, head_dim, ahead, step)
        store(scores + block * BLOCK_SIZE, KEY_CHUNK, total, BLOCK_SIZE)


@inline
def _mix_tile(
    like: Any, sums: Floats, stride: int, weights: Floats, pages: Any, begin: int, end: int
) -> None:
    """Add the weighted values of keys ``begin`` to ``end``, and of no others: they may be NaN."""
    cache, table, block_stride, head_dim, _ = pages
    for feature in range(0, head_dim, LANES):
        total = load_like(like, sums + feature, stride)
        key = begin
        while key < end:
            offset = key % BLOCK_SIZE
            count = min(BLOCK_SIZE - offset, end - key)
            page = cache + table[key // BLOCK_SIZE] * block_stride
            values = page + (BLOCK_SIZE + offset) * head_dim + feature
            total = accumulate(total, weights + key, KEY_CHUNK, values, head_dim, count, sums, 0)
            key += count
        store(sums + feature, stride, total, LANES)


_score = for_each_height(_score_tile, BLOCK_SIZE)
_mix = for_each_height(_mix_tile, LANES)


@native
def _soften(
    scores: Floats, begin: int, end: int, low: int, high: int, sums: Floats, width: int
) -> None:
    """Turn one row's scores into weights: those from ``low`` to ``high``, and the rest into 0.

    ``sums`` holds ``width`` weighted values, a vector of summed weights, and the largest score.
    """
    begin -= begin % BLOCK_SIZE
    end += -end % BLOCK_SIZE
    for i in range(begin, min(low, end)):
        scores[i] = -math.inf
    for i in range(max(high, begin), end):
        scores[i] = -math.inf
    before = sums[width + LANES]
    running = splat(before)
    for i in range(begin, end, LANES):
        running = maximum(running, load(scores + i, LANES))
    largest = lane_max(running)
    if largest > before:
        sums[width + LANES] = largest
        shrink = exp2(splat(before - largest))
        for i in range(0, width + LANES, LANES):
            store(sums + i, 0, load(sums + i, LANES) * shrink, LANES)
    total = load(sums + width, LANES)
    for i in range(begin, end, LANES):
        weights = exp2(load(scores + i, LANES) - largest)
        store(scores + i, 0, weights, LANES)
        total += weights
    store(sums + width, 0, total, LANES)


@native
def _sweep(
    state: Floats,
    width: int,
    scores: Floats,
    pages: Any,
    position: int,
    tokens: int,
    heads: int,
    window: int,
) -> None:
    """Run the rows of ``tokens`` tokens, the first at ``position``, over all the keys they see.

    Chunks start at multiples of ``KEY_CHUNK``, so a row sums in the same order in any batch.
    """
    rows, stride = tokens * heads, 2 * (width + LANES)
    oldest = max(position + 1 - window, 0)
    for chunk in range(oldest - oldest % KEY_CHUNK, position + tokens, KEY_CHUNK):
        by_key = scores + -chunk
        for row in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - row)
            begin = max(position + row // heads + 1 - window, chunk)
            end = min(position + (row + height - 1) // heads + 1, chunk + KEY_CHUNK)
            if begin >= end:
                continue
            queries = state + row * stride
            _score(height, by_key, queries, stride, pages, begin, end, row == 0)
            for i in range(height):
                high = position + (row + i) // heads + 1
                sums = queries + i * stride + width
                _soften(by_key + i * KEY_CHUNK, begin, end, high - window, high, sums, width)
            _mix(height, queries + width, stride, by_key, pages, begin, end)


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
    query_starts: Ints,
    seq_lens: Ints,
    table_rows: Ints,
    block_tables: Ints,
    table_stride: int,
    num_decodes: int,
    piece_tokens: int,
    window: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    group_size: int,
    group_offset: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """Up to ``piece_tokens`` tokens of one sequence, in all the query heads of one KV head."""
    kv_head = task % num_kv_heads
    sequence, token = _find_piece(task // num_kv_heads, query_starts, num_decodes, piece_tokens)
    remaining, length = query_starts[sequence + 1] - token, seq_lens[sequence]
    tokens = min(piece_tokens, remaining)
    first_head = max(kv_head * group_size - group_offset, 0)
    heads = min((kv_head + 1) * group_size - group_offset, num_heads) - first_head
    page = 2 * BLOCK_SIZE * head_dim
    table = block_tables + table_rows[sequence] * table_stride
    last_block = (length - 1) // BLOCK_SIZE
    pages = cache + kv_head * page, table, num_kv_heads * page, head_dim, last_block

    # A row's state is its query, then the ``sums`` of ``_soften``.
    scores = scratch + thread * scratch_stride
    state = scores + TILE_ROWS * KEY_CHUNK
    width = head_dim + -head_dim % LANES
    stride = 2 * (width + LANES)
    scale = LOG2_E / math.sqrt(head_dim)
    for row in range(tokens * heads):
        at = ((token + row // heads) * num_heads + first_head + row % heads) * head_dim
        mine = state + row * stride
        for i in range(0, width, LANES):
            store(mine + i, 0, load_some(query + at + i, head_dim - i, 0.0) * scale, LANES)
            store(mine + width + i, 0, splat(0.0), LANES)
        store(mine + 2 * width, 0, splat(0.0), LANES)
        mine[2 * width + LANES] = _NO_SCORE

    _sweep(state, width, scores, pages, length - remaining, tokens, heads, window or length)

    for row in range(tokens * heads):
        at = ((token + row // heads) * num_heads + first_head + row % heads) * head_dim
        sums = state + row * stride + width
        inverse = 1.0 / lane_sum(load(sums + width, LANES))
        for i in range(0, width, LANES):
            store(out + at + i, 0, in_stored_order(load(sums + i, LANES)) * inverse, head_dim - i)
