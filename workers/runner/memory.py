"""How much memory the KV cache may take."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from shardwell.kernels.shapes import BLOCK_SIZE
from shardwell.workers.config import RunnerConfig
from shardwell.workers.errors import ConfigError

MIB = 1 << 20
GIB = 1 << 30

#: By default a CPU replica's cache takes no more than this, nor this share of the free memory.
CPU_CACHE_BYTES = 4 * GIB
CPU_CACHE_SHARE = 0.25

#: 16 million tokens. A small model on a large card could hold more than is worth keeping track of.
MAX_BLOCKS = 1 << 20

_CONTEXT_BYTES = 512 * MIB  # CUDA's own, which is taken before anything can be measured
_MAX_LIBRARY_BYTES = 4 * GIB  # any more growth outside torch must be another process's
_GRAPH_BYTES = 8 * MIB  # the driver's memory for one graph
_SLACK_BYTES = 384 * MIB  # fragmentation, and kernels that load later


@dataclass(frozen=True)
class GpuMemory:
    """One card, in bytes, with the weights loaded, the group formed and no KV cache."""

    total: int
    free: int
    own: int  # this process's: tensors, CUDA's context, NCCL's buffers
    step_peak: int  # what the largest step needs on top
    graphs: int  # what captured passes will hold

    def cache_bytes(self, utilization: float) -> int:
        allowed = min(int(self.total * utilization) - self.own, self.free)
        return allowed - self.step_peak - self.graphs - _SLACK_BYTES


class GpuMeter:
    """Made before the weights load, to tell this process's memory from its neighbours'."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._foreign = self._outside_torch()

    def peak(self, work: Callable[[], object]) -> int:
        """The most memory that ``work`` took and then gave back."""
        self._settle()
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        peak = torch.cuda.max_memory_reserved(self._device)
        self._settle()
        return peak - torch.cuda.memory_reserved(self._device)

    def read(self, step_peak: int, decode_peak: int, graphs: int, cache: int) -> GpuMemory:
        """``cache`` is what the present KV cache takes, which a new one could use."""
        libraries = min(max(self._outside_torch() - self._foreign, 0), _MAX_LIBRARY_BYTES)
        free, total = torch.cuda.mem_get_info(self._device)
        own = torch.cuda.memory_reserved(self._device) + libraries + _CONTEXT_BYTES
        captured = 2 * decode_peak + graphs * _GRAPH_BYTES if graphs else 0
        return GpuMemory(total, free + cache, own - cache, step_peak, captured)

    def _settle(self) -> None:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()

    def _outside_torch(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)


def available_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Free memory, within a container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int((cgroup / name).read_text())
            available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def cpu_blocks(config: RunnerConfig, block_bytes: int, world_size: int, available: int) -> int:
    """The default for a CPU rank. Pages count only once they are written to."""
    one_request = -(-config.max_model_len // BLOCK_SIZE)
    share = min(CPU_CACHE_BYTES, int(available * CPU_CACHE_SHARE)) // world_size
    useful = min(share // block_bytes, config.max_num_seqs * one_request, MAX_BLOCKS)
    return max(useful, one_request) + 1


def requested_blocks(cache_bytes: int, block_bytes: int) -> int:
    if cache_bytes < 2 * block_bytes:
        raise ConfigError(
            f"kv_cache_memory_bytes is {cache_bytes:,}, but the smallest KV cache for this model "
            f"takes {2 * block_bytes:,} bytes on each rank. Raise it, or leave it unset."
        )
    return min(cache_bytes // block_bytes, MAX_BLOCKS)


def gpu_blocks(memory: GpuMemory, utilization: float, block_bytes: int) -> int:
    blocks = memory.cache_bytes(utilization) // block_bytes
    if blocks < 2:
        raise ConfigError(
            f"No GPU memory is left for the KV cache. Of {memory.total / GIB:.1f} GiB, "
            f"gpu_memory_utilization allows {memory.total * utilization / GIB:.1f} and "
            f"{memory.free / GIB:.1f} are free; the model takes {memory.own / GIB:.1f} and its "
            f"steps {(memory.step_peak + memory.graphs) / GIB:.1f} more. Use more GPUs or a "
            "quantised checkpoint, raise gpu_memory_utilization, or lower max_num_batched_tokens."
        )
    return min(blocks, MAX_BLOCKS)
