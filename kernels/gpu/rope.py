# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Head norms, RoPE and the write to the KV cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.arguments import Batch, HeadNorm, Rope
from shardwell.kernels.cache import KvCache
from shardwell.kernels.gpu import dependent, fp8
from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout

_PAGE = tl.constexpr(BLOCK_SIZE)
_HEADS = 16  # for each program, of one token or of several
_ELEMENTS = 4096  # but no more than these, which fill the registers


@triton.jit
def _inverse_rms(x, eps, DIM: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@triton.jit
def _rotated(
    heads, inside, gain, eps, cos, sin, DIM: tl.constexpr, PADDED: tl.constexpr,
    PAIRS: tl.constexpr, DISTANCE: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The heads that start at the pointers ``heads``, normed and rotated, in float32."""
    feature = tl.arange(0, PADDED)[None, :]
    turns = feature < 2 * PAIRS
    if INTERLEAVED:
        leads = feature % 2 == 0
        partner = feature ^ 1
        pair = feature // 2
    else:
        leads = feature < DISTANCE
        partner = tl.where(leads, feature + DISTANCE, feature - DISTANCE)
        pair = tl.where(leads, feature, feature - DISTANCE)
        if DISTANCE != PAIRS:
            turns = pair < PAIRS
    own = tl.load(heads + feature, inside, 0.0).to(tl.float32)
    other = tl.load(heads + partner, inside & turns, 0.0).to(tl.float32)
    if gain is not None:
        scale = _inverse_rms(own, eps, DIM)
        own *= scale * tl.load(gain + feature, feature < DIM, 0.0).to(tl.float32)
        other *= scale * tl.load(gain + partner, turns, 0.0).to(tl.float32)
    other = tl.where(leads, -other, other)
    return own * tl.load(cos + pair, turns, 1.0) + other * tl.load(sin + pair, turns, 0.0)


@triton.jit
def _find_heads(tokens, num_heads, num_kv_heads, HEADS: tl.constexpr):
    """The first programs take the query heads, and the rest the KV heads.

    Returns whether this is one of the first, and a column each of its tokens and its heads.
    """
    query_tiles = tl.cdiv(tokens * num_heads, HEADS)
    queries = tl.program_id(0) < query_tiles
    index = (tl.program_id(0) - tl.where(queries, 0, query_tiles)) * HEADS
    index += tl.arange(0, HEADS)[:, None]
    count = tl.where(queries, num_heads, num_kv_heads)
    return queries, (index // count).to(tl.int64), index % count


@triton.jit
def _find_slots(cache_slots, real, block_stride, slot_width):
    slot = tl.load(cache_slots, real, 0)
    return (slot // _PAGE).to(tl.int64) * block_stride + slot % _PAGE * slot_width


@triton.jit(
    do_not_specialize=[
        "rope_rows",
        "cache_slots",
        "tokens",
        "num_heads",
        "num_kv_heads",
        "row_heads",
    ]
)
def _rope_and_cache(
    out, qkv, keys, values, block_stride, inverse_key_scale, inverse_value_scale,
    rope_rows, cache_slots, cos, sin, query_scales, query_gain, key_gain, eps,
    NORM_VALUES: tl.constexpr, tokens, num_heads, num_kv_heads, row_heads,
    DIM: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr,
    INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """The values are the last of a row's heads, which are the keys if it has no others."""
    dependent.wait(launch_pdl)
    queries, token, head = _find_heads(tokens, num_heads, num_kv_heads, HEADS)
    feature = tl.arange(0, PADDED)[None, :]
    real = token < tokens
    inside = real & (feature < DIM)
    rope_row = tl.load(rope_rows + token, real, 0).to(tl.int64)
    cos += rope_row * PAIRS
    sin += rope_row * PAIRS
    source = qkv + (token * row_heads + head) * DIM
    if queries:
        q = _rotated(
            source, inside, query_gain, eps, cos, sin, DIM, PADDED, PAIRS, DISTANCE, INTERLEAVED
        )
        if query_scales is not None:
            q *= tl.load(query_scales + rope_row)
        tl.store(out + (token * num_heads + head) * DIM + feature, q, inside)
    else:
        at = _find_slots(cache_slots + token, real, block_stride, num_kv_heads * DIM)
        at += head * DIM + feature
        v = tl.load(source + (row_heads - num_kv_heads) * DIM + feature, inside, 0.0).to(tl.float32)
        if NORM_VALUES:
            v *= _inverse_rms(v, eps, DIM)
        key = source + num_heads * DIM
        k = _rotated(
            key, inside, key_gain, eps, cos, sin, DIM, PADDED, PAIRS, DISTANCE, INTERLEAVED
        )
        fp8.store(keys + at, k, inverse_key_scale, inside)
        fp8.store(values + at, v, inverse_value_scale, inside)


def _tiles(tokens: int, heads: HeadLayout) -> tuple[int, int]:
    """How many programs there are, and how many heads each takes."""
    size = min(_HEADS, max(_ELEMENTS // power_of_two(heads.value_dim), 1))
    return sum(ceil_div(tokens * n, size) for n in (heads.num_heads, heads.num_kv_heads)), size


def rope_and_cache(
    qkv: Tensor,
    cache: KvCache,
    batch: Batch,
    heads: HeadLayout,
    rope: Rope,
    norm: HeadNorm | None,
    early: bool,
) -> Tensor:
    (tokens, width), dim = qkv.shape, heads.head_dim
    out = qkv.new_empty(tokens, heads.num_heads * dim)
    norms = (
        (norm.query, norm.key, float(norm.eps), norm.values) if norm else (None, None, 0.0, False)
    )
    programs, size = _tiles(tokens, heads)
    _rope_and_cache[(programs,)](
        out, qkv, cache.keys, cache.values, cache.keys.stride(0),
        1 / cache.key_scale, 1 / cache.value_scale, batch.rope_rows, batch.cache_slots,
        rope.cos.contiguous(), rope.sin.contiguous(), rope.query_scales, *norms,
        tokens, heads.num_heads, heads.num_kv_heads, width // dim,
        dim, power_of_two(dim), rope.cos.shape[1], rope.distance, rope.interleaved, size,
        launch_pdl=early,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rope_rows", "cache_slots", "tokens", "num_heads"])
def _cache_latent(
    out, query, absorbed, latent, keys, block_stride, inverse_scale, rope_rows, cache_slots,
    cos, sin, gain, eps, tokens, num_heads, QUERY_DIM: tl.constexpr,
    RANK: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr, PADDED_REST: tl.constexpr,
    INTERLEAVED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A key, or a head of the result, has ``RANK`` features and then ``REST`` rotated ones."""
    PAIRS: tl.constexpr = REST // 2
    queries, token, head = _find_heads(tokens, num_heads, 1, HEADS)
    feature = tl.arange(0, PADDED)[None, :]
    rest = tl.arange(0, PADDED_REST)[None, :]
    real = token < tokens
    inside = real & (feature < RANK)
    turns = real & (rest < REST)
    angles = tl.load(rope_rows + token, real, 0).to(tl.int64) * PAIRS
    cos += angles
    sin += angles
    if queries:
        pair = token * num_heads + head
        target = out + pair * (RANK + REST)
        tl.store(target + feature, tl.load(absorbed + pair * RANK + feature, inside), inside)
        tail = query + (pair + 1) * QUERY_DIM - REST
        q = _rotated(tail, turns, None, eps, cos, sin, REST, PADDED_REST, PAIRS, PAIRS, INTERLEAVED)
        tl.store(target + RANK + rest, q, turns)
    else:
        slot = keys + _find_slots(cache_slots + token, real, block_stride, RANK + REST)
        row = latent + token * (RANK + REST)
        x = tl.load(row + feature, inside, 0.0).to(tl.float32)
        x *= _inverse_rms(x, eps, RANK) * tl.load(gain + feature, feature < RANK, 0.0).to(
            tl.float32
        )
        fp8.store(slot + feature, x, inverse_scale, inside)
        row += RANK
        k = _rotated(row, turns, None, eps, cos, sin, REST, PADDED_REST, PAIRS, PAIRS, INTERLEAVED)
        fp8.store(slot + RANK + rest, k, inverse_scale, turns)


def cache_latent(
    query: Tensor,
    absorbed: Tensor,
    latent: Tensor,
    cache: KvCache,
    batch: Batch,
    heads: HeadLayout,
    rope: Rope,
    gain: Tensor,
    eps: float,
) -> Tensor:
    (tokens, width), rest = query.shape, heads.head_dim - heads.latent
    out = query.new_empty(tokens, heads.num_heads * heads.head_dim)
    programs, size = _tiles(tokens, heads)
    _cache_latent[(programs,)](
        out, query, absorbed, latent, cache.keys, cache.keys.stride(0), 1 / cache.key_scale,
        batch.rope_rows, batch.cache_slots, rope.cos.contiguous(), rope.sin.contiguous(),
        gain, float(eps), tokens, heads.num_heads, width // heads.num_heads,
        heads.latent, power_of_two(heads.latent), rest, power_of_two(rest), rope.interleaved, size,
    )  # fmt: skip
    return out
