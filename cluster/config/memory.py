"""Whether devices have what the memory model says that each rank needs. Pure."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardwell.core.errors import ConfigError
from shardwell.core.resources import Gpu
from shardwell.workers.config import RunnerConfig
from shardwell.workers.memory import GIB, MAX_BLOCKS, RankMemory, plan_rank
from shardwell.workers.spec import ModelSpec

_CONTEXT_STEP = 256  # tokens; no shorter context is of use

_GPU_STORE_SHARE = 0.5
_CPU_STORE_SHARE = 0.25  # the ranks' own caches take as much again
_CPU_STORE_BYTES = 8 << 30


def needs(config: RunnerConfig, world_size: int) -> tuple[RankMemory, ...]:
    """Every rank's need. Raises ``ConfigError`` if the model does not split so many ways."""
    return tuple(plan_rank(config, shard, world_size) for shard in config.spec.shards(world_size))


def largest_need(config: RunnerConfig, world_size: int) -> RankMemory:
    """What every device of a group must hold, since a recovery may give it any rank."""
    return max(needs(config, world_size), key=lambda need: need.total)


def usable_bytes(config: RunnerConfig, gpu: Gpu) -> int:
    """What a rank may take of a card. A fixed KV size replaces the utilisation limit."""
    if config.kv_cache_memory_bytes:
        return gpu.free_bytes
    return min(gpu.free_bytes, int(gpu.total_bytes * config.gpu_memory_utilization))


def emptied(gpu: Gpu, pids: Collection[int] | None = None) -> Gpu:
    """The card as it will be once these processes, or all, have gone."""
    if pids is None:
        return replace(gpu, free_bytes=gpu.total_bytes, processes=())
    freed = sum(process.used_bytes for process in gpu.processes if process.pid in pids)
    others = tuple(process for process in gpu.processes if process.pid not in pids)
    return replace(gpu, free_bytes=min(gpu.total_bytes, gpu.free_bytes + freed), processes=others)


def kv_tokens(config: RunnerConfig, need: RankMemory, usable: int) -> int:
    """Tokens that a rank's KV cache can hold on a device with ``usable`` bytes."""
    room = config.kv_cache_memory_bytes or usable - need.weights - need.activations
    return need.layout.tokens(min(room // need.block_bytes, MAX_BLOCKS), config.max_model_len)


def store_budget(
    config: RunnerConfig, world_size: int, replicas: int, available: int, host_gpus: int
) -> int:
    """What one replica's host store may take of a host that has ``available`` bytes free."""
    if config.host_store_bytes is not None:
        return config.host_store_bytes
    if config.device == "cuda":  # of a shared host, no more than its share of the cards
        return int(available * _GPU_STORE_SHARE * world_size / max(host_gpus, world_size))
    left = available // replicas - sum(need.total for need in needs(config, world_size))
    return min(max(int(left * _CPU_STORE_SHARE), 0), _CPU_STORE_BYTES)


def group_sizes(spec: ModelSpec) -> range:
    """The sizes that the model splits into."""
    for size in range(spec.num_heads, 1, -1):
        try:
            spec.shards(size)
        except ConfigError:
            continue
        return range(1, size + 1)
    return range(1, 2)


def fits(config: RunnerConfig, world_size: int, usable: Sequence[int], replicas: int = 1) -> bool:
    """Whether enough of the devices, which have ``usable`` bytes each, can hold a rank."""
    shards, wanted = config.spec.shards(world_size), world_size * replicas
    if len(usable) < wanted:
        return False
    room = sorted(usable)[-wanted]
    # One rank at a time, because a refusal tries every size and most fail on their first.
    return all(plan_rank(config, shard, world_size).total <= room for shard in shards)


def fewest_ranks(config: RunnerConfig, usable: Sequence[int], replicas: int = 1) -> int | None:
    """The smallest group that fits these devices, if any does."""
    sizes = group_sizes(config.joint_spec)[: len(usable) // replicas]
    return next((size for size in sizes if fits(config, size, usable, replicas)), None)


def longest_context(
    config: RunnerConfig, world_size: int, usable: Sequence[int], replicas: int
) -> int | None:
    """Up to its own ``max_model_len``, the longest of which one request fits. None if none does."""

    def too_long(length: int) -> bool:
        shorter = replace(config, max_model_len=length)
        if not fits(shorter, world_size, usable, replicas):
            return True
        fixed = needs(shorter, world_size) if config.kv_cache_memory_bytes else ()
        return any(kv_tokens(shorter, need, 0) < length for need in fixed)

    lengths = [*range(_CONTEXT_STEP, config.max_model_len, _CONTEXT_STEP), config.max_model_len]
    fitting = bisect.bisect(lengths, False, key=too_long)
    return lengths[fitting - 1] if fitting else None


def gib(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"
