"""Builds one rank's decoder from what its parts declare, reading and packing a matrix at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwell.kernels.arguments import NormGroups, Rope
from shardwell.kernels.cache import FP8
from shardwell.kernels.weights import DenseWeight
from shardwell.parallel.group import GroupRef
from shardwell.parallel.layers import (
    AnyKernels,
    Linear,
    ParallelExperts,
    ParallelNorm,
    RowParallelLinear,
    VocabParallel,
)
from shardwell.workers.checkpoint.dummy import DummyWeights
from shardwell.workers.checkpoint.matrices import (
    StoredMatrix,
    as_tensor,
    stack,
    take,
    to_weight,
    to_weights,
)
from shardwell.workers.checkpoint.slices import EMBEDDING, HEAD
from shardwell.workers.checkpoint.source import Source, fetch_weights
from shardwell.workers.checkpoint.weights import Weights
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.model_files import open_weights
from shardwell.workers.models.decoder import CausalLM, LayerCache
from shardwell.workers.models.lora import AdapterSet, Site
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import AnyAttention, LayerSpec
from shardwell.workers.models.parts.part import NormSpan, Projection, Vector
from shardwell.workers.models.rope import query_scales, rope_table
from shardwell.workers.models.rope_spec import RopeSpec
from shardwell.workers.models.vocabulary_adapters import VocabularySite
from shardwell.workers.pooling.head import HeadLayer, read_head
from shardwell.workers.spec import ModelSpec


def load_model(
    config: RunnerConfig,
    rank: int,
    world_size: int,
    kernels: AnyKernels,
    group_ref: GroupRef,
    progress: Progress,
) -> CausalLM:
    """Download what this host lacks and load one shard. Runs no collective."""
    return _Loader(config, rank, world_size, kernels, group_ref, progress).model()


def load_pooling_head(config: RunnerConfig, progress: Progress) -> list[HeadLayer]:
    spec, dummy = config.spec, DummyWeights(config.seed, torch.float32, None)
    source = dummy if config.dummy_weights else fetch_weights(config.source, progress)
    return read_head(spec.pooling, spec.vocab_size, spec.scales, source) if spec.pooling else []


class _Loader:
    """The public methods, but for ``model``, are those of ``parts.part.Loader``."""

    def __init__(
        self,
        config: RunnerConfig,
        rank: int,
        world_size: int,
        kernels: AnyKernels,
        group_ref: GroupRef,
        progress: Progress,
    ) -> None:
        self._config, self._rank, self._world_size = config, rank, world_size
        self.kernels, self._group_ref, self._progress = kernels, group_ref, progress
        self._layout = config.cache_layout(world_size)
        self._open(config.source, config.spec, config.mtp)
        self._caches: list[LayerCache] = []
        mixtures = [layer.experts for layer in config.joint_spec.layers]
        self._steps = 1 + bool(config.draft_model) + len(mixtures)
        self._steps += sum(each.num_experts for each in mixtures if each)
        self._done = 0
        rope, length = config.spec.rope, config.max_model_len
        *tables, self._unscaled_offset = rope_table(rope, length, config.rope_when_needed)
        self._rope_rows = torch.arange(len(tables[0]))
        self._ropes = {rope: self._on_device(rope, *tables)}

    def model(self) -> CausalLM:
        model = self._decoder()
        if mtp := self._config.mtp:
            self.shard, self._sites, home = model.shard, list[Site](), self._layout.homes[-1]
            assert home
            head = mtp.build(self, model.embedding, len(model.layers), home.group)
            self._caches.append(self._cache(mtp.prefix, mtp.layer))
            self._advance()
            model = replace(model, draft=head)
        self._weights.finish()
        if draft := self._config.draft_model:
            self._open(draft.source, draft.spec)
            model = replace(model, draft=self._decoder())
            self._weights.finish()
        return model

    def _open(self, source: Source, spec: ModelSpec, mtp: Mtp | None = None) -> None:
        """Turn to a checkpoint."""
        self._spec, self._shards = spec, spec.shards(self._world_size)
        self.shard, self._sites = self._shards[self._rank], list[Site]()
        self._weights: Weights
        if self._config.dummy_weights:
            self._weights = DummyWeights(self._config.seed, self.kernels.dtype, spec.quantization)
        else:
            reader = self._rank, self._world_size
            self._weights = open_weights(source, spec, self._progress, mtp, reader)

    def _decoder(self) -> CausalLM:
        spec, shard, first_layer = self._spec, self.shard, len(self._caches)
        self._advance(0)
        embedding, head = self._vocabulary()
        final_norm = spec.layers[-1].norms.build("model.norm", self)
        self._advance()
        layers = []
        for prefix, layer, own in spec.shares(shard):
            self.shard = own
            layers.append(layer.build(prefix, self))
            self._caches.append(self._cache(prefix, layer))
            self._advance()
        return CausalLM(
            self.kernels,
            self._shards,
            shard,
            embedding,
            # Rounded to the weights' type, as it was in training.
            torch.tensor(spec.scales.embedding, dtype=self.kernels.dtype).item(),
            layers,
            final_norm,
            head,
            spec.scales,
            self._adapter_set(embedding, head),
            self._layout,
            self._config.page_bytes(shard),
            self._caches,
            self._unscaled_offset,
            first_layer,
        )

    def linear(self, projection: Projection) -> Linear:
        layer = Linear(self.kernels, to_weight(self._read(projection)), self._bias(projection))
        if projection.adaptable:
            self._sites.append(Site(layer, projection.slices))
        return layer

    def row_parallel(self, projection: Projection) -> RowParallelLinear:
        weight, bias = to_weight(self._read(projection)), self._bias(projection)
        layer = RowParallelLinear(
            self.kernels, self._group_ref, weight, None if self.shard.rank else bias
        )
        self._sites.append(Site(layer, projection.slices))
        return layer

    def experts(self, mlps: Sequence[tuple[Projection, Projection]]) -> ParallelExperts:
        pieces, biases = [], []
        for mlp in mlps:
            projections = self.in_group_order(*mlp)
            pieces.append([self._read(projection) for projection in projections])
            biases.append([self._bias(projection) for projection in projections])
            self._advance()
        gate_up, down = map(to_weights, zip(*pieces, strict=True))
        first, second = (
            None if each[0] is None else torch.stack(each) for each in zip(*biases, strict=True)
        )
        own = first, None if self.shard.rank else second
        return ParallelExperts(self.kernels, self._group_ref, gate_up, down, own)

    def by_head(self, projection: Projection, transposed: bool) -> Any:
        pieces = (self._weights.matrix(cut) for cut in projection.slices)
        dense = (piece if isinstance(piece, Tensor) else piece.dequantize() for piece in pieces)
        turned = (each.T.contiguous() if transposed else each.clone() for each in dense)
        return self.kernels.pack_experts([DenseWeight(each) for each in turned])

    def parallel_norm(
        self, spans: Sequence[NormSpan], gain: Tensor, eps: float, split: bool
    ) -> ParallelNorm:
        table = torch.tensor(spans, dtype=torch.int32).to(self.kernels.device)
        group_ref = self._group_ref if split else None
        return ParallelNorm(self.kernels, NormGroups(table, gain, eps), group_ref)

    def in_group_order(self, up: Projection, down: Projection) -> tuple[Projection, Projection]:
        """Each rank then holds whole groups of ``down``, which needs neither padding nor a gather.

        The order of the neurons means nothing outside the MLP, so ``up`` can produce them sorted.
        """
        (output,) = down.slices
        order = self._weights.column_order(output)
        if order is None:
            return up, down
        neurons = take(order, output.columns)
        shift = neurons - as_tensor(output.columns)
        inputs = tuple(
            replace(cut, rows=as_tensor(cut.rows) + shift * getattr(cut.rows, "step", 1))
            for cut in up.slices
        )
        return replace(up, slices=inputs), replace(down, slices=(replace(output, columns=neurons),))

    def vector(self, vector: Vector) -> Tensor:
        stored = self._weights.vector(vector.name, *vector.shape)
        own = torch.cat([take(stored, run) for run in vector.runs or [range(len(stored))]])
        dtype = torch.float32 if vector.float32 else self.kernels.activation_dtype
        offset = 0 if self._config.dummy_weights else vector.offset  # their gains are near 1 as is
        return (own.to(dtype) + offset).to(self.kernels.device)

    def rope(self, spec: RopeSpec, interleaved: bool) -> Rope:
        if spec not in self._ropes:
            *tables, _ = rope_table(spec, self._config.max_model_len, False)
            # All tables are indexed alike, so this one repeats itself in the unscaled rows.
            rows = self._rope_rows % len(tables[0])
            self._ropes[spec] = self._on_device(spec, *(table[rows] for table in tables))
        return replace(self._ropes[spec], interleaved=interleaved)

    def _on_device(self, spec: RopeSpec, cos: Tensor, sin: Tensor) -> Rope:
        device = self.kernels.device
        scales = query_scales(spec, self._rope_rows % self._config.max_model_len)
        scales = None if scales is None else scales.to(device)
        return Rope(cos.to(device), sin.to(device), span=spec.span, query_scales=scales)

    def _cache(self, prefix: str, layer: LayerSpec) -> LayerCache:
        # A recurrent layer takes its pages as bytes, so any attention's view of them will do.
        mixer = layer.mixer if isinstance(layer.mixer, AnyAttention) else self._spec.attention
        heads = mixer.heads(self.shard).layout
        if self._config.cache_dtype != "fp8":
            return LayerCache(heads, self.kernels.dtype)
        keys, values = self._weights.cache_scales(f"{prefix}.{mixer.module}")
        return LayerCache(heads, FP8, (keys, keys if heads.latent else values))

    def _vocabulary(self) -> tuple[VocabParallel, VocabParallel]:
        def layer(piece: StoredMatrix) -> VocabParallel:
            weight = to_weight(stack([piece]))
            return VocabParallel(self.kernels, self._group_ref, weight, self.shard.vocab.start)

        tied, weights = self._spec.tied_embeddings, self._weights
        # Of two tied matrices, some writers keep the head and drop the embedding.
        head_only = tied and weights.stores(HEAD) and not weights.stores(EMBEDDING)
        cut = self._spec.vocabulary(self.shard, HEAD if head_only else EMBEDDING)
        table = weights.dense(cut)
        embedding = layer(table)
        if tied and not weights.stores(HEAD):
            return embedding, embedding
        head = weights.matrix(replace(cut, module=HEAD))
        # As in transformers, a stored head that differs is used, whatever the config says.
        if tied and isinstance(head, Tensor) and torch.equal(head.to(table.dtype), table):
            return embedding, embedding
        del table
        return embedding, layer(head)

    def _adapter_set(self, embedding: VocabParallel, head: VocabParallel) -> AdapterSet:
        spec = replace(self._spec, tied_embeddings=embedding is head)
        known = self._config.num_token_ids or spec.vocab_size
        return AdapterSet(
            spec, self._sites, VocabularySite(embedding, head, self.shard.vocab, known)
        )

    def _read(self, projection: Projection) -> StoredMatrix:
        return stack([self._weights.matrix(cut) for cut in projection.slices])

    def _bias(self, projection: Projection) -> Tensor | None:
        if not projection.slices[0].bias:
            return None
        read = self._weights.vector
        return torch.cat(
            [take(read(f"{c.module}.bias", c.shape[0]), c.rows) for c in projection.slices]
        )

    def _advance(self, steps: int = 1) -> None:
        self._done += steps
        self._progress("loading", self._done, self._steps)
