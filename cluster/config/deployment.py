"""From settings to a deployment with nothing left open, checked before any weights are loaded."""

import hashlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwell.cluster.config import memory
from shardwell.cluster.config.choices import choose, model_spec
from shardwell.cluster.config.document import read_text
from shardwell.cluster.config.environment import FORWARDED
from shardwell.cluster.config.files import is_template_text
from shardwell.cluster.config.fit_errors import cpu_problem, gpu_problem
from shardwell.cluster.config.gpus import GpuSelection, select_gpus
from shardwell.cluster.config.settings import Settings
from shardwell.cluster.config.vocabulary import read_vocabulary
from shardwell.cluster.protocol import SAMPLING_DEFAULTS, ServedModel
from shardwell.core.errors import ConfigError, PlacementError
from shardwell.core.resources import Gpu, Inventory
from shardwell.workers.checkpoint import source as sources
from shardwell.workers.checkpoint.contents import tensor_names
from shardwell.workers.checkpoint.source import Adapter, Source
from shardwell.workers.config import Device, RunnerConfig
from shardwell.workers.models.overrides import Overrides


@dataclass(frozen=True)
class DeploymentConfig:
    settings: Settings
    runner: RunnerConfig
    model: ServedModel
    adapters: tuple[Adapter, ...]
    tensor_parallel_size: int
    gpus: GpuSelection = field(default_factory=GpuSelection)
    env: dict[str, str] = field(default_factory=dict, repr=False)  # it may hold hub tokens
    notices: tuple[str, ...] = field(default=(), compare=False)

    def with_adapters(self, adapters: Iterable[Adapter]) -> "DeploymentConfig":
        adapters = tuple(adapters)
        model = replace(
            self.model,
            adapters={each.name: each.digest for each in adapters},
            adapter_roots={each.name: each.source.location for each in adapters},
            adapter_tokenizers={each.name: each.tokenizer for each in adapters if each.tokenizer},
            head_adapters=tuple(each.name for each in adapters if each.changes_head),
        )
        runner = replace(self.runner, adapter_ranks=tuple(each.ranks for each in adapters))
        return replace(self, adapters=adapters, model=model, runner=runner)


def resolve(
    settings: Settings,
    inventory: Inventory,
    own_pids: Collection[int] = frozenset(),
    kept_adapters: Collection[Adapter] = (),
) -> DeploymentConfig:
    """Decide what the settings leave open, or raise a ``ShardwellError`` that says why not.

    For an update: ``own_pids`` are the workers that it would replace, so their memory counts as
    free, and ``kept_adapters`` stay loaded beside those of the settings.
    """
    selection = GpuSelection()
    if settings.device != "cpu":
        selection = select_gpus(settings.gpus, inventory, os.environ)
    cards = _without(own_pids, [(host.name, gpu) for host, gpu in selection.cards(inventory)])
    device = _device(settings, selection, inventory)

    source = sources.locate(settings.model, settings.revision, settings.hub)
    folder = sources.fetch_metadata(source)
    spec = model_spec(settings, folder)
    may_lack_head = spec.pooling and spec.generates and not spec.tied_embeddings
    if may_lack_head and settings.load_format != "dummy" and tensor_names(folder) is None:
        # With no index, only the weights can say whether this one generates as well as pools.
        spec = model_spec(settings, sources.fetch_weights(source, lambda *progress: None))
    adapters = [
        sources.locate_adapter(name, location, spec, settings.hub)
        for name, location in settings.lora_modules.items()
    ]
    adapters += kept_adapters
    if taken := [each.name for each in kept_adapters if each.name in settings.model_names]:
        raise ConfigError(f"{taken[0]!r} is a loaded adapter's name. Unload it, or choose another.")
    # Only of an embedded Ray's one host do we know that the ranks will share it.
    host_bytes = inventory.hosts[0].memory_bytes if inventory.embedded and not own_pids else None
    gpus = [gpu for _, gpu in cards]
    choices = choose(settings, source, spec, adapters, device, gpus, host_bytes)
    runner, size, notices = choices.runner, choices.tensor_parallel_size, choices.notices
    problem = None
    if device == "cpu":
        if host_bytes is not None:
            problem = cpu_problem(runner, size, host_bytes, settings.replicas)
    elif inventory.embedded or len(cards) >= size * settings.replicas:
        # Otherwise the cluster may yet gain hosts, and the reservation pool waits for them.
        problem = gpu_problem(runner, size, cards, settings.replicas)
    if problem:
        raise PlacementError(problem)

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
    used = [source, tokenizer, *(adapter.source for adapter in adapters)]
    if draft := runner.draft_model:
        used.append(draft.source)
        runner = replace(runner, draft=replace(draft, weights=_weights(runner, draft.source)))
    model = ServedModel(
        name=settings.model_names[0],
        source=source,
        tokenizer=tokenizer,
        trust_remote_code=settings.trust_remote_code,
        chat_template=_template(settings.chat_template),
        vocab_size=runner.spec.vocab_size,
        max_model_len=runner.max_model_len,
        adapters={},
        weights=_fingerprint(runner, vocabulary.digest),
        vocabulary=vocabulary.digest,
        aliases=settings.model_names[1:],
        template_defaults=settings.default_chat_template_kwargs or {},
        generation_overrides=_generation_overrides(settings),
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        allow_special_tokens_in_messages=settings.allow_special_tokens_in_messages,
        reject_unknown_fields=settings.reject_unknown_fields,
        pooling=spec.pooling,
    )
    if device == "cpu" and settings.device == "auto" and any(h.withheld for h in inventory.hosts):
        notices += ("Ray was started without this cluster's GPUs, so the model runs on CPU.",)
    env = _environment(used)
    deployment_config = DeploymentConfig(settings, runner, model, (), size, selection, env, notices)
    return deployment_config.with_adapters(adapters)


def _device(settings: Settings, selection: GpuSelection, inventory: Inventory) -> Device:
    if settings.device != "auto":
        return settings.device
    if selection.cards(inventory):
        return "cuda"
    if inventory.unreachable:
        raise PlacementError(
            f"No GPU was found, but {', '.join(inventory.unreachable)} did not answer and may have "
            "some. Check those hosts, or set `device` to cuda or cpu."
        )
    if selection.only:
        raise ConfigError(
            "Ray was started without the GPUs that CUDA_VISIBLE_DEVICES names. Unset the "
            "variable to use those that it has, or set `device: cpu`."
        )
    return "cpu"


def _without(pids: Collection[int], cards: list[tuple[str, Gpu]]) -> list[tuple[str, Gpu]]:
    seen = any(process.pid in pids for _, gpu in cards for process in gpu.processes)
    # In a container the driver reports the host's pids, so ours cannot be told from others. The
    # reservation pool checks again once ours have gone.
    gone = pids if seen or not pids else None
    return [(host, memory.emptied(gpu, gone)) for host, gpu in cards]


def _template(setting: str | None) -> str | None:
    if setting is None or is_template_text(setting):
        return setting
    return read_text(Path(setting).expanduser())


def _generation_overrides(settings: Settings) -> dict[str, Any]:
    overrides = dict.fromkeys(SAMPLING_DEFAULTS if settings.generation_config == "vllm" else ())
    in_config = Overrides.of(settings.hf_overrides, settings.rope_scaling).values
    if "eos_token_id" in in_config:
        overrides["eos_token_id"] = in_config["eos_token_id"]
    return overrides | (settings.override_generation_config or {})


def _weights(runner: RunnerConfig, source: Source) -> str:
    return f"dummy {runner.seed}" if runner.dummy_weights else sources.fingerprint(source)


def _fingerprint(runner: RunnerConfig, vocabulary: str) -> str:
    weights = _weights(runner, runner.source)
    # The spec holds the quantisation and the RoPE.
    parts = (weights, vocabulary, runner.dtype, runner.spec, runner.rope_when_needed)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _environment(used: Iterable[Source]) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED)}
    if any(source.hub == "huggingface" for source in used):
        from huggingface_hub import get_token

        if token := get_token():  # `hf auth login` keeps it in a file that other hosts lack
            env["HF_TOKEN"] = token
    return env
