"""What the settings leave open: dtype, context length, step size and the number of ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from shardwell.cluster.config import memory
from shardwell.cluster.config.draft import check_ranks, find_draft
from shardwell.cluster.config.settings import Settings
from shardwell.core.errors import ConfigError
from shardwell.core.resources import Gpu
from shardwell.workers.checkpoint.source import Adapter, Source
from shardwell.workers.config import Device, DType, KvCacheDType, RunnerConfig
from shardwell.workers.models.overrides import Overrides
from shardwell.workers.pooling.spec import PoolingOptions
from shardwell.workers.spec import ModelSpec, RopeSpec, read_spec

#: A CPU's steps are short, so that streams keep flowing beside a long prefill.
_TOKEN_BUDGET = {"cuda": 8192, "cpu": 512}

BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Choices:
    runner: RunnerConfig
    tensor_parallel_size: int
    notices: tuple[str, ...]


def model_spec(settings: Settings, folder: Path) -> ModelSpec:
    return read_spec(
        folder,
        rope_scaling=settings.rope_scaling,
        quantization=settings.quantization,
        hf_overrides=settings.hf_overrides,
        pooling=_pooling_options(settings),
    )


def _pooling_options(settings: Settings) -> PoolingOptions:
    pooler = settings.pooler_config
    return PoolingOptions(
        pools=None if settings.runner == "auto" else settings.runner == "pooling",
        task=None if settings.convert == "auto" else settings.convert,
        mode=pooler.pooling_type if pooler else None,
        use_activation=pooler.use_activation if pooler else None,
    )


def choose(
    settings: Settings,
    source: Source,
    spec: ModelSpec,
    adapters: Sequence[Adapter],
    device: Device,
    gpus: Sequence[Gpu],
    host_bytes: int | None = None,
) -> Choices:
    """``gpus`` are those that it may use, and ``host_bytes`` what CPU ranks have between them."""
    has_bfloat16 = all(gpu.capability >= BFLOAT16_CAPABILITY for gpu in gpus)
    notices: list[str] = []
    if spec.unknown_keys:
        notices.append(
            f"config.json has keys that Shardwell ignores: {', '.join(spec.unknown_keys)}. "
            "If they change the model's maths, its answers will be wrong."
        )
    if spec.pooling_notice:
        notices.append(spec.pooling_notice)
    pooling = spec.pooling
    if pooling and pooling.by_token and not (pooling.format.templated or settings.chat_template):
        notices.append(
            "A query and a document are joined as they are. Unless clients write the prompt that "
            "this reranker was trained on, set chat_template."
        )
    budget = settings.max_num_batched_tokens or max(_TOKEN_BUDGET[device], settings.max_num_seqs)
    if budget < settings.max_num_seqs and "max_num_seqs" in settings.model_fields_set:
        notices.append(
            f"max_num_batched_tokens lets only {budget} requests run at once, not "
            f"{settings.max_num_seqs}."
        )
    dtype = _dtype(settings.dtype, spec, device, has_bfloat16, notices)
    runner = RunnerConfig(
        source=source,
        spec=spec,
        device=device,
        dtype=dtype,
        max_model_len=_length(_wanted_length(settings), spec.rope),
        max_num_seqs=min(settings.max_num_seqs, budget),
        max_num_batched_tokens=budget,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        kv_cache_memory_bytes=settings.kv_cache_memory_bytes,
        kv_cache_dtype=_kv_cache_dtype(settings.kv_cache_dtype, dtype, notices),
        host_store_bytes=settings.host_store_bytes,
        enforce_eager=settings.enforce_eager or not spec.generates,  # it would never decode
        dummy_weights=settings.load_format == "dummy",
        seed=settings.seed,
        rope_when_needed=_when_needed(settings, spec.rope, notices),
        draft=find_draft(settings, source, spec),
        adapter_ranks=tuple(adapter.ranks for adapter in adapters),
    )
    size = _group_size(settings, runner, gpus)
    spec.shards(size)  # refuses too many ranks
    if runner.draft_model:
        check_ranks(runner.draft_model, size)
    needs = memory.needs(runner, size)
    if settings.max_model_len == "auto":
        runner = _shortened(runner, size, settings.replicas, gpus, host_bytes, notices)
        needs = memory.needs(runner, size)
    if runner.kv_cache_memory_bytes:
        tokens = min(memory.kv_tokens(runner, need, 0) for need in needs)
        if tokens < runner.max_model_len:
            notices.append(
                f"kv_cache_memory_bytes holds {tokens:,} tokens, fewer than max_model_len "
                f"({runner.max_model_len:,}). Longer requests will be refused."
            )
    return Choices(runner, size, tuple(notices))


def _wanted_length(settings: Settings) -> int | None:
    if isinstance(settings.max_model_len, int):
        return settings.max_model_len
    return Overrides.of(settings.hf_overrides, settings.rope_scaling).length or None


def _shortened(
    runner: RunnerConfig,
    size: int,
    replicas: int,
    gpus: Sequence[Gpu],
    host_bytes: int | None,
    notices: list[str],
) -> RunnerConfig:
    """To the longest context that fits. Where none does, the refusal comes later."""
    usable = [memory.usable_bytes(runner, gpu) for gpu in gpus]
    if runner.device == "cpu" and host_bytes:
        usable = [host_bytes // (size * replicas)] * size * replicas
    length = memory.longest_context(runner, size, usable, replicas)
    if length is None or length == runner.max_model_len:
        return runner
    notices.append(f"max_model_len is {length:,}: the model's {runner.max_model_len:,} do not fit.")
    return replace(runner, max_model_len=length)


def _group_size(settings: Settings, runner: RunnerConfig, gpus: Sequence[Gpu]) -> int:
    """Where no size fits, the largest that there are GPUs for: its refusal says the most."""
    size = settings.tensor_parallel_size or settings.num_pinned // settings.replicas
    if not size and runner.device == "cuda":
        usable = [memory.usable_bytes(runner, gpu) for gpu in gpus]
        most = min(len(gpus) // settings.replicas, memory.group_sizes(runner.joint_spec)[-1])
        size = memory.fewest_ranks(runner, usable, settings.replicas) or most
    return size or 1


def _dtype(
    wanted: str, spec: ModelSpec, device: Device, has_bfloat16: bool, notices: list[str]
) -> DType:
    if wanted == "bfloat16" and not has_bfloat16:
        raise ConfigError(
            "dtype is bfloat16, which needs GPUs of compute capability 8.0 (Ampere) or later. "
            "Use dtype: auto, float16 or float32."
        )
    if spec.overflows_float16 and wanted == "float16":
        notices.append("This model's activations overflow float16. Expect errors about NaN.")
    if spec.overflows_float16 and wanted == "auto" and not has_bfloat16:
        notices.append("Computing in float32: the GPUs lack bfloat16, and float16 overflows.")
        return "float32"
    if wanted != "auto":
        return cast(DType, wanted)
    stored = spec.checkpoint_dtype
    if stored == "float32" and device == "cpu":
        return "float32"
    chosen: DType = "bfloat16" if has_bfloat16 else "float16"
    if chosen != stored:
        if not has_bfloat16:
            reason = "as these GPUs have no bfloat16. If it overflows, set dtype: float32"
        elif stored == "float16":
            reason = "which does not overflow. Set dtype: float16 to keep it"
        else:
            reason = "in half the memory. Set dtype: float32 to keep it"
        notices.append(f"The checkpoint is {stored}; computing in {chosen}, {reason}.")
    return chosen


def _kv_cache_dtype(wanted: str, dtype: DType, notices: list[str]) -> KvCacheDType:
    if wanted == "fp8_e5m2":
        notices.append("kv_cache_dtype is fp8_e5m2, but the FP8 cache is E4M3, of the same size.")
    elif wanted not in ("auto", "fp8", dtype):
        notices.append(f"kv_cache_dtype is {wanted}, but the cache is {dtype}, as `dtype` is.")
    return "fp8" if wanted.startswith("fp8") else "auto"


def _length(wanted: int | None, rope: RopeSpec) -> int:
    if wanted is None or wanted <= rope.max_positions:
        return wanted or rope.max_positions
    scaling = "" if rope.kind == "default" else f" with its {rope.kind} scaling"
    problem = (
        f"max_model_len is {wanted:,}, but the model covers {rope.max_positions:,} positions"
        f"{scaling}, and would write gibberish beyond them. Lower max_model_len to "
        f"{rope.max_positions}"
    )
    if rope.kind not in ("default", "yarn", "linear"):
        raise ConfigError(f"{problem}: it was trained with that scaling, and no other replaces it.")
    kind = "linear" if rope.kind == "linear" else "yarn"
    factor = float(math.ceil(wanted / rope.original_window))
    raise ConfigError(
        f"{problem}, or add this (with the model card's numbers, if it gives any):\n\n"
        f"rope_scaling: {{rope_type: {kind}, factor: {factor}, "
        f"original_max_position_embeddings: {rope.original_window}}}"
    )


def _when_needed(settings: Settings, rope: RopeSpec, notices: list[str]) -> bool:
    if rope.kind == "longrope" and "rope_scaling_policy" not in settings.model_fields_set:
        return True  # as these models were trained
    if settings.rope_scaling_policy == "always":
        return False
    if rope.kind == "default" or rope.trained:
        reason = "has no scaling" if rope.kind == "default" else "was trained with its scaling"
        notices.append(f"rope_scaling_policy: when_needed has no effect: the model {reason}.")
        return False
    return True
