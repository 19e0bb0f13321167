"""Saying why a model does not fit, and what would."""

from collections.abc import Sequence
from dataclasses import replace

from shardwell.cluster.config import memory
from shardwell.cluster.config.memory import gib
from shardwell.core.resources import Gpu
from shardwell.workers.checkpoint.formats import int8
from shardwell.workers.config import RunnerConfig

_MOST_UTILIZATION_PERCENT = 97


def describe_need(config: RunnerConfig, world_size: int) -> str:
    need = memory.largest_need(config, world_size)
    cache = f"one request of {config.max_model_len:,} tokens"
    if config.kv_cache_memory_bytes:
        cache = "kv_cache_memory_bytes"
    return (
        f"{gib(need.weights)} weights + {gib(need.activations)} activations + "
        f"{gib(need.kv_cache)} KV cache ({cache}) = {gib(need.total)}"
    )


def gpu_problem(
    config: RunnerConfig, world_size: int, cards: Sequence[tuple[str, Gpu]], replicas: int
) -> str | None:
    """Why these (host, GPU) pairs, all that there will be, cannot hold every replica."""
    wanted = world_size * replicas
    if len(cards) < wanted:
        fix = "Lower tensor_parallel_size or replicas, or use a cluster."
        return (
            f"{replicas} replica(s) of {world_size} rank(s) need {wanted} GPU(s), but "
            f"{len(cards)} are visible here: {wanted - len(cards)} short. Check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES. {fix if cards else 'Or set `device: cpu`.'}"
        )
    usable = [memory.usable_bytes(config, gpu) for _, gpu in cards]
    if memory.fits(config, world_size, usable, replicas):
        return None
    return gpu_refusal(config, world_size, cards, replicas)


def cpu_problem(config: RunnerConfig, world_size: int, available: int, replicas: int) -> str | None:
    """Why one host with ``available`` bytes cannot hold every replica."""
    ranks = world_size * replicas
    usable = [available // ranks] * ranks
    if memory.fits(config, world_size, usable, replicas):
        return None
    options = _remedies(config, world_size, usable, replicas)
    return _with_options(
        f"The model does not fit. Each of {ranks} CPU rank(s) needs "
        f"{describe_need(config, world_size)}, and this machine has {gib(available)} available.",
        options,
    )


def _with_options(problem: str, options: list[str]) -> str:
    options = options or ["more memory, or a smaller model"]
    return "\n".join([problem, "What would fit:", *(f"  - {option}" for option in options)])


def gpu_refusal(
    config: RunnerConfig, world_size: int, cards: Sequence[tuple[str, Gpu]], replicas: int = 1
) -> str:
    """``cards`` are (host, GPU) pairs, of which too few have room."""
    lines = [
        f"The model does not fit. With tensor_parallel_size {world_size}, each of "
        f"{world_size * replicas} GPU(s) needs {describe_need(config, world_size)}."
    ]
    for host, gpu in cards:
        card = f"{host} {gpu}" if gpu.uuid else "each GPU"  # those that `plan` imagines are alike
        line = (
            f"  {card}: {gib(memory.usable_bytes(config, gpu))} usable, "
            f"{gib(gpu.free_bytes)} free of {gib(gpu.total_bytes)}"
        )
        holders = ", ".join(f"pid {each.pid} ({gib(each.used_bytes)})" for each in gpu.processes)
        lines.append(f"{line}; held by {holders}" if holders else line)
    options = _gpu_remedies(config, world_size, [gpu for _, gpu in cards], replicas)
    return _with_options("\n".join(dict.fromkeys(lines)), options)


def _gpu_remedies(
    config: RunnerConfig, world_size: int, gpus: Sequence[Gpu], replicas: int
) -> list[str]:
    def fits(changed: RunnerConfig, cards: Sequence[Gpu] = gpus) -> bool:
        usable = [memory.usable_bytes(changed, gpu) for gpu in cards]
        return memory.fits(changed, world_size, usable, replicas)

    found = []
    if any(gpu.processes for gpu in gpus) and fits(config, [memory.emptied(gpu) for gpu in gpus]):
        found.append("these GPUs, once the processes on them have ended")
    usable = [memory.usable_bytes(config, gpu) for gpu in gpus]
    best = max(memory.usable_bytes(config, memory.emptied(gpu)) for gpu in gpus)
    if size := memory.fewest_ranks(config, usable, replicas):
        found.append(f"another number of GPUs: tensor_parallel_size: {size}")
    else:
        for size in memory.group_sizes(config.joint_spec)[world_size:]:
            if memory.fits(config, size, [best] * size):
                found.append(f"more GPUs: {size} free ones of this size for each replica")
                break
    for hundredths in range(
        round(100 * config.gpu_memory_utilization) + 1, _MOST_UTILIZATION_PERCENT + 1
    ):
        if fits(replace(config, gpu_memory_utilization=hundredths / 100)):
            found.append(f"a larger share of each GPU: gpu_memory_utilization: {hundredths / 100}")
            break
    return found + _remedies(config, world_size, usable, replicas)


def _remedies(
    config: RunnerConfig, world_size: int, usable: Sequence[int], replicas: int
) -> list[str]:
    """Changes to the model's settings that make it fit devices with ``usable`` bytes each."""

    def fits(changed: RunnerConfig) -> bool:
        return memory.fits(changed, world_size, usable, replicas)

    found = []
    if config.kv_cache_memory_bytes:
        if fits(replace(config, kv_cache_memory_bytes=1)):
            found.append("a smaller KV cache: lower kv_cache_memory_bytes, or leave it out")
    elif length := memory.longest_context(config, world_size, usable, replicas):
        found.append(f"a shorter context: max_model_len: {length}")
    if config.kv_cache_dtype == "auto" and fits(replace(config, kv_cache_dtype="fp8")):
        found.append("an 8-bit KV cache: kv_cache_dtype: fp8")
    if config.spec.quantization is None:
        if fits(_quantised(config, 8)):
            found.append("8-bit weights: quantization: int8")
        if fits(_quantised(config, 4)):
            found.append("a quantised checkpoint: 4-bit GPTQ or AWQ")
    return found


def _quantised(config: RunnerConfig, bits: int) -> RunnerConfig:
    quantization = replace(int8.SPEC, bits=bits)  # which leaves the output head in 16 bits
    return replace(config, spec=replace(config.spec, quantization=quantization))
