# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Gated DeltaNet and Mamba-2: the convolution, the recurrence and the gate, all in float32.

``StateLayout`` describes the state. The recurrence takes a token at a time, with a strip of one
head's state in registers. Mamba-2's scan is the delta rule with nothing recalled, and no norms.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.arguments import Batch, DeltaWeights, MambaWeights
from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.shapes import L2_NORM_EPS, StateLayout

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_CONV_TOKENS = 8  # in one tile of a chunk's convolution
_CONV_PARTS = 32  # programs that share one head of a long chunk
#: Columns of the state for each program of the recurrence. Each costs two sums across the warp for
#: every token, so the strip is the narrowest that still reads whole 32-byte sectors.
_STRIP = 8
_NORM_HEADS = 8  # for each program, of one token or of several

_UNSPECIALISED = ["query_starts", "seq_lens", "table_rows", "block_tables", "table_width", "kept"]


@triton.jit
def _locate(table, index, inside, BLOCK_STRIDE: tl.constexpr, BLOCK_FLOATS: tl.constexpr):
    """Where in the cache the floats ``index`` of a state lie."""
    block = tl.load(table + index // BLOCK_FLOATS, inside, 0)
    return block.to(tl.int64) * BLOCK_STRIDE + index % BLOCK_FLOATS


@triton.jit
def _extent(sequence, query_starts, seq_lens, kept):
    """The tokens to run, whether a state comes before them, and whether it is to take them in."""
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    has_state = tl.load(seq_lens + sequence) > tokens
    count = tokens
    if kept is not None:
        count = tl.load(kept + sequence)
    return start, tl.where(count > 0, count, tokens), has_state, count > 0


@triton.jit
def _conv_inputs(
    inputs, cache, table, saved, token, inside, has_state,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, PAST: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
):  # fmt: skip
    """The inputs at these tokens of the chunk. Those before its first come from the state."""
    x = tl.load(inputs + token.to(tl.int64) * STRIDE, inside & (token >= 0), 0.0).to(tl.float32)
    if has_state:
        earlier = inside & (token < 0)
        at = _locate(table, saved + (token + PAST) * CHANNELS, earlier, BLOCK_STRIDE, BLOCK_FLOATS)
        x += tl.load(cache + at, earlier, 0.0)
    return x


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "first"])
def _causal_conv(
    mixed, qkvz, weights, bias, L2_NORM: tl.constexpr,
    cache, query_starts, seq_lens, table_rows, block_tables, table_width, kept,
    BLOCK_STRIDE: tl.constexpr, BLOCK_FLOATS: tl.constexpr, VALUE_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    first, PAST: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """The convolution, SiLU and any L2 norm of one sequence, in one head of q, k or v.

    The programs along the last axis take its tiles in turn. Only the first tile may reach back
    into the state, so the program that has it can also update the state.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + VALUE_HEADS * VALUE_DIM
    sequence = first + tl.program_id(0)
    head = tl.program_id(1)
    is_value = head >= 2 * KEY_HEADS
    feature = tl.arange(0, PADDED)[None, :]
    real = feature < tl.where(is_value, VALUE_DIM, KEY_DIM)
    channel = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + feature
    channel += tl.maximum(head - 2 * KEY_HEADS, 0) * VALUE_DIM
    start, tokens, has_state, saves = _extent(sequence, query_starts, seq_lens, kept)
    table = block_tables + tl.load(table_rows + sequence).to(tl.int64) * table_width
    inputs = qkvz + start.to(tl.int64) * STRIDE + channel
    saved = VALUE_HEADS * KEY_DIM * VALUE_DIM + channel

    for begin in range(tl.program_id(2) * TOKENS, tokens, tl.num_programs(2) * TOKENS):
        token = begin + tl.arange(0, TOKENS)[:, None]
        inside = (token < tokens) & real
        total = tl.zeros([TOKENS, PADDED], tl.float32)
        for tap in tl.static_range(PAST + 1):
            x = _conv_inputs(
                inputs, cache, table, saved, token + (tap - PAST), inside, has_state & (begin == 0),
                CHANNELS, STRIDE, PAST, BLOCK_STRIDE, BLOCK_FLOATS,
            )  # fmt: skip
            total += x * tl.load(weights + channel * (PAST + 1) + tap, real, 0.0)
        if bias is not None:
            total += tl.load(bias + channel, real, 0.0)
        total /= 1 + tl.exp(-total)
        if L2_NORM:
            scale = tl.rsqrt(tl.sum(total * total, 1) + _L2_NORM_EPS)[:, None]
            scale *= tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
            total *= tl.where(is_value, 1.0, scale)
        tl.store(mixed + (start + token).to(tl.int64) * CHANNELS + channel, total, inside)

    if tl.program_id(2) == 0:
        for row in tl.static_range(PAST):
            latest = _conv_inputs(
                inputs, cache, table, saved, tokens + (row - PAST), real, has_state,
                CHANNELS, STRIDE, PAST, BLOCK_STRIDE, BLOCK_FLOATS,
            )  # fmt: skip
            place = _locate(table, saved + row * CHANNELS, real, BLOCK_STRIDE, BLOCK_FLOATS)
            tl.debug_barrier()  # every warp has read the row that this replaces
            tl.store(cache + place, latest, real & saves)


@triton.jit
def _token_inputs(q, v, b, exists, real_rows, real_columns, K_OFFSET, A_OFFSET):
    return (
        tl.load(q, real_rows & exists, 0.0),
        tl.load(q + K_OFFSET, real_rows & exists, 0.0),
        tl.load(v, real_columns & exists, 0.0),
        tl.load(b, exists, 0.0).to(tl.float32),
        tl.load(b + A_OFFSET, exists, 0.0).to(tl.float32),
    )


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "group_size", "group_offset"])
def _recur(
    out, mixed, ba, a_log, dt_bias, skip, cache, query_starts, seq_lens, table_rows, block_tables,
    table_width, kept, BLOCK_STRIDE: tl.constexpr, BLOCK_FLOATS: tl.constexpr,
    VALUE_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, group_size, group_offset, PADDED: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """One sequence, in ``STRIP`` columns of one value head. Columns do not affect each other.

    Mamba-2 has ``skip``, and its ``ba`` has no b.
    """
    A_OFFSET: tl.constexpr = VALUE_HEADS if skip is None else 0
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM
    BLOCK_ROWS: tl.constexpr = BLOCK_FLOATS // VALUE_DIM
    STRIPS: tl.constexpr = (VALUE_DIM + STRIP - 1) // STRIP
    # A head's strips are neighbours in the grid, as they are in memory.
    sequence = tl.program_id(0) // STRIPS
    head = tl.program_id(1)
    row = tl.arange(0, PADDED)[:, None]
    column = tl.program_id(0) % STRIPS * STRIP + tl.arange(0, STRIP)[None, :]
    real_rows = row < KEY_DIM
    real_columns = column < VALUE_DIM
    start, tokens, has_state, saves = _extent(sequence, query_starts, seq_lens, kept)
    table = block_tables + tl.load(table_rows + sequence).to(tl.int64) * table_width
    block = tl.load(table + (head * KEY_DIM + row) // BLOCK_ROWS, real_rows, 0).to(tl.int64)
    stored = cache + block * BLOCK_STRIDE + (head * KEY_DIM + row) % BLOCK_ROWS * VALUE_DIM + column
    state = tl.load(stored, real_rows & real_columns & has_state, 0.0)

    rate = -tl.exp(tl.load(a_log + head))
    bias = tl.load(dt_bias + head)
    skipped = 0.0 if skip is None else tl.load(skip + head)
    mixed += start.to(tl.int64) * CHANNELS
    ba += start.to(tl.int64) * (A_OFFSET + VALUE_HEADS) + head
    out += (start.to(tl.int64) * VALUE_HEADS + head) * VALUE_DIM
    q_at = (head + group_offset) // group_size * KEY_DIM + row
    v_at = 2 * KEY_WIDTH + head * VALUE_DIM + column
    q, k, v, b, a = _token_inputs(
        mixed + q_at, mixed + v_at, ba, tokens > 0, real_rows, real_columns, KEY_WIDTH, A_OFFSET
    )
    for token in range(tokens):
        # The next token is loaded first, so that its latency passes during this one's arithmetic.
        mixed += CHANNELS
        ba += A_OFFSET + VALUE_HEADS
        next_q, next_k, next_v, next_b, next_a = _token_inputs(
            mixed + q_at, mixed + v_at, ba, token + 1 < tokens, real_rows, real_columns,
            KEY_WIDTH, A_OFFSET,
        )  # fmt: skip
        softplus = tl.maximum(a + bias, 0.0) + tl.log(1 + tl.exp(-tl.abs(a + bias)))
        state *= tl.exp(rate * softplus)
        if skip is None:
            beta = 1 / (1 + tl.exp(-b))
            state += k * ((v - tl.sum(state * k, 0)[None, :]) * beta)
            y = tl.sum(state * q, 0)[None, :]
        else:
            state += k * (v * softplus)
            y = tl.sum(state * q, 0)[None, :] + v * skipped
        tl.store(out + column, y, real_columns)
        out += VALUE_HEADS * VALUE_DIM
        q, k, v, b, a = next_q, next_k, next_v, next_b, next_a
    tl.store(stored, state, real_rows & real_columns & saves)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    out, y, qkvz, weight, eps, count, VALUE_HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """``rms_norm(y) * silu(z)`` for ``count`` (token, value head) pairs. No weight, no norm."""
    index = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None]
    feature = tl.arange(0, PADDED)[None, :]
    inside = (index < count) & (feature < DIM)
    at = index.to(tl.int64) * DIM + feature
    values = tl.load(y + at, inside, 0.0)
    # Each token's z follows its q, k and v.
    z = tl.load(qkvz + (index // VALUE_HEADS + 1).to(tl.int64) * CHANNELS + at, inside, 0.0)
    z = z.to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
        values *= tl.load(weight + feature, feature < DIM, 0.0)
    tl.store(out + at, values * (z / (1 + tl.exp(-z))), inside)


def mix(
    batch: Batch,
    out: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    pages: Tensor,
    layout: StateLayout,
    weights: DeltaWeights | MambaWeights,
) -> None:
    """``gated_delta`` or ``mamba``, into ``out``."""
    batch.defer(
        lambda b, x, g: mix(b, x.new_empty(out.shape), x, g, pages, layout, weights), qkvz, ba
    )
    conv_bias = skip = norm = None
    if isinstance(weights, MambaWeights):
        conv_bias, skip, eps = weights.conv_bias, weights.skip, 0.0
    else:
        norm, eps = weights.norm, float(weights.eps)
    heads, tokens, cache = layout.heads, len(qkvz), pages.view(torch.float32)
    states = (
        cache, batch.query_starts, batch.seq_lens, batch.table_rows,
        batch.block_tables, batch.block_tables.stride(0), batch.kept,
        cache.stride(0), layout.floats_per_block(pages.shape[1]),
        heads.num_heads, heads.num_kv_heads, heads.head_dim, layout.value_dim,
    )  # fmt: skip
    padded_key, padded_value = power_of_two(heads.head_dim), power_of_two(layout.value_dim)
    mixed = qkvz.new_empty(tokens, layout.channels, dtype=torch.float32)

    def convolve(first: int, count: int, tile: int, parts: int) -> None:
        _causal_conv[count, 2 * heads.num_kv_heads + heads.num_heads, parts](
            mixed, qkvz, weights.conv.contiguous(), conv_bias, skip is None, *states,
            first, layout.conv_width - 1, max(padded_key, padded_value), tile,
            num_warps=1 if tile == 1 else 4,
        )  # fmt: skip

    if batch.num_decodes:
        convolve(0, batch.num_decodes, 1, 1)
    if batch.chunks:
        tile = max(_CONV_TOKENS, power_of_two(layout.conv_width - 1))
        parts = min(ceil_div(max(new for new, _ in batch.chunks), tile), _CONV_PARTS)
        convolve(batch.num_decodes, len(batch.chunks), tile, parts)

    y = mixed.new_empty(tokens, layout.value_width)
    strip = min(_STRIP, padded_value)
    _recur[len(batch.seq_lens) * ceil_div(layout.value_dim, strip), heads.num_heads](
        y, mixed, ba, weights.a_log, weights.dt_bias, skip, *states,
        heads.group_size, heads.group_offset, padded_key, strip,
        num_warps=max(padded_key // 128, 1),
    )  # fmt: skip
    count = tokens * heads.num_heads
    _gated_norm[(ceil_div(count, _NORM_HEADS),)](
        out, y, qkvz, norm, eps, count,
        heads.num_heads, layout.channels, layout.value_dim, padded_value, _NORM_HEADS,
    )  # fmt: skip
