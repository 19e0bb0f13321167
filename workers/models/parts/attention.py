"""Grouped-query attention with RoPE, over all positions, a sliding window or a chunk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwell.kernels.shapes import HeadLayout
from shardwell.parallel.plan import HeadShard, Shard
from shardwell.workers.cache import CacheSpec, FullCache, WindowCache
from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.parts.part import (
    Loader,
    NormSpan,
    Projection,
    Vector,
    column_parallel,
    norm_weight,
    row_parallel,
)
from shardwell.workers.models.rope_spec import RopeSpec, read_rope

if TYPE_CHECKING:
    from torch import Tensor

    from shardwell.kernels.arguments import AttentionOptions, Batch, HeadNorm, Rope
    from shardwell.kernels.cache import KvCache
    from shardwell.parallel.layers import AnyKernels, Linear, ParallelNorm


@dataclass(frozen=True)
class QkNorm:
    """RMS norms of the queries and of the keys, before RoPE."""

    eps: float
    across_heads: bool = False  # one over all heads, and so over all ranks, and not one for each
    learnt: bool = True  # whether they have gains
    unit_offset: bool = False  # which are stored less one
    values: bool = False  # value heads are normalised too, with no gain


@dataclass(frozen=True)
class Attention:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    interleaved_rope: bool = False
    window: int = 0  # positions that a token sees; 0 is all
    chunked: bool = False  # it sees back only to the last multiple of ``window``
    scale: float | None = None  # of the scores, if not ``head_dim ** -0.5``
    soft_cap: float = 0.0  # of the scores
    sinks: bool = False  # each head has a learnt score that draws weight away from the tokens
    qkv_bias: bool = False
    output_bias: bool = False
    fused_qkv: bool = False  # stored as one qkv_proj
    keys_as_values: bool = False  # there is no v_proj
    qk_norm: QkNorm | None = None
    output_gate: bool = False  # each head's rows of q_proj are followed by those of its gate
    module: str = "self_attn"

    @classmethod
    def read(
        cls,
        config: JsonConfig,
        rope_scaling: Mapping[str, Any] | None,
        *,
        partial_rope: bool = False,
        trained_scaling: bool = False,
        **fields: Any,
    ) -> Attention:
        """From the keys that all families share."""
        hidden_size, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
        num_kv_heads = config.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            config.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
        head_dim = config.count("head_dim", hidden_size // num_heads)
        rope = read_rope(config, head_dim, rope_scaling, trained_scaling)
        if rope.rotary_dim != head_dim and not partial_rope:
            raise config.error(
                f"{config.origin}: partial_rotary_factor is not supported for this architecture."
            )
        return cls(hidden_size, num_heads, num_kv_heads, head_dim, rope, **fields)

    @property
    def max_ranks(self) -> int:
        return self.num_heads

    def heads(self, shard: Shard) -> HeadShard:
        return shard.split_heads(self.num_heads, self.num_kv_heads, self.head_dim)

    def cache(self, shard: Shard, block_bytes: int) -> CacheSpec:
        return WindowCache(self.window) if self.window else FullCache()

    def projections(self, prefix: str, shard: Shard) -> dict[str, Projection]:
        prefix, own, size = f"{prefix}.{self.module}", self.heads(shard), self.head_dim
        query, kv = self.num_heads * size, self.num_kv_heads * size

        def of_q_proj(half: int) -> list[tuple[str, int, range]]:
            starts = ((2 * head + half) * size for head in own.heads)
            return [("q_proj", 2 * query, range(start, start + size)) for start in starts]

        queries = of_q_proj(0) if self.output_gate else [("q_proj", query, own.query_features)]
        cached = "k" if self.keys_as_values else "kv"
        modules = [*queries, *((f"{name}_proj", kv, own.kv_features) for name in cached)]
        hidden, bias = self.hidden_size, self.qkv_bias
        fused = "qkv_proj" if self.fused_qkv else None
        found = {
            "qkv": column_parallel(prefix, hidden, modules, fused=fused, bias=bias),
            "output": row_parallel(
                f"{prefix}.o_proj", hidden, query, own.query_features, self.output_bias
            ),
        }
        if self.output_gate:
            found["gate"] = column_parallel(prefix, hidden, of_q_proj(1), bias=bias)
        return found

    def vectors(self, prefix: str, shard: Shard) -> dict[str, Vector]:
        prefix, own, norm = f"{prefix}.{self.module}", self.heads(shard), self.qk_norm
        found = {}
        if norm and norm.across_heads:
            sides = (
                ("q", self.num_heads, own.query_features),
                ("k", self.num_kv_heads, own.kv_features),
            )
            for name, count, run in sides:
                found[name] = Vector(
                    f"{prefix}.{name}_norm.weight", (count * self.head_dim,), (run,)
                )
        elif norm and norm.learnt:
            for name in "qk":
                found[name] = norm_weight(f"{prefix}.{name}_norm", self.head_dim, norm.unit_offset)
        if self.sinks:
            found["sinks"] = Vector(
                f"{prefix}.sinks", (self.num_heads,), (own.heads,), float32=True
            )
        return found

    def norm_spans(self, shard: Shard) -> list[NormSpan]:
        """Of a norm across heads: the queries and the keys among this rank's Q, K and V."""
        own, size = self.heads(shard), self.head_dim
        queries, keys = len(own.query_features), len(own.kv_features)
        repeated = size if own.layout.group_offset else 0  # an earlier rank counts that KV head
        return [
            NormSpan(0, 0, queries, self.num_heads * size),
            NormSpan(queries, queries + repeated, queries + keys, self.num_kv_heads * size),
        ]

    def activation_width(self, shard: Shard) -> int:
        own = self.heads(shard)
        return 4 * (len(own.query_features) + len(own.kv_features))

    def build(self, prefix: str, loader: Loader) -> AttentionModule:
        import torch

        from shardwell.kernels.arguments import AttentionOptions, HeadNorm

        kernels, shard, norm = loader.kernels, loader.shard, self.qk_norm
        projections = self.projections(prefix, shard)
        vectors = {name: loader.vector(each) for name, each in self.vectors(prefix, shard).items()}
        head_norm = whole_norm = None
        if norm and norm.across_heads:
            gain, split = torch.cat([vectors["q"], vectors["k"]]), shard.world_size > 1
            whole_norm = loader.parallel_norm(self.norm_spans(shard), gain, norm.eps, split)
        elif norm:
            ones = torch.ones(self.head_dim, dtype=kernels.activation_dtype, device=kernels.device)
            head_norm = HeadNorm(
                vectors.get("q", ones), vectors.get("k", ones), norm.eps, norm.values
            )
        return AttentionModule(
            kernels,
            qkv=loader.linear(projections["qkv"]),
            gate=loader.linear(projections["gate"]) if self.output_gate else None,
            output=loader.row_parallel(projections["output"]),
            heads=self.heads(shard).layout,
            rope=loader.rope(self.rope, self.interleaved_rope),
            head_norm=head_norm,
            whole_norm=whole_norm,
            options=AttentionOptions(
                self.window, self.chunked, self.scale, self.soft_cap, vectors.get("sinks")
            ),
        )


@dataclass(frozen=True)
class AttentionModule:
    kernels: AnyKernels
    qkv: Linear
    gate: Linear | None
    output: Linear
    heads: HeadLayout
    rope: Rope
    head_norm: HeadNorm | None
    whole_norm: ParallelNorm | None
    options: AttentionOptions

    def __call__(self, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        query = self.write_cache(x, batch, cache)
        mixed = self.kernels.attention(query, cache, batch, self.heads, self.options)
        if self.gate is not None:
            del query
            mixed = self.kernels.sigmoid_gate(mixed, self.gate(x, batch))
        return self.output(mixed, batch)  # [tokens, hidden]

    def write_cache(self, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        """Returns the queries."""
        qkv = self.qkv(x, batch)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        if self.whole_norm is not None:
            self.whole_norm(qkv)
        return self.kernels.rope_and_cache(qkv, cache, batch, self.heads, self.rope, self.head_norm)
