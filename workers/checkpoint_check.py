"""Finds what loading would refuse in a checkpoint, while reading almost none of it."""

from dataclasses import replace

from shardwell.workers.checkpoint.slices import EMBEDDING, HEAD, WeightSlice
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.loader import load_pooling_head
from shardwell.workers.model_files import open_weights
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.spec import ModelSpec

_ROWS = 8  # a word of 4-bit codes


def check_checkpoint(config: RunnerConfig, progress: Progress) -> None:
    """Download what this host lacks. Raises ``CheckpointError`` for a wrong file or tensor."""
    _check(config.source, config.spec, config.mtp, progress)
    load_pooling_head(config, progress)
    if draft := config.draft_model:
        _check(draft.source, draft.spec, None, progress)


def _check(source: Source, spec: ModelSpec, mtp: Mtp | None, progress: Progress) -> None:
    weights, (shard,) = open_weights(source, spec, progress, mtp), spec.shards(1)

    def corner(cut: WeightSlice) -> WeightSlice:
        return replace(cut, rows=range(min(cut.shape[0], _ROWS)))

    if weights.stores(EMBEDDING) or not (spec.tied_embeddings and weights.stores(HEAD)):
        weights.dense(corner(spec.vocabulary(shard, EMBEDDING)))
    if weights.stores(HEAD) or not spec.tied_embeddings:
        weights.matrix(corner(spec.vocabulary(shard, HEAD)))
    vectors = [spec.layers[-1].norms.vector("model.norm")]
    layers = [
        (prefix, layer, layer.projections(prefix, shard), layer.vectors(prefix, shard))
        for prefix, layer in spec.named_layers()
    ]
    if mtp:
        layers.append((mtp.prefix, mtp.layer, mtp.projections(shard), mtp.vectors(shard)))
    for done, (prefix, layer, declared, own_vectors) in enumerate(layers):
        progress("checking", done, len(layers))
        vectors += own_vectors
        projections = list(declared)
        if layer.experts:
            projections += [each for mlp in layer.experts.mlps(prefix, shard) for each in mlp]
        for cut in (cut for projection in projections for cut in projection.slices):
            weights.matrix(corner(cut))
            if cut.bias:
                weights.vector(f"{cut.module}.bias", cut.shape[0])
    for vector in vectors:
        weights.vector(vector.name, *vector.shape)
    weights.finish()
