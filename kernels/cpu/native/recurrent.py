"""Gated DeltaNet and Mamba-2: the convolution, then the recurrence.

``StateLayout`` describes the state. Mamba-2's scan is the delta rule with nothing recalled.

Between the two, q, k and v lie head by head, each head as ``[tokens, size]``, so that the
recurrence reads memory in order.
"""

import math
from typing import Any

from numba import float32

from shardwell.kernels.cpu.native.define import inline, kernel, native
from shardwell.kernels.cpu.native.pointers import Bytes, Floats, Ints, address, as_floats, copy
from shardwell.kernels.cpu.native.rows import normalize, sum_of_squares, times_sigmoid
from shardwell.kernels.cpu.native.tiles import LANES, fma, load, load_some, splat, store
from shardwell.kernels.shapes import L2_NORM_EPS


@native
def _transfer(local: Floats, pages: Any, start: int, count: int, saving: bool) -> None:
    """Copy ``count`` floats of a state, from ``start`` on, out of its blocks or into them."""
    cache, table, block_stride, block_floats = pages
    while count > 0:
        offset = start % block_floats
        run = min(count, block_floats - offset)
        stored = cache + table[start // block_floats] * block_stride + offset
        if saving:
            copy(stored, local, run)
        else:
            copy(local, stored, run)
        local, start, count = local + run, start + run, count - run


@native
def _clear(x: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(x + i, 0, splat(0.0), count - i)


@inline
def _extent(sequence: int, starts: Ints, seq_lens: Ints, kept: Ints) -> tuple[int, bool, bool]:
    """The tokens to run, whether a state comes before them, and whether it is to take them in."""
    tokens = starts[sequence + 1] - starts[sequence]
    count = kept[sequence] if address(kept) else tokens
    return count if count else tokens, seq_lens[sequence] > tokens, count > 0


@kernel
def causal_conv(
    task: int,
    thread: int,
    mixed: Floats,
    qkvz: Floats,
    weights: Floats,
    bias: Floats,
    l2_norm: int,
    total_tokens: int,
    cache: Bytes,
    block_stride: int,
    block_floats: int,
    query_starts: Ints,
    seq_lens: Ints,
    table_rows: Ints,
    block_tables: Ints,
    table_stride: int,
    kept: Ints,
    value_heads: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """The convolution, SiLU and any L2 norm of one sequence, in one head of q, k or v."""
    heads = 2 * key_heads + value_heads
    sequence, head = task // heads, task % heads
    is_value = head >= 2 * key_heads
    size = value_dim if is_value else key_dim
    channel = min(head, 2 * key_heads) * key_dim + max(head - 2 * key_heads, 0) * value_dim
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    stride, past = channels + value_heads * value_dim, conv_width - 1
    first = query_starts[sequence]
    tokens, has_state, saves = _extent(sequence, query_starts, seq_lens, kept)
    table = block_tables + table_rows[sequence] * table_stride
    pages = as_floats(cache), table, block_stride, block_floats
    saved = value_heads * key_dim * value_dim + channel
    inputs = qkvz + first * stride + channel

    taps = scratch + thread * scratch_stride  # [conv_width, size]
    history = taps + conv_width * size  # [past, size]
    for tap in range(conv_width):
        for i in range(size):
            taps[tap * size + i] = weights[(channel + i) * conv_width + tap]
    if not has_state:
        _clear(history, past * size)
    else:
        for row in range(past):
            _transfer(history + row * size, pages, saved + row * channels, size, False)

    for token in range(tokens):
        out = mixed + channel * total_tokens + (first + token) * size
        for i in range(0, size, LANES):
            left = size - i
            total = load_some(bias + channel + i, left, 0.0) if address(bias) else splat(0.0)
            for tap in range(conv_width):
                at = token + tap - past
                x = inputs + at * stride if at >= 0 else history + (at + past) * size
                weight = load_some(taps + tap * size + i, left, 0.0)
                total = fma(load_some(x + i, left, 0.0), weight, total)
            store(out + i, 0, times_sigmoid(total, total), left)
        if l2_norm and not is_value:
            scale = 1.0 / math.sqrt(sum_of_squares(out, size) + L2_NORM_EPS)
            if head < key_heads:
                scale /= math.sqrt(key_dim)
            for i in range(0, size, LANES):
                store(out + i, 0, load_some(out + i, size - i, 0.0) * scale, size - i)

    for row in range(past if saves else 0):
        at = tokens + row - past
        x = inputs + at * stride if at >= 0 else history + (at + past) * size
        _transfer(x, pages, saved + row * channels, size, True)


@inline
def _gates(b: float, a: float, a_log: float, mamba: bool) -> tuple[float, float]:
    """How much of a token's value is written, and how much of the state is kept."""
    softplus = max(a, 0.0) + math.log(1.0 + math.exp(-abs(a)))
    written = softplus if mamba else 1.0 / (1.0 + math.exp(-b))
    return float32(written), float32(math.exp(-math.exp(a_log) * softplus))


@native
def _recur(
    out: Floats,
    out_stride: int,
    strip: Floats,
    qkv: Any,
    gates: Floats,
    tokens: int,
    key_dim: int,
    value_dim: int,
    left: int,
    mamba: bool,
) -> None:
    """The delta rule on ``LANES`` columns of a head's state, of which ``left`` exist.

    Columns do not affect each other, and a strip of them stays in the L1 cache. Each sweep over it
    applies one token's update and also reads it with the next token's key.
    """
    q, k, v = qkv
    recalled = splat(0.0)
    for i in range(key_dim):
        recalled = fma(load(strip + i * LANES, LANES), k[i], recalled)
    for token in range(tokens):
        beta, decay = gates[2 * token], gates[2 * token + 1]
        value = load_some(v + token * value_dim, left, 0.0)
        update = (value if mamba else value - recalled * decay) * beta
        next_k = k + key_dim if token + 1 < tokens else k
        y, recalled = splat(0.0), splat(0.0)
        for i in range(key_dim):
            row = fma(update, k[i], load(strip + i * LANES, LANES) * decay)
            store(strip + i * LANES, 0, row, LANES)
            y, recalled = fma(row, q[i], y), fma(row, next_k[i], recalled)
        store(out + token * out_stride, 0, y, left)
        q, k = q + key_dim, next_k


@native
def _transfer_strips(
    strips: Floats, pages: Any, first_row: int, key_dim: int, value_dim: int, saving: bool
) -> None:
    """Copy a head's state between its blocks and ``[strips, key_dim, LANES]``."""
    cache, table, block_stride, block_floats = pages
    block_rows = block_floats // value_dim
    block, row = first_row // block_rows, first_row % block_rows
    for i in range(key_dim):
        stored = cache + table[block] * block_stride + row * value_dim
        for column in range(0, value_dim, LANES):
            local, left = strips + column * key_dim + i * LANES, value_dim - column
            if saving:
                store(stored + column, 0, load(local, LANES), left)
            else:
                store(local, 0, load_some(stored + column, left, 0.0), LANES)
        row += 1
        if row == block_rows:
            block, row = block + 1, 0


@kernel
def recur(
    task: int,
    thread: int,
    out: Floats,
    mixed: Floats,
    qkvz: Floats,
    ba: Floats,
    a_log: Floats,
    dt_bias: Floats,
    norm: Floats,
    eps: float,
    skip: Floats,
    total_tokens: int,
    cache: Bytes,
    block_stride: int,
    block_floats: int,
    query_starts: Ints,
    seq_lens: Ints,
    table_rows: Ints,
    block_tables: Ints,
    table_stride: int,
    kept: Ints,
    value_heads: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    group_size: int,
    group_offset: int,
    all_gates: Floats,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    """The recurrence and the gate of one sequence, in one value head.

    Gated DeltaNet has a ``norm``. Mamba-2 has ``skip``, and its ``ba`` has no b.
    """
    mamba = address(skip) != 0
    a_offset = 0 if mamba else value_heads
    sequence, head = task // value_heads, task % value_heads
    first = query_starts[sequence]
    tokens, has_state, saves = _extent(sequence, query_starts, seq_lens, kept)
    table = block_tables + table_rows[sequence] * table_stride
    pages = as_floats(cache), table, block_stride, block_floats
    key_width, value_width = key_heads * key_dim, value_heads * value_dim
    channels = 2 * key_width + value_width
    q = mixed + ((head + group_offset) // group_size * total_tokens + first) * key_dim
    k = q + key_width * total_tokens
    v = mixed + (2 * key_width + head * value_dim) * total_tokens + first * value_dim
    out += first * value_width + head * value_dim

    gates = all_gates + 2 * (head * total_tokens + first)
    for token in range(tokens):
        b = ba + (first + token) * (a_offset + value_heads) + head
        beta, decay = _gates(b[0], b[a_offset] + dt_bias[head], a_log[head], mamba)
        gates[2 * token], gates[2 * token + 1] = beta, decay

    strips = scratch + thread * scratch_stride
    if not has_state:
        _clear(strips, key_dim * (value_dim + -value_dim % LANES))
    else:
        _transfer_strips(strips, pages, head * key_dim, key_dim, value_dim, False)
    for column in range(0, value_dim, LANES):
        strip, qkv, left = strips + column * key_dim, (q, k, v + column), value_dim - column
        _recur(
            out + column, value_width, strip, qkv, gates, tokens, key_dim, value_dim, left, mamba
        )
    if saves:
        _transfer_strips(strips, pages, head * key_dim, key_dim, value_dim, True)

    for token in range(tokens):
        y = out + token * value_width
        z = qkvz + (first + token) * (channels + value_width) + channels + head * value_dim
        if not mamba:
            normalize(y, y, norm, value_dim, eps)
        for i in range(0, value_dim, LANES):
            left = value_dim - i
            gate, result = load_some(z + i, left, 0.0), load_some(y + i, left, 0.0)
            if mamba:
                result = fma(load_some(v + token * value_dim + i, left, 0.0), skip[head], result)
            store(y + i, 0, result * times_sigmoid(gate, gate), left)
