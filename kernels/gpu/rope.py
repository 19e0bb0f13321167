# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Head norms, RoPE and the write to the KV cache, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.interface import Batch, HeadNorm, Rope
from shardwell.kernels.shapes import HeadLayout

_HEADS = 8  # for each program


@triton.jit
def _rotated(
    heads, inside, gain, eps, cos, sin,
    DIM: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The heads that start at the pointers ``heads``, normed and rotated, in float32."""
    feature = tl.arange(0, PADDED)[None, :]
    turns = feature < 2 * PAIRS
    if INTERLEAVED:
        leads = feature % 2 == 0
        partner = feature ^ 1
        pair = feature // 2
    else:
        leads = feature < PAIRS
        partner = tl.where(leads, feature + PAIRS, feature - PAIRS)
        pair = tl.where(leads, feature, feature - PAIRS)
    own = tl.load(heads + feature, inside, 0.0).to(tl.float32)
    other = tl.load(heads + partner, inside & turns, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own *= scale * tl.load(gain + feature, feature < DIM, 0.0).to(tl.float32)
        other *= scale * tl.load(gain + partner, turns, 0.0).to(tl.float32)
    other = tl.where(leads, -other, other)
    return own * tl.load(cos + pair, turns, 1.0) + other * tl.load(sin + pair, turns, 0.0)


@triton.jit(do_not_specialize=["rope_rows", "cache_slots", "num_heads", "num_kv_heads"])
def _rope_and_cache(
    out, qkv, keys, values, rope_rows, cache_slots, cos, sin, query_gain, key_gain, eps,
    num_heads, num_kv_heads,
    DIM: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    query_tiles = tl.cdiv(num_heads, HEADS)
    feature = tl.arange(0, PADDED)[None, :]
    angles = tl.load(rope_rows + token).to(tl.int64) * PAIRS
    cos += angles
    sin += angles
    qkv += token * (num_heads + 2 * num_kv_heads) * DIM
    if tile < query_tiles:
        head = tile * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (head < num_heads) & (feature < DIM)
        source = qkv + head * DIM
        q = _rotated(source, inside, query_gain, eps, cos, sin, DIM, PADDED, PAIRS, INTERLEAVED)
        tl.store(out + (token * num_heads + head) * DIM + feature, q, inside)
    else:
        head = (tile - query_tiles) * HEADS + tl.arange(0, HEADS)[:, None]
        inside = (head < num_kv_heads) & (feature < DIM)
        source = qkv + (num_heads + head) * DIM
        slot = tl.load(cache_slots + token).to(tl.int64)
        v = tl.load(source + num_kv_heads * DIM + feature, inside)
        k = _rotated(source, inside, key_gain, eps, cos, sin, DIM, PADDED, PAIRS, INTERLEAVED)
        at = (slot * num_kv_heads + head) * DIM + feature
        tl.store(keys + at, k, inside)
        tl.store(values + at, v, inside)


def rope_and_cache(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    heads: HeadLayout,
    rope: Rope,
    norm: HeadNorm | None,
) -> Tensor:
    out = qkv.new_empty(len(qkv), heads.num_heads * heads.head_dim)
    gains = (None, None, 0.0) if norm is None else (norm.query, norm.key, float(norm.eps))
    tiles = ceil_div(heads.num_heads, _HEADS) + ceil_div(heads.num_kv_heads, _HEADS)
    _rope_and_cache[len(qkv), tiles](
        out, qkv, keys, values, batch.rope_rows, batch.cache_slots,
        rope.cos.contiguous(), rope.sin.contiguous(), *gains,
        heads.num_heads, heads.num_kv_heads,
        heads.head_dim, power_of_two(heads.head_dim), rope.cos.shape[1], rope.interleaved, _HEADS,
    )  # fmt: skip
    return out
