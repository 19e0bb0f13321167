"""Multi-head latent attention: all heads' keys and values are made from one small cached vector.

They are never formed. The matrix that would make a head's keys is applied to its query, and the
one for its values to what attention gives, so that attention runs on the cached vectors alone.
Ranks split the heads, and each keeps the whole cache.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from shardwell.kernels.shapes import HeadLayout
from shardwell.parallel.plan import HeadShard, Shard
from shardwell.workers.cache import CacheSpec, FullCache
from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.parts.norms import NormModule
from shardwell.workers.models.parts.part import (
    Loader,
    Projection,
    Vector,
    column_parallel,
    replicated,
    row_parallel,
    scaled,
)
from shardwell.workers.models.rope_spec import RopeSpec, read_rope

if TYPE_CHECKING:
    from torch import Tensor

    from shardwell.kernels.arguments import AttentionOptions, Batch, Rope
    from shardwell.kernels.cache import KvCache
    from shardwell.parallel.layers import AnyKernels, Linear

#: Of the two latent vectors' norms, whatever ``rms_norm_eps`` is.
NORM_EPS = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    hidden_size: int
    num_heads: int
    query_rank: int  # 0 if queries are projected in one step
    kv_rank: int
    plain_dim: int  # the features of a query or key head that are not rotated
    value_dim: int
    rope: RopeSpec
    interleaved_rope: bool
    bias: bool

    window: ClassVar[int] = 0
    module: ClassVar[str] = "self_attn"

    @classmethod
    def read(cls, config: JsonConfig, rope_scaling: Mapping[str, Any] | None) -> LatentAttention:
        return cls(
            hidden_size=config.count("hidden_size"),
            num_heads=config.count("num_attention_heads"),
            query_rank=config.count("q_lora_rank", 0, least=0),
            kv_rank=config.count("kv_lora_rank"),
            plain_dim=config.count("qk_nope_head_dim"),
            value_dim=config.count("v_head_dim"),
            rope=read_rope(config, config.count("qk_rope_head_dim"), rope_scaling, trained=True),
            interleaved_rope=config.flag("rope_interleave", True),
            bias=config.flag("attention_bias"),
        )

    @property
    def head_dim(self) -> int:
        """As attention sees it: the cached vector."""
        return self.kv_rank + self.rope.rotary_dim

    @property
    def scale(self) -> float:
        return float(self._query_dim**-0.5 * self.rope.score_factor)

    @property
    def max_ranks(self) -> int:
        return self.num_heads

    def heads(self, shard: Shard) -> HeadShard:
        own = shard.split_heads(self.num_heads, 1, self.head_dim)
        return replace(own, layout=replace(own.layout, latent=self.kv_rank))

    def cache(self, shard: Shard, block_bytes: int) -> CacheSpec:
        return FullCache()

    def projections(self, prefix: str, shard: Shard) -> dict[str, Projection]:
        prefix, heads, hidden = f"{prefix}.self_attn", self.heads(shard).heads, self.hidden_size
        stride = self.plain_dim + self.value_dim

        def of_kv_b_proj(offset: int, size: int) -> Projection:
            runs = (scaled(range(size), 1, head * stride + offset) for head in heads)
            modules = [("kv_b_proj", self.num_heads * stride, run) for run in runs]
            return replace(
                column_parallel(prefix, self.kv_rank, modules), adaptable=False, dense=True
            )

        name, size = "q_b_proj" if self.query_rank else "q_proj", self._query_dim
        queries = name, self.num_heads * size, scaled(heads, size)
        values = self.num_heads * self.value_dim, scaled(heads, self.value_dim)
        found = {
            "query": column_parallel(prefix, self.query_rank or hidden, [queries]),
            "latent": replicated(f"{prefix}.kv_a_proj_with_mqa", hidden, self.head_dim, self.bias),
            "key_up": of_kv_b_proj(0, self.plain_dim),
            "value_up": of_kv_b_proj(self.plain_dim, self.value_dim),
            "output": row_parallel(f"{prefix}.o_proj", hidden, *values, self.bias),
        }
        if self.query_rank:
            found["query_down"] = replicated(
                f"{prefix}.q_a_proj", hidden, self.query_rank, self.bias
            )
        return found

    def vectors(self, prefix: str, shard: Shard) -> dict[str, Vector]:
        return {
            name: Vector(f"{prefix}.self_attn.{name}_a_layernorm.weight", (rank,))
            for name, rank in (("q", self.query_rank), ("kv", self.kv_rank))
            if rank
        }

    def activation_width(self, shard: Shard) -> int:
        per_head = self._query_dim + 3 * self.head_dim
        return len(self.heads(shard).heads) * per_head + 2 * self.query_rank + self.head_dim

    def build(self, prefix: str, loader: Loader) -> LatentAttentionModule:
        from shardwell.kernels.arguments import AttentionOptions

        projections = self.projections(prefix, loader.shard)
        vectors = self.vectors(prefix, loader.shard)
        query_down = None
        if self.query_rank:
            norm = NormModule(loader.kernels, loader.vector(vectors["q"]), NORM_EPS)
            query_down = loader.linear(projections["query_down"]), norm
        return LatentAttentionModule(
            loader.kernels,
            query_down=query_down,
            query=loader.linear(projections["query"]),
            latent=loader.linear(projections["latent"]),
            latent_gain=loader.vector(vectors["kv"]),
            key_up=loader.by_head(projections["key_up"], transposed=True),
            value_up=loader.by_head(projections["value_up"], transposed=False),
            output=loader.row_parallel(projections["output"]),
            heads=self.heads(loader.shard).layout,
            rope=loader.rope(self.rope, self.interleaved_rope),
            options=AttentionOptions(scale=self.scale),
        )

    @property
    def _query_dim(self) -> int:
        return self.plain_dim + self.rope.rotary_dim


@dataclass(frozen=True)
class LatentAttentionModule:
    kernels: AnyKernels
    query_down: tuple[Linear, NormModule] | None
    query: Linear
    latent: Linear
    latent_gain: Tensor
    key_up: Any  # for each head, [kv_rank, plain_dim]
    value_up: Any  # for each head, [value_dim, kv_rank]
    output: Linear
    heads: HeadLayout
    rope: Rope
    options: AttentionOptions

    def __call__(self, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        query = self.write_cache(x, batch, cache)
        mixed = self.kernels.attention(query, cache, batch, self.heads, self.options)
        return self.output(self.kernels.linear_by_head(mixed, self.value_up), batch)

    def write_cache(self, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        """Returns the queries, with the keys' projection absorbed."""
        kernels, heads = self.kernels, self.heads
        latent = self.latent(x, batch)  # [tokens, kv_rank + rotated]
        if self.query_down is not None:
            down, norm = self.query_down
            x = norm(down(x, batch))
        query = self.query(x, batch)  # [tokens, heads * (plain_dim + rotated)]
        absorbed = kernels.linear_by_head(query, self.key_up)  # [tokens, heads * kv_rank]
        return kernels.cache_latent(
            query, absorbed, latent, cache, batch, heads, self.rope, self.latent_gain, NORM_EPS
        )
