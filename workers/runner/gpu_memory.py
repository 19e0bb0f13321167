"""Keeps a GPU rank within ``gpu_memory_utilization``, and finds what that leaves for the cache.

torch's allocator is capped at the limit less all that the process holds outside it. Steps take
their tensors from one segment, the workspace, which is whole again after each of them. Otherwise
prompts of varied length would leave segments of every size, and fill the card.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwell.core import nvml
from shardwell.core.errors import ConfigError
from shardwell.workers import memory
from shardwell.workers.config import RunnerConfig
from shardwell.workers.memory import GIB, MIB, RankMemory

_LATE_BYTES = 64 * MIB  # kept free for kernels that CUDA loads at their first use
_BARE_CONTEXT_BYTES = 512 * MIB  # CUDA takes it before anything can be measured
_MAX_LIBRARY_BYTES = 2 * GIB  # any more growth outside torch must be another process's


class GpuMemory:
    """Of the current device. Made before the weights load, so that the limit holds for them."""

    def __init__(self, config: RunnerConfig, planned: RankMemory) -> None:
        self._config = config
        self._planned = planned
        self._workspace = planned.workspace
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        self._uuid = f"GPU-{card.uuid}"
        self._cuda_total: int = card.total_memory  # without what the driver keeps for itself
        self._baseline: int | None = None
        self._growth = 0
        usage = nvml.card_usage(self._uuid)
        self._total = usage.total if usage else self._cuda_total
        self._limit = int(self._total * config.gpu_memory_utilization)
        self._cap = self._cuda_total
        self.enforce_limit()

    def count_growth(self, counting: bool) -> None:
        """Where the driver hides this process, what the card gains meanwhile is put down to it.

        That must stop before the cache is sized or allocated, or a neighbour could lower the cap
        below what has been handed out.
        """
        self._baseline = self._used_outside_torch() if counting else None

    def enforce_limit(self) -> None:
        """Call whenever memory outside torch may have grown. A fixed cache size lifts the limit."""
        if self._config.kv_cache_memory_bytes is None:
            runtime = max(self._planned.runtime, self._runtime_bytes() + _LATE_BYTES)
            self._cap = max(self._limit - runtime, 0)
        torch.cuda.set_per_process_memory_fraction(min(self._cap / self._cuda_total, 1.0))

    def reserve_workspace(self) -> None:
        """Leave one free segment in torch's cache. No step may be in flight."""
        _empty_cache()
        self.enforce_limit()
        room = min(self._cap - torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0])
        size = min(self._workspace, room - memory.SMALL_TENSOR_BYTES // 2)
        torch.empty(max(size, 0), dtype=torch.uint8, device="cuda")

    @contextmanager
    def measuring_step(self) -> Iterator[None]:
        """Enlarge the workspace if the steps in this block need more than was planned."""
        torch.cuda.reset_peak_memory_stats()
        yield
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        self._workspace = max(
            self._workspace, int(peak * memory.FRAGMENTATION) + memory.SPARE_ADAPTER_BYTES
        )

    def kv_blocks(self) -> int:
        """How many blocks fit beside the workspace and all that this process holds now."""
        _empty_cache()
        self.enforce_limit()
        held, (free, _) = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()
        room = min(self._cap - held, free - _LATE_BYTES)
        rounding = self._config.joint_spec.num_layers * memory.SEGMENT_BYTES
        room -= self._workspace + memory.SMALL_TENSOR_BYTES + rounding
        blocks = room // self._planned.block_bytes
        if blocks <= self._planned.layout.request_blocks(1):
            raise ConfigError(
                f"No GPU memory is left for the KV cache. Of {self._total / GIB:.1f} GiB, "
                f"gpu_memory_utilization allows {self._limit / GIB:.1f} and {free / GIB:.1f} are "
                f"free; the model takes {(self._limit - self._cap + held) / GIB:.1f} and its steps "
                f"{self._workspace / GIB:.1f} more. Use more GPUs or a quantised checkpoint, raise "
                "gpu_memory_utilization, or lower max_num_batched_tokens."
            )
        self.count_growth(False)
        return min(blocks, memory.MAX_BLOCKS)

    def _runtime_bytes(self) -> int:
        """What this process holds outside torch."""
        usage, reserved = nvml.card_usage(self._uuid), torch.cuda.memory_reserved()
        if usage and usage.own and usage.own > reserved:
            return usage.own - reserved
        if self._baseline is not None:
            self._growth = self._used_outside_torch() - self._baseline
        return _BARE_CONTEXT_BYTES + min(max(self._growth, 0), _MAX_LIBRARY_BYTES)

    @staticmethod
    def _used_outside_torch() -> int:
        """By any process."""
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()


def _empty_cache() -> None:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
