"""Finds what ``speculative_config`` drafts with, or says why it cannot."""

from pathlib import Path

from shardwell.cluster.config.settings import Settings
from shardwell.cluster.config.vocabulary import first_difference
from shardwell.core.errors import CheckpointError, ConfigError
from shardwell.workers.checkpoint.contents import tensor_names
from shardwell.workers.checkpoint.source import Source, fetch_metadata, locate
from shardwell.workers.config import DraftModel
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import AnyAttention
from shardwell.workers.spec import ModelSpec, read_spec


def find_draft(settings: Settings, source: Source, spec: ModelSpec) -> DraftModel | Mtp | None:
    """For the model in ``source``. Prompt lookup needs nothing. No weights are read."""
    wanted = settings.speculative_config
    if wanted is None or wanted.method == "ngram":
        return None
    if not spec.generates:
        raise ConfigError(f"{settings.model} only pools, so remove speculative_config.")
    if wanted.model is None:
        return _head(settings, fetch_metadata(source), spec)
    try:
        own = locate(wanted.model, wanted.revision, settings.hub)
        folder = fetch_metadata(own)
        draft = read_spec(folder, quantization=wanted.quantization)
        difference = first_difference(fetch_metadata(source), folder)
    except (CheckpointError, ConfigError) as error:
        raise type(error)(f"The draft model of speculative_config: {error}") from None
    problem = None
    if not draft.generates:
        problem = "it does not generate text"
    elif not all(isinstance(layer.mixer, AnyAttention | None) for layer in draft.layers):
        problem = "it has recurrent layers. Use method: mtp, or a model with attention alone"
    elif difference:
        problem = f"its tokenizer is another: {difference}. Choose one of the same family"
    if problem:
        raise ConfigError(f"{wanted.model} cannot draft for {settings.model}: {problem}.")
    return DraftModel(own, draft)


def _head(settings: Settings, folder: Path, spec: ModelSpec) -> Mtp:
    advice = "Give speculative_config a draft `model`, or method: ngram."
    if spec.mtp is None:
        raise ConfigError(
            f"method: mtp runs the heads of DeepSeek-V3, GLM-4.5, Qwen3-Next and Qwen3.5 and their "
            f"successors, not of {spec.architecture}. {advice}"
        )
    names = None if settings.load_format == "dummy" else tensor_names(folder)
    if names is not None and not any(spec.mtp.reads(name) for name in names):
        raise ConfigError(
            f"{settings.model} has no MTP head: fine-tuning and quantising often drop it. {advice}"
        )
    return spec.mtp


def check_ranks(draft: DraftModel, world_size: int) -> None:
    try:
        draft.spec.shards(world_size)
    except ConfigError:
        raise ConfigError(
            f"The draft model {draft.source.location}, with {draft.spec.num_heads} query heads, "
            f"does not split across {world_size} ranks. Choose a wider one."
        ) from None
