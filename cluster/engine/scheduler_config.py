"""The limits that a scheduler works within."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardwell.cluster.engine.speculation import Speculation
from shardwell.workers.cache import CacheLayout
from shardwell.workers.config import RunnerConfig
from shardwell.workers.pooling.spec import PoolingSpec


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int  # PADDING_BLOCK included
    max_model_len: int
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    prefix_caching: bool = True
    unscaled_window: int = 0  # a request uses the unscaled RoPE table while it fits in this
    speculation: Speculation | None = None
    cache: CacheLayout = field(default_factory=CacheLayout)
    pooling: PoolingSpec | None = None

    @classmethod
    def of(
        cls, runner: RunnerConfig, world_size: int, num_blocks: int | None, **fields: Any
    ) -> "SchedulerConfig":
        """Until the cache is measured, requests queue as if it held one of any length."""
        cache = runner.cache_layout(world_size)
        return cls(
            num_blocks=num_blocks or cache.request_blocks(runner.max_model_len) + 1,
            cache=cache,
            pooling=runner.spec.pooling,
            max_model_len=runner.max_model_len,
            max_num_seqs=runner.max_num_seqs,
            max_num_batched_tokens=runner.max_num_batched_tokens,
            unscaled_window=runner.spec.rope.original_window if runner.rope_when_needed else 0,
            **fields,
        )

    @property
    def can_skip_tokens(self) -> bool:
        return not (self.pooling and self.pooling.never_skips_tokens)

    @property
    def reuses_prefixes(self) -> bool:
        return self.prefix_caching and self.can_skip_tokens

    @property
    def cache_tokens(self) -> int:
        """What the cache holds, as ``plan`` counts it."""
        return self.cache.tokens(self.num_blocks, self.max_model_len)

    @cached_property
    def max_len(self) -> int:
        """The longest sequence that both the model and the cache can hold."""
        return self.cache.longest(self.num_blocks, self.max_model_len)
