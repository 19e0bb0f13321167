"""What each rank needs, and whether a device has it. Pure arithmetic over the shard plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shardwell.cluster.placement.resources import Gpu
from shardwell.kernels.shapes import BLOCK_SIZE
from shardwell.parallel.plan import Shard
from shardwell.workers.config import RunnerConfig
from shardwell.workers.errors import ConfigError
from shardwell.workers.spec import ModelSpec

GIB = 2**30

_GPU_RUNTIME_BYTES = GIB  # CUDA's context, cuBLAS, graphs and fragmentation
_NCCL_BYTES = GIB // 4
_LOGIT_COPIES = 3  # gathered, processed, and the sampler's scratch


@dataclass(frozen=True)
class Need:
    """One rank's memory, in bytes."""

    shard: Shard
    weights: int
    activations: int  # of the largest step, with the device's runtime
    kv_cache: int  # for one full-length request, or the fixed size if there is one
    kv_per_token: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.kv_cache


def needs(config: RunnerConfig, world_size: int) -> tuple[Need, ...]:
    """Every rank's need. Raises ``ConfigError`` if the model does not split so many ways."""
    return tuple(_need(config, shard, world_size) for shard in config.spec.shards(world_size))


def largest_need(config: RunnerConfig, world_size: int) -> Need:
    """What every device of a group must hold, since a recovery may give it any rank."""
    return max(needs(config, world_size), key=lambda need: need.total)


def _need(config: RunnerConfig, shard: Shard, world_size: int) -> Need:
    spec = config.spec
    per_token = spec.kv_bytes_per_token(shard, config.dtype)
    one_request = (_blocks(config.max_model_len) + 1) * BLOCK_SIZE * per_token  # and the padding
    tables = (1 + config.rope_when_needed) * config.max_model_len * spec.rope.rotary_dim * 4
    return Need(
        shard=shard,
        weights=spec.weight_bytes(shard, config.dtype) + tables,
        activations=_activation_bytes(config, shard, world_size),
        kv_cache=config.kv_cache_memory_bytes or one_request,
        kv_per_token=per_token,
    )


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _activation_bytes(config: RunnerConfig, shard: Shard, world_size: int) -> int:
    spec, on_gpu = config.spec, config.device == "cuda"
    mlp = 3 * len(shard.mlp)
    if moe := spec.anatomy.moe:
        mlp = max(mlp, moe.top_k * (3 * len(shard.expert) + spec.hidden_size))
    width = 4 * spec.hidden_size + 2 * len(shard.query_features) + 2 * len(shard.kv_features) + mlp
    element = 2 if on_gpu and config.dtype != "float32" else 4
    step = config.max_num_batched_tokens * width * element
    step += config.max_num_seqs * spec.vocab_size * 4 * _LOGIT_COPIES
    return step + (_GPU_RUNTIME_BYTES + _NCCL_BYTES * (world_size > 1) if on_gpu else 0)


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


def kv_tokens(config: RunnerConfig, need: Need, usable: int) -> int:
    """Tokens that a rank's KV cache can hold on a device with ``usable`` bytes."""
    room = config.kv_cache_memory_bytes or usable - need.weights - need.activations
    return max(0, room // (need.kv_per_token * BLOCK_SIZE) - 1) * BLOCK_SIZE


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
    return all(_need(config, shard, world_size).total <= room for shard in shards)


def fewest_ranks(config: RunnerConfig, usable: Sequence[int], replicas: int = 1) -> int | None:
    """The smallest group that fits these devices, if any does."""
    sizes = group_sizes(config.spec)[: len(usable) // replicas]
    return next((size for size in sizes if fits(config, size, usable, replicas)), None)


def gib(count: int) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"
