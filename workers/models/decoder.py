"""The one decoder that every family runs, as one rank sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwell.kernels.arguments import Batch
from shardwell.kernels.cache import KvCache
from shardwell.kernels.shapes import HeadLayout
from shardwell.parallel.layers import AnyKernels, RowAdapters, VocabParallel
from shardwell.parallel.plan import Shard
from shardwell.workers.cache import CacheLayout
from shardwell.workers.checkpoint.source import Adapter
from shardwell.workers.models.family import Scales
from shardwell.workers.models.lora import AdapterSet
from shardwell.workers.models.mtp import MtpModule
from shardwell.workers.models.parts.layer import DecoderLayer
from shardwell.workers.models.parts.norms import NormModule


@dataclass(frozen=True)
class LayerCache:
    """How a layer reads its pages."""

    heads: HeadLayout
    dtype: torch.dtype
    scales: tuple[float, float] = (1.0, 1.0)  # of the keys and of the values, if they are FP8

    def over(self, pages: Tensor, lane: int) -> KvCache:
        offset = lane * self.heads.block_elements * self.dtype.itemsize
        return KvCache.over(pages[:, offset:], self.heads, self.dtype, self.scales)


@dataclass(frozen=True)
class Caches:
    pages: Tensor = field(default_factory=lambda: torch.empty(0, 0, 0))  # [depth, blocks, bytes]
    layers: Sequence[KvCache | None] = ()  # each layer's view of it


@dataclass(frozen=True)
class CausalLM:
    kernels: AnyKernels
    shards: tuple[Shard, ...]
    shard: Shard
    embedding: VocabParallel
    embedding_scale: float
    layers: Sequence[DecoderLayer]
    final_norm: NormModule
    head: VocabParallel  # the embedding itself if they are tied
    scales: Scales
    adapters: AdapterSet
    cache_layout: CacheLayout
    page_bytes: int
    layer_caches: Sequence[LayerCache]  # its own layers', and then its draft's
    unscaled_rope_offset: int  # added to a position to get its row in the unscaled table
    first_layer: int = 0  # a draft model's layers follow its model's in the cache
    draft: "CausalLM | MtpModule | None" = None

    def allocate_caches(self, num_blocks: int) -> Caches:
        layout = self.cache_layout
        pages = self.kernels.allocate_pages(layout.depth * num_blocks, self.page_bytes)
        pages = pages.unflatten(0, (layout.depth, num_blocks))
        homes = zip(self.layer_caches, layout.homes, strict=True)
        return Caches(pages, [at and cache.over(pages[at.tensor], at.lane) for cache, at in homes])

    def forward(self, batches: Sequence[Batch], caches: Caches, cache_only: bool = False) -> Tensor:
        """``[tokens, hidden]``, normalised and the same on every rank.

        There is a batch for each cache group, and they differ only in their blocks. With
        ``cache_only`` the last layer just fills its cache, and the result is that layer's input.
        """
        residual = self.embedding.embed(batches[0], self.embedding_scale)
        update = None
        for index, layer in enumerate(self.layers, self.first_layer):
            home, cache = self.cache_layout.homes[index], caches.layers[index]
            batch = batches[home.group if home else 0]
            if cache_only and layer is self.layers[-1]:
                return layer.write_cache(update, residual, batch, cache)
            update = layer(update, residual, batch, cache)
        return self.final_norm.of_sum(update, residual)

    def logits(self, hidden: Tensor, adapters: RowAdapters | None = None) -> Tensor:
        """``[rows, len(shard.vocab)]`` float32."""
        logits = self.head.logits(hidden, adapters)
        self.kernels.finish_logits(logits, self.scales.logits, self.scales.logit_soft_cap)
        return logits

    def set_adapters(self, adapters: Sequence[Adapter]) -> None:
        """Replace the set that ``Batch.adapter_ids`` indexes. Captured passes become stale."""
        self.adapters.replace(adapters)
