"""From settings to a deployment with nothing left open, checked before any weights are fetched."""

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwell.cluster.config import memory
from shardwell.cluster.config.choices import choose
from shardwell.cluster.config.document import read_text
from shardwell.cluster.config.files import is_template_text
from shardwell.cluster.config.gpus import GpuSelection, select_gpus
from shardwell.cluster.config.refusal import describe_need, gpu_refusal, remedies
from shardwell.cluster.config.settings import Settings
from shardwell.cluster.config.vocabulary import read_vocabulary
from shardwell.cluster.placement.errors import PlacementError
from shardwell.cluster.placement.resources import Gpu, Inventory
from shardwell.cluster.protocol import ServedModel
from shardwell.workers.checkpoint import source as sources
from shardwell.workers.checkpoint.source import Adapter, Source
from shardwell.workers.config import Device, RunnerConfig
from shardwell.workers.errors import ConfigError

#: Variables of the caller that its remote actors need too.
_FORWARDED = (
    "NCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "HF_",
    "HUGGING_FACE_",
    "HUGGINGFACE_",
    "MODELSCOPE_",
)


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    runner: RunnerConfig
    model: ServedModel
    adapters: tuple[Adapter, ...]
    tensor_parallel_size: int
    gpus: GpuSelection = field(default_factory=GpuSelection)
    env: dict[str, str] = field(default_factory=dict, repr=False)  # it may hold hub tokens
    notices: tuple[str, ...] = field(default=(), compare=False)

    def with_adapters(self, adapters: Iterable[Adapter]) -> "Blueprint":
        adapters = tuple(adapters)
        model = replace(self.model, adapters={each.name: each.digest for each in adapters})
        return replace(self, adapters=adapters, model=model)


def resolve(
    settings: Settings, inventory: Inventory, own_pids: Collection[int] = frozenset()
) -> Blueprint:
    """Decide what the settings leave open, or raise a ``ShardwellError`` that says why not.

    ``own_pids`` are workers that this blueprint will replace, whose memory therefore counts as free.
    """
    selection = GpuSelection()
    if settings.device != "cpu":
        selection = select_gpus(settings.gpus, inventory, os.environ)
    cards = _without(own_pids, [(host.name, gpu) for host, gpu in selection.cards(inventory)])
    device = _device(settings, selection, inventory)

    source = sources.locate(settings.model, settings.revision, settings.hub)
    folder = sources.fetch_metadata(source)
    choices = choose(settings, source, folder, device, has_bfloat16(gpu for _, gpu in cards))
    runner = choices.runner
    size = group_size(settings, runner, [gpu for _, gpu in cards])
    if device == "cuda":
        _check_gpus(runner, size, settings.replicas, cards, inventory.embedded)
    elif inventory.embedded and not own_pids:
        _check_host(runner, size, settings.replicas, inventory.hosts[0].memory_bytes)

    tokenizer = source
    if settings.tokenizer not in (None, settings.model):
        tokenizer = sources.locate(str(settings.tokenizer), None, settings.hub)
        folder = sources.fetch_metadata(tokenizer)
    vocabulary = read_vocabulary(folder, runner.spec.vocab_size)
    runner = replace(
        runner,
        num_token_ids=vocabulary.num_token_ids,
        unused_token_ids=vocabulary.unused_token_ids,
    )
    model = ServedModel(
        name=settings.served_model_name or settings.model,
        source=source,
        tokenizer=tokenizer,
        trust_remote_code=settings.trust_remote_code,
        chat_template=_template(settings.chat_template),
        vocab_size=runner.spec.vocab_size,
        max_model_len=runner.max_model_len,
        adapters={},
        weights=_fingerprint(runner, vocabulary.digest),
        vocabulary=vocabulary.digest,
    )
    adapters = [
        sources.locate_adapter(name, location, runner.spec, settings.hub)
        for name, location in settings.lora_modules.items()
    ]
    notices = choices.notices + _cache_notices(runner, size)
    if device == "cpu" and settings.device == "auto" and any(h.withheld for h in inventory.hosts):
        notices += ("Ray was started without this cluster's GPUs, so the model runs on CPU.",)
    env = _environment([source, tokenizer, *(adapter.source for adapter in adapters)])
    blueprint = Blueprint(settings, runner, model, (), size, selection, env, notices)
    return blueprint.with_adapters(adapters)


def has_bfloat16(gpus: Iterable[Gpu]) -> bool:
    return all(gpu.capability >= (8, 0) for gpu in gpus)


def group_size(settings: Settings, runner: RunnerConfig, gpus: Sequence[Gpu]) -> int:
    """The tensor-parallel size. Where no size fits, the largest that there are GPUs for."""
    size = settings.tensor_parallel_size or settings.num_pinned // settings.replicas
    if not size and runner.device == "cuda":
        usable = [memory.usable_bytes(runner, gpu) for gpu in gpus]
        most = min(len(gpus) // settings.replicas, memory.group_sizes(runner.spec)[-1])
        size = memory.fewest_ranks(runner, usable, settings.replicas) or most
    runner.spec.shards(size or 1)  # refuses too many
    return size or 1


def _device(settings: Settings, selection: GpuSelection, inventory: Inventory) -> Device:
    if settings.device != "auto":
        return settings.device
    if selection.cards(inventory):
        return "cuda"
    if selection.only:
        raise ConfigError(
            "Ray was started without the GPUs that CUDA_VISIBLE_DEVICES names. Unset the "
            "variable to use those that it has, or set `device: cpu`."
        )
    return "cpu"


def _without(pids: Collection[int], cards: list[tuple[str, Gpu]]) -> list[tuple[str, Gpu]]:
    seen = any(process.pid in pids for _, gpu in cards for process in gpu.processes)
    # In a container the driver reports the host's pids, so ours cannot be told from others. The
    # seat pool checks again once ours have gone.
    gone = pids if seen or not pids else None
    return [(host, memory.emptied(gpu, gone)) for host, gpu in cards]


def _check_gpus(
    runner: RunnerConfig, size: int, replicas: int, cards: list[tuple[str, Gpu]], embedded: bool
) -> None:
    if len(cards) >= size * replicas:
        usable = [memory.usable_bytes(runner, gpu) for _, gpu in cards]
        if not memory.fits(runner, size, usable, replicas):
            raise PlacementError(gpu_refusal(runner, size, cards, replicas))
    elif embedded:  # a cluster may yet gain hosts, so there the seat pool waits for them
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        limit = "" if visible is None else f" under CUDA_VISIBLE_DEVICES={visible!r}"
        fix = "Lower tensor_parallel_size or replicas, or use a cluster (--address)."
        raise PlacementError(
            f"{replicas} replica(s) of {size} rank(s) need {size * replicas} GPU(s), but this "
            f"machine has {len(cards)}{limit}: {size * replicas - len(cards)} short. "
            + (fix if cards else "Check that nvidia-smi works here, or set `device: cpu`.")
        )


def _check_host(runner: RunnerConfig, size: int, replicas: int, available: int) -> None:
    ranks = size * replicas
    usable = [available // ranks] * ranks
    if not memory.fits(runner, size, usable, replicas):
        raise PlacementError(
            f"The model does not fit. Each of {ranks} CPU rank(s) needs "
            f"{describe_need(runner, size)}, and this machine has {memory.gib(available)} "
            "available in all.\nWhat would fit:"
            + "".join(f"\n  - {each}" for each in remedies(runner, size, usable, replicas))
        )


def _cache_notices(runner: RunnerConfig, size: int) -> tuple[str, ...]:
    if runner.kv_cache_memory_bytes is None:
        return ()
    tokens = min(memory.kv_tokens(runner, need, 0) for need in memory.needs(runner, size))
    if tokens >= runner.max_model_len:
        return ()
    return (
        f"kv_cache_memory_bytes holds {tokens:,} tokens, fewer than max_model_len "
        f"({runner.max_model_len:,}). Longer requests will be refused.",
    )


def _template(setting: str | None) -> str | None:
    if setting is None or is_template_text(setting):
        return setting
    return read_text(Path(setting).expanduser())


def _fingerprint(runner: RunnerConfig, vocabulary: str) -> str:
    weights = f"dummy {runner.seed}" if runner.dummy_weights else sources.fingerprint(runner.source)
    # The spec holds the quantisation and the RoPE.
    parts = (weights, vocabulary, runner.dtype, runner.spec, runner.rope_when_needed)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _environment(used: Iterable[Source]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    if any(source.hub == "huggingface" for source in used):
        from huggingface_hub import get_token

        if token := get_token():  # `hf auth login` keeps it in a file that other hosts lack
            env["HF_TOKEN"] = token
    return env
