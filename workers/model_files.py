"""Opens a checkpoint's weights under the names that a model's parts know them by."""

import re
from functools import partial

from shardwell.core.errors import CheckpointError
from shardwell.workers.checkpoint.read_ahead import ReadAhead
from shardwell.workers.checkpoint.slices import NOT_TEXT, text_name
from shardwell.workers.checkpoint.source import Progress, Source, fetch_weights
from shardwell.workers.checkpoint.weights import StoredWeights
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.pooling.head import beside_the_decoder
from shardwell.workers.spec import ModelSpec


def open_weights(
    source: Source,
    spec: ModelSpec,
    progress: Progress,
    mtp: Mtp | None = None,
    reader: tuple[int, int] | None = None,
) -> StoredWeights:
    """Download what this host lacks. Without ``mtp``, such a head's tensors are left out.

    ``reader`` is the rank and world size of one that will read all that it asks for.
    """
    folder, (whole,) = fetch_weights(source, progress), spec.shards(1)
    read_ahead = ReadAhead(folder, *reader) if reader else None
    weights = StoredWeights(folder, spec.quantization, partial(_own_name, spec, mtp), read_ahead)
    if spec.pooling:
        weights.drop(beside_the_decoder(spec.pooling, weights))
    if mtp and not weights.stores(mtp.token_norm):
        raise CheckpointError(
            f"{source.location} has no MTP head: it lacks the tensor {mtp.token_norm}.weight. "
            "Fine-tuning and quantising often drop it. Give speculative_config another method."
        )
    for prefix, layer in [*spec.named_layers(), *([(mtp.prefix, mtp.layer)] if mtp else [])]:
        if layer.experts:
            weights.unstack(layer.experts.stacks(prefix, whole))
    return weights


def _own_name(spec: ModelSpec, mtp: Mtp | None, stored: str) -> str | None:
    """None for a tensor that the parts leave."""
    name = text_name(stored)
    if mtp and mtp.reads(stored):
        return name
    if NOT_TEXT.match(name):
        return None
    if found := re.match(r"model\.layers\.(\d+)\.", name):
        if (index := int(found[1])) >= spec.num_layers:
            return None if index < spec.num_layers + spec.draft_layers else name
        experts = spec.layers[index].experts
        if experts and experts.router.module.startswith("block_sparse_moe."):
            return name.replace(".mlp.", ".block_sparse_moe.")  # as transformers 5 can save it
    return name
