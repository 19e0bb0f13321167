"""All that a runner is built from. Free of torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from shardwell.parallel.plan import Shard
from shardwell.workers.cache import CacheLayout
from shardwell.workers.checkpoint.source import AdapterRanks, Progress, Source
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import Attention, LayerSpec
from shardwell.workers.spec import ModelSpec

__all__ = ["DType", "Device", "DraftModel", "KvCacheDType", "Progress", "RunnerConfig"]

Device = Literal["cpu", "cuda"]
DType = Literal["bfloat16", "float16", "float32"]
KvCacheDType = Literal["auto", "fp8"]  # auto: the model's dtype


@dataclass(frozen=True)
class DraftModel:
    """A smaller model with the same tokens, sharded over the same ranks."""

    source: Source
    spec: ModelSpec
    weights: str = ""  # their fingerprint

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        """As the cache sees them. It may start late in a request, so no window frees a block."""
        return tuple(
            replace(layer, mixer=replace(layer.mixer, window=0))
            if isinstance(layer.mixer, Attention)
            else layer
            for layer in self.spec.layers
        )


@dataclass(frozen=True)
class RunnerConfig:
    source: Source
    spec: ModelSpec
    device: Device
    dtype: DType
    max_model_len: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None  # for each rank
    kv_cache_dtype: KvCacheDType = "auto"
    host_store_bytes: int | None = 0  # for a replica on each host; None goes by free memory
    enforce_eager: bool = False
    dummy_weights: bool = False
    seed: int = 0  # of dummy weights
    rope_when_needed: bool = False  # keep an unscaled table beside the scaled one
    num_token_ids: int | None = None  # ids from here up are unknown to the tokenizer
    unused_token_ids: tuple[int, ...] = ()  # and so are these, below that
    reference_kernels: bool = False
    draft: DraftModel | Mtp | None = None
    # For the memory plan alone: a runner is handed its adapters later.
    adapter_ranks: tuple[AdapterRanks, ...] = field(default=(), compare=False, repr=False)

    @property
    def cache_dtype(self) -> str:
        return self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    @property
    def mtp(self) -> Mtp | None:
        return self.draft if isinstance(self.draft, Mtp) else None

    @property
    def draft_model(self) -> DraftModel | None:
        return self.draft if isinstance(self.draft, DraftModel) else None

    @cached_property
    def joint_spec(self) -> ModelSpec:
        """The model with any draft's layers after its own: all that shares the ranks and blocks."""
        layers = self.draft.layers if self.draft else ()
        return replace(self.spec, layers=self.spec.layers + layers) if layers else self.spec

    def weight_bytes(self, shard: Shard) -> int:
        """With any draft's, and without adapters."""
        return self.spec.weight_bytes(shard, self.dtype, self.device) + self.draft_bytes(shard)

    def draft_bytes(self, shard: Shard) -> int:
        if self.mtp:
            declared = self.mtp.projections(shard), self.mtp.vectors(shard)
            return self.spec.declared_bytes(*declared, self.dtype, self.device)
        if self.draft_model:
            spec = self.draft_model.spec
            own = spec.shards(shard.world_size)[shard.rank]
            return spec.weight_bytes(own, self.dtype, self.device)
        return 0

    def page_bytes(self, shard: Shard) -> int:
        return self.joint_spec.page_bytes(shard, self.cache_dtype)

    def cache_layout(self, world_size: int) -> CacheLayout:
        length, budget = self.max_model_len, self.max_num_batched_tokens
        return self.joint_spec.cache_layout(world_size, self.cache_dtype, length, budget)
