# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Flash attention over the paged cache: the device side.

A program serves one KV head. Its rows are (token, query head) pairs, heads varying fastest, so
that all the heads of a group share each load of K and V. Scores are kept in base 2.

A head of the result has ``DIM`` features. A latent cache's keys have ``REST`` more, and their first
``DIM`` are the values. It has no ``values``, and its "KV heads" are tiles of query heads.
"""

import math

import triton
import triton.language as tl

from shardwell.kernels.gpu import dependent
from shardwell.kernels.gpu.fp8 import widen
from shardwell.kernels.shapes import BLOCK_SIZE

_PAGE = tl.constexpr(BLOCK_SIZE)
#: The running maximum starts finite, so that a row that has seen no key yet makes no NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))

_UNSPECIALISED = [
    "query_starts", "seq_lens", "table_rows", "block_tables", "table_width", "first", "count",
    "window", "num_heads", "num_kv_heads", "group_size", "group_offset", "served",
]  # fmt: skip


@triton.jit
def _locate(rows, kv_head, tokens, num_heads, group_size, group_offset, served):
    """Each row's token and query head, and whether there is such a pair."""
    token = rows // served
    head = tl.maximum(kv_head * group_size - group_offset, 0) + rows % served
    end = tl.minimum((kv_head + 1) * group_size - group_offset, num_heads)
    return token, head, (token < tokens) & (head < end)


@triton.jit
def _oldest(position, window, CHUNKED: tl.constexpr):
    """The first position that a token sees."""
    return position - position % window if CHUNKED else tl.maximum(position + 1 - window, 0)


@triton.jit
def _begin(sinks, head, real, PADDED: tl.constexpr):
    """A running softmax that has seen no key. A sink is a key of weight 1 so far, with no value."""
    peak = tl.full(head.shape, _LOWEST, tl.float32)
    mass = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak = tl.where(real, tl.load(sinks + head, real, 0.0) * _LOG2_E, peak)
        mass = real.to(tl.float32)
    return tl.zeros([head.shape[0], PADDED], tl.float32), peak, mass


@triton.jit
def _load_query(
    query, pair, real, DIM: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr,
    PADDED_REST: tl.constexpr,
):  # fmt: skip
    """The first ``DIM`` features of these (token, head) pairs, and the rest if there are any."""
    query += pair[:, None] * (DIM + REST)
    feature = tl.arange(0, PADDED)[None, :]
    q = tl.load(query + feature, real[:, None] & (feature < DIM), 0.0)
    q_rest = q
    if REST:
        rest = tl.arange(0, PADDED_REST)[None, :]
        q_rest = tl.load(query + DIM + rest, real[:, None] & (rest < REST), 0.0)
    return q, q_rest


@triton.jit
def _attend(
    total, peak, mass, q, q_rest, position, oldest, keys, values, block_stride, table,
    kv_head, num_kv_heads, begin, end, scale, soft_cap,
    DIM: tl.constexpr, REST: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold positions ``begin`` to ``end`` into a running softmax.

    Unless ``MASKED``, they fill whole tiles and every row sees them all.
    """
    feature = tl.arange(0, q.shape[1])[None, :]
    slot_width = DIM + REST
    if values is not None:
        slot_width = num_kv_heads * DIM
        keys += kv_head * DIM
        values += kv_head * DIM
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        # What lies beyond the end is never loaded: it may be NaN, and 0 * NaN is NaN.
        exists = key < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + key // _PAGE, exists, 0)
        slot = (block.to(tl.int64) * block_stride + key % _PAGE * slot_width)[:, None]
        inside = exists[:, None] & (feature < DIM)
        k = widen(tl.load(keys + slot + feature, inside, 0), q.dtype)
        v = k if values is None else widen(tl.load(values + slot + feature, inside, 0), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            rest = tl.arange(0, q_rest.shape[1])[None, :]
            k_rest = tl.load(keys + slot + DIM + rest, exists[:, None] & (rest < REST), 0)
            k_rest = widen(k_rest, q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores *= scale
        if soft_cap is not None:  # times the tanh of the scores over it
            scores = soft_cap - 2 * soft_cap / (tl.exp2(scores * (2 * _LOG2_E / soft_cap)) + 1)
        if MASKED:
            last = tl.minimum(position, end - 1)[:, None]
            visible = (key[None, :] <= last) & (key[None, :] >= oldest[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    return total, peak, mass


@triton.jit(do_not_specialize=_UNSPECIALISED)
def tiled_attention(
    out, query, keys, values, block_stride, query_starts, seq_lens, table_rows, block_tables,
    table_width, first, count, window, scale, soft_cap, sinks, value_scale,
    num_heads, num_kv_heads, group_size, group_offset, served,
    DIM: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr, PADDED_REST: tl.constexpr,
    CHUNKED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Sequences ``first`` to ``first + count``, a tile of rows for each program.

    Sequence ``i`` of them owns the tiles from ``rows before it // ROWS + i``, which leaves room
    for all of its rows and wastes at most one tile.
    """
    # Backwards, so that the tiles with the most keys start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % num_kv_heads
    tile = program // num_kv_heads
    origin = tl.load(query_starts + first)
    low = tl.zeros_like(count)
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = (
            tl.load(query_starts + first + middle) - origin
        ) * served // ROWS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    sequence = first + low
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    row = (tile - (start - origin) * served // ROWS - low) * ROWS
    if row >= tokens * served:
        return

    token, head, real = _locate(
        row + tl.arange(0, ROWS), kv_head, tokens, num_heads, group_size, group_offset, served
    )
    pair = (start + token).to(tl.int64) * num_heads + head
    q, q_rest = _load_query(query, pair, real, DIM, PADDED, REST, PADDED_REST)

    cached = tl.load(seq_lens + sequence) - tokens
    position = cached + token
    oldest = _oldest(position, window, CHUNKED)
    earliest = cached + row // served
    end = cached + tl.minimum((row + ROWS - 1) // served + 1, tokens)
    table = block_tables + tl.load(table_rows + sequence).to(tl.int64) * table_width
    total, peak, mass = _begin(sinks, head, real, PADDED)
    if WINDOWED:
        begin = _oldest(earliest, window, CHUNKED)
    else:
        begin = earliest // KEYS * KEYS
        total, peak, mass = _attend(
            total, peak, mass, q, q_rest, position, oldest, keys, values, block_stride, table,
            kv_head, num_kv_heads, 0, begin, scale, soft_cap, DIM, REST, KEYS, False,
        )  # fmt: skip
    total, peak, mass = _attend(
        total, peak, mass, q, q_rest, position, oldest, keys, values, block_stride, table,
        kv_head, num_kv_heads, begin, end, scale, soft_cap, DIM, REST, KEYS, True,
    )  # fmt: skip
    feature = tl.arange(0, PADDED)[None, :]
    result = total * (value_scale / mass)[:, None]
    tl.store(out + pair[:, None] * DIM + feature, result, real[:, None] & (feature < DIM))


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "spare", "part_rows"])
def split_attention(
    out, query, keys, values, block_stride, query_starts, seq_lens, table_rows, block_tables,
    table_width, first, count, window, scale, soft_cap, sinks, value_scale,
    num_heads, num_kv_heads, group_size, group_offset, served,
    DIM: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr, PADDED_REST: tl.constexpr,
    CHUNKED: tl.constexpr, totals, peaks, shares, spare, part_rows,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SEQUENCES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """Sequences whose rows fit one tile, a span of keys for each program.

    There are ``count + spare`` programs for each KV head, whatever the lengths. Each works out
    the same division of all the keys into equal spans, so that one long sequence among many short
    ones still spreads over the card. A sequence with a single span is finished here; the others
    leave their parts for ``merge_parts``.
    """
    dependent.wait(launch_pdl)
    kv_head = tl.program_id(0) % num_kv_heads
    part = tl.program_id(0) // num_kv_heads
    index = tl.arange(0, SEQUENCES)
    lengths = tl.load(seq_lens + first + index, index < count, 0)
    news = tl.load(query_starts + first + index + 1, index < count, 0)
    news -= tl.load(query_starts + first + index, index < count, 0)
    seen = lengths - _oldest(lengths - news, window, CHUNKED)
    span = tl.cdiv(tl.sum(seen.to(tl.int64)), spare * KEYS).to(tl.int32)
    span = tl.maximum(span, 2) * KEYS
    spans = tl.cdiv(seen, span)
    before = tl.cumsum(spans, 0) <= part
    ordinal = tl.sum(before.to(tl.int32))
    if ordinal >= count:
        return
    first_part = tl.sum(tl.where(before, spans, 0))

    sequence = first + ordinal
    start = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - start
    length = tl.load(seq_lens + sequence)
    oldest = _oldest(length - tokens, window, CHUNKED)
    parts = tl.cdiv(length - oldest, span)
    begin = oldest + (part - first_part) * span
    if (part == first_part) & (kv_head == 0):
        tl.store(shares + 2 * ordinal, first_part)
        tl.store(shares + 2 * ordinal + 1, parts)

    rows = tl.arange(0, ROWS)
    token, head, real = _locate(rows, kv_head, tokens, num_heads, group_size, group_offset, served)
    pair = (start + token).to(tl.int64) * num_heads + head
    q, q_rest = _load_query(query, pair, real, DIM, PADDED, REST, PADDED_REST)
    position = length - tokens + token
    table = block_tables + tl.load(table_rows + sequence).to(tl.int64) * table_width
    total, peak, mass = _begin(sinks, head, real & (part == first_part), PADDED)
    total, peak, mass = _attend(
        total, peak, mass, q, q_rest, position, _oldest(position, window, CHUNKED),
        keys, values, block_stride, table, kv_head, num_kv_heads,
        begin, tl.minimum(begin + span, length), scale, soft_cap, DIM, REST, KEYS, True,
    )  # fmt: skip
    total *= value_scale
    feature = tl.arange(0, PADDED)[None, :]
    inside = real[:, None] & (feature < DIM)
    if parts == 1:
        tl.store(out + pair[:, None] * DIM + feature, total / mass[:, None], inside)
    else:
        slot = part.to(tl.int64) * part_rows + token * num_heads + head
        tl.store(totals + slot[:, None] * DIM + feature, total, inside)
        tl.store(peaks + 2 * slot, peak, real)
        tl.store(peaks + 2 * slot + 1, mass, real)


@triton.jit(do_not_specialize=["query_starts", "first", "num_heads", "part_rows"])
def merge_parts(
    out, totals, peaks, shares, query_starts, first, num_heads, part_rows,
    DIM: tl.constexpr, PADDED: tl.constexpr, PARTS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """Finish one (token, head) row of a sequence that ``split_attention`` left in parts."""
    dependent.wait(launch_pdl)
    ordinal = tl.program_id(0)
    row = tl.program_id(1)
    first_part = tl.load(shares + 2 * ordinal)
    parts = tl.load(shares + 2 * ordinal + 1)
    start = tl.load(query_starts + first + ordinal)
    tokens = tl.load(query_starts + first + ordinal + 1) - start
    if (parts == 1) | (row >= tokens * num_heads):
        return

    feature = tl.arange(0, PADDED)
    total = tl.zeros([PARTS, PADDED], tl.float32)
    peak = tl.full([PARTS], _LOWEST, tl.float32)
    mass = tl.zeros([PARTS], tl.float32)
    for done in range(0, parts, PARTS):
        part = done + tl.arange(0, PARTS)
        slot = (first_part + part).to(tl.int64) * part_rows + row
        inside = (part < parts)[:, None] & (feature < DIM)[None, :]
        part_total = tl.load(totals + slot[:, None] * DIM + feature[None, :], inside, 0.0)
        part_peak = tl.load(peaks + 2 * slot, part < parts, _LOWEST)
        part_mass = tl.load(peaks + 2 * slot + 1, part < parts, 0.0)
        higher = tl.maximum(peak, part_peak)
        fade = tl.exp2(peak - higher)
        weight = tl.exp2(part_peak - higher)
        total = total * fade[:, None] + part_total * weight[:, None]
        mass = mass * fade + part_mass * weight
        peak = higher
    weight = tl.exp2(peak - tl.max(peak))
    result = tl.sum(total * weight[:, None], 0) / tl.sum(mass * weight)
    tl.store(out + (start.to(tl.int64) * num_heads + row) * DIM + feature, result, feature < DIM)
