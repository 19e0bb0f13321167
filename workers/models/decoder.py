"""The one decoder that every family runs, as one rank sees it.

A pass calls kernels and collectives only. Any other tensor arithmetic here would be left out when
the pass is captured and replayed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwell.kernels.interface import Batch, HeadNorm, Rope
from shardwell.kernels.shapes import HeadLayout
from shardwell.parallel.layers import (
    AnyKernels,
    ColumnParallelLinear,
    Linear,
    ParallelExperts,
    RowParallelLinear,
    VocabParallel,
)
from shardwell.parallel.plan import Shard
from shardwell.workers.checkpoint.source import Adapter
from shardwell.workers.models.family import MoeSpec
from shardwell.workers.models.lora import AdapterSet


@dataclass(frozen=True)
class Norm:
    kernels: AnyKernels
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> Tensor:
        """Add ``x`` to ``residual`` in place, and normalise the sum."""
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class Attention:
    kernels: AnyKernels
    qkv: ColumnParallelLinear
    output: RowParallelLinear
    heads: HeadLayout
    rope: Rope
    head_norm: HeadNorm | None
    window: int

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        qkv = self.qkv(x, batch)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        query = self.kernels.rope_and_cache(
            qkv, cache, batch, self.heads, self.rope, self.head_norm
        )
        mixed = self.kernels.attention(query, cache, batch, self.heads, self.window)
        return self.output(mixed, batch)  # [tokens, hidden]


@dataclass(frozen=True)
class Mlp:
    kernels: AnyKernels
    gate_up: ColumnParallelLinear
    down: RowParallelLinear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.kernels.silu_mul(self.gate_up(x, batch)), batch)


@dataclass(frozen=True)
class MixtureOfExperts:
    kernels: AnyKernels
    router: Linear  # whole on every rank, so that all choose the same experts
    experts: ParallelExperts
    spec: MoeSpec

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        scores = self.router(x, batch)  # [tokens, experts]
        return self.experts(x, *self.kernels.route(scores, self.spec.top_k, self.spec.renormalize))


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | MixtureOfExperts
    attention_output_norm: Norm | None
    mlp_output_norm: Norm | None

    def __call__(self, update: Tensor | None, residual: Tensor, batch: Batch, cache: Any) -> Tensor:
        """Returns an update to ``residual`` for the next norm to add, which saves a kernel."""
        norm = self.attention_norm
        x = norm(residual) if update is None else norm.of_sum(update, residual)
        x = self.attention(x, batch, cache)
        if self.attention_output_norm is not None:
            x = self.attention_output_norm(x)
        x = self.mlp(self.mlp_norm.of_sum(x, residual), batch)
        return x if self.mlp_output_norm is None else self.mlp_output_norm(x)


@dataclass(frozen=True)
class CausalLM:
    kernels: AnyKernels
    shards: tuple[Shard, ...]
    shard: Shard
    embedding: VocabParallel
    blocks: Sequence[Block]
    final_norm: Norm
    head: VocabParallel  # the embedding itself if they are tied
    adapters: AdapterSet
    unscaled_rope_offset: int  # added to a position to get its row in the unscaled table

    def allocate_caches(self, num_blocks: int) -> list[Any]:
        return [self.kernels.allocate_cache(num_blocks, self.shard.layout) for _ in self.blocks]

    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        """``[tokens, hidden]``, normalised and the same on every rank."""
        residual = self.embedding.embed(batch.token_ids)
        update = None
        for block, cache in zip(self.blocks, caches, strict=True):
            update = block(update, residual, batch, cache)
        assert update is not None
        return self.final_norm.of_sum(update, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        """``[rows, len(shard.vocab)]`` float32."""
        return self.head.logits(hidden)

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Replace the set that ``Batch.adapter_ids`` indexes. Captured passes become stale."""
        self.adapters.replace(adapters)
