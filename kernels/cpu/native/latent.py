"""Attention over a latent cache, whose blocks are ``[BLOCK_SIZE, width]``.

All heads read the same keys, so here the lanes of a vector are heads. A key's features are then
only ever broadcast, and one copy of them serves as both key and value.
"""

from typing import Any

from numba import float32

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.pointers import Floats, Ints, Stored, copy
from shardwell.kernels.cpu.native.rows import normalize, rotate
from shardwell.kernels.cpu.native.tiles import (
    LANES,
    LOG2_E,
    exp2,
    fma,
    load,
    load_column,
    load_like,
    maximum,
    splat,
    store,
    zeros,
)
from shardwell.kernels.cpu.target import LATENT_CHUNK
from shardwell.kernels.shapes import BLOCK_SIZE

_TILE = 4  # keys, or features, at a time


@kernel
def cache_latent(
    token: int,
    thread: int,
    out: Floats,
    query: Floats,
    query_dim: int,
    absorbed: Floats,
    latent: Floats,
    cache: Stored,
    block_stride: int,
    scale: float,
    slots: Ints,
    num_heads: int,
    width: int,
    rank: int,
    cos: Floats,
    sin: Floats,
    rope_rows: Ints,
    interleaved: int,
    gain: Floats,
    eps: float,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    turned = width - rank
    pairs = turned // 2
    cos, sin = cos + rope_rows[token] * pairs, sin + rope_rows[token] * pairs
    for head in range(token * num_heads, (token + 1) * num_heads):
        copy(out + head * width, absorbed + head * rank, rank)
        copy(out + head * width + rank, query + ((head + 1) * query_dim - turned), turned)
        rotate(out + head * width + rank, cos, sin, pairs, pairs, interleaved)

    key = scratch + thread * scratch_stride
    normalize(key, latent + token * width, gain, rank, eps)
    copy(key + rank, latent + token * width + rank, turned)
    rotate(key + rank, cos, sin, pairs, pairs, interleaved)
    stored = cache + slots[token] // BLOCK_SIZE * block_stride + slots[token] % BLOCK_SIZE * width
    factor = float32(1.0 / scale)
    for i in range(width):
        stored[i] = key[i] * factor


@native
def _sequence_of(token: int, starts: Ints, count: int) -> int:
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= token else (low, middle)
    return low


@inline
def _accumulate(
    total: Any, left: Floats, strides: tuple[int, int], right: Floats, depth: int
) -> Any:
    """``total + left @ right``, where ``right`` is ``[depth, LANES]``."""
    for k in range(depth):
        column = load_column(total, left + k * strides[1], strides[0])
        total = fma(column, load(right + k * LANES, LANES), total)
    return total


@kernel
def attend_latent(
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
    sequences: int,
    scale: float,
    value_scale: float,
    num_heads: int,
    width: int,
    rank: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """One token, in up to ``LANES`` heads."""
    tiles = (num_heads + LANES - 1) // LANES
    token, first_head = task // tiles, task % tiles * LANES
    heads, row = min(LANES, num_heads - first_head), token * num_heads + first_head
    sequence = _sequence_of(token, query_starts, sequences)
    length = seq_lens[sequence] - (query_starts[sequence + 1] - 1 - token)
    table = block_tables + table_rows[sequence] * table_stride

    queries = scratch + thread * scratch_stride  # [width, LANES]
    sums = queries + width * LANES  # [rank, LANES], and a tile to spare
    weights = sums + (rank + _TILE) * LANES  # [LATENT_CHUNK, LANES]
    keys = weights + LATENT_CHUNK * LANES  # [LATENT_CHUNK, width]
    base_2_scale = float32(LOG2_E * scale)
    for i in range(width):
        store(queries + i * LANES, 0, splat(0.0), LANES)
        for head in range(heads):
            queries[i * LANES + head] = query[(row + head) * width + i] * base_2_scale
    for i in range(rank + _TILE):
        store(sums + i * LANES, 0, splat(0.0), LANES)

    zero, peak, mass = zeros(_TILE, LANES), splat(-3e38), splat(0.0)
    for start in range(0, length, LATENT_CHUNK):
        count = min(LATENT_CHUNK, length - start)
        for key in range(count):
            block, offset = table[(start + key) // BLOCK_SIZE], (start + key) % BLOCK_SIZE
            stored = cache + block * block_stride + offset * width
            for i in range(0, width, LANES):
                store(keys + key * width + i, 0, load(stored + i, LANES), width - i)
        for key in range(0, count, _TILE):
            scores = _accumulate(zero, keys + key * width, (width, 1), queries, width)
            store(weights + key * LANES, LANES, scores, LANES)

        higher = peak
        for key in range(count):
            higher = maximum(higher, load(weights + key * LANES, LANES))
        fade = exp2(peak - higher)
        peak, mass = higher, mass * fade
        for key in range(count):
            weight = exp2(load(weights + key * LANES, LANES) - peak)
            store(weights + key * LANES, 0, weight, LANES)
            mass += weight
        for i in range(0, rank, _TILE):
            total = load_like(zero, sums + i * LANES, LANES) * fade
            total = _accumulate(total, keys + i, (1, width), weights, count)
            store(sums + i * LANES, LANES, total, LANES)

    store(weights, 0, splat(value_scale) / mass, LANES)
    for head in range(heads):
        for i in range(rank):
            out[(row + head) * rank + i] = sums[i * LANES + head] * weights[head]
