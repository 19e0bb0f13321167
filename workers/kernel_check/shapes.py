"""The shapes that one rank's kernels will meet, from the model's config alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from shardwell.kernels.conformance.attention import Scene
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.model import (
    ExpertShapes,
    GroupNormShape,
    MatrixShape,
    ModelShapes,
)
from shardwell.kernels.conformance.recurrent import StateScene
from shardwell.kernels.conformance.routing import RouterShape
from shardwell.kernels.shapes import HeadLayout
from shardwell.kernels.weights import GROUP_ALIGNMENT
from shardwell.parallel.plan import Shard
from shardwell.workers.checkpoint.footprint import quantized_columns
from shardwell.workers.checkpoint.slices import HEAD, WeightSlice
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.parts import (
    AnyAttention,
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    LayerSpec,
    Mamba2,
    Mlp,
    MlpBesideExperts,
)
from shardwell.workers.spec import ModelSpec

Shape = TypeVar("Shape")


def model_shapes(config: RunnerConfig, shard: Shard) -> ModelShapes:
    spec, fp8 = config.spec, config.cache_dtype == "fp8"
    shares = spec.distinct_shares(shard)
    layouts = (each.heads(shard).layout for each in spec.attentions)
    page = max(layouts, key=lambda heads: heads.block_elements)
    states = (
        StateScene(mixer.layout(own), page, (), mamba=isinstance(mixer, Mamba2), fp8_pages=fp8)
        for layer, own in shares
        if isinstance(mixer := layer.mixer, GatedDeltaNet | Mamba2)
    )
    # Equal layers may be quantised differently, so matrices are looked up by name.
    experts = (
        _experts(spec, layer.experts, prefix, own)
        for prefix, layer, own in spec.shares(shard)
        if layer.experts
    )
    mlps = (
        (len(own.split_columns(mlp.width)), mlp.activation)
        for layer, own in shares
        if (mlp := _mlp(layer))
    )
    return ModelShapes(
        hidden=spec.hidden_size,
        vocabulary=spec.vocab_size,
        max_tokens=config.max_num_batched_tokens,
        max_length=config.max_model_len,
        embedding_scale=spec.scales.embedding,
        head=_matrix(spec, spec.vocabulary(shard, HEAD)),
        matrices=_distinct(_matrices(spec, shard)),
        attention=_distinct(_scene(each, shard, page, fp8) for each in spec.attentions),
        states=_distinct(states),
        experts=_distinct(experts),
        mlps=_distinct(mlps),
        norms=_distinct(norm for layer, _ in shares for norm in _norms(layer)),
        group_norms=_distinct(norm for each in shares for norm in _group_norms(*each)),
        gate_widths=_distinct(gate for each in shares for gate in _gates(*each)),
    )


def draft_shapes(config: RunnerConfig, rank: int, world_size: int) -> ModelShapes | None:
    """A draft's, if they are not the model's own."""
    spec, head = config.spec, config.mtp
    if config.draft_model:
        spec = config.draft_model.spec
    elif head and spec.quantization and not spec.quantization.covers(f"{head.prefix}.mlp"):
        spec = replace(spec, layers=head.layers, quantization=None)
    else:
        return None
    return model_shapes(replace(config, spec=spec), spec.shards(world_size)[rank])


def _distinct(shapes: Iterator[Shape]) -> tuple[Shape, ...]:
    return tuple(dict.fromkeys(shapes))


def _scene(attention: AnyAttention, shard: Shard, page: HeadLayout, fp8: bool) -> Scene:
    heads, rope = attention.heads(shard).layout, attention.rope
    scene = Scene(
        heads,
        (),
        window=attention.window,
        pairs=rope.rotary_dim // 2,
        interleaved=attention.interleaved_rope,
        span=rope.span,
        query_scales=rope.query_growth is not None,
        scale=attention.scale,
        fp8=fp8,
        shared_pages=heads.block_elements < page.block_elements,
    )
    if isinstance(attention, LatentAttention):
        return replace(scene, query_dim=attention.plain_dim + rope.rotary_dim)
    if (norm := attention.qk_norm) and not norm.across_heads:
        float32 = norm.learnt and norm.unit_offset
        scene = replace(scene, head_norm=True, float32_norms=float32, value_norm=norm.values)
    return replace(
        scene,
        chunked=attention.chunked,
        soft_cap=attention.soft_cap,
        sinks=attention.sinks,
        keys_as_values=attention.keys_as_values,
    )


def _experts(spec: ModelSpec, experts: Experts, prefix: str, shard: Shard) -> ExpertShapes:
    router, projections = experts.router, experts.projections(prefix, shard)
    extras = bool(router.choice_bias), bool(router.expert_scales), router.float32
    return ExpertShapes(
        RouterShape(router.num_experts, router.routing, *extras),
        gate_up=_matrix(spec, *projections["gate_up"].slices),
        down=_matrix(spec, *projections["down"].slices),
        activation=experts.expert.activation,
        biased=experts.expert.bias,
        weigh_inputs=experts.weigh_inputs,
    )


def _mlp(layer: LayerSpec) -> Mlp | None:
    """The one that every token passes through."""
    if isinstance(layer.ffn, MlpBesideExperts):
        return layer.ffn.mlp
    return layer.ffn.shared if isinstance(layer.ffn, Experts) else layer.ffn


def _norms(layer: LayerSpec) -> Iterator[tuple[int, bool]]:
    hidden = layer.norms.size
    yield hidden, layer.norms.unit_offset
    if isinstance(layer.mixer, LatentAttention) and layer.mixer.query_rank:
        yield layer.mixer.query_rank, False
    if isinstance(layer.ffn, MlpBesideExperts):
        yield from ((hidden, False), (hidden, True))


def _group_norms(layer: LayerSpec, shard: Shard) -> Iterator[GroupNormShape]:
    mixer = layer.mixer
    if isinstance(mixer, Mamba2):
        yield GroupNormShape(mixer.layout(shard).value_width, tuple(mixer.norm_spans(shard)), True)
    if isinstance(mixer, Attention) and mixer.qk_norm and mixer.qk_norm.across_heads:
        width = mixer.projections("", shard)["qkv"].outputs
        yield GroupNormShape(width, tuple(mixer.norm_spans(shard)), False)


def _gates(layer: LayerSpec, shard: Shard) -> Iterator[tuple[int, int]]:
    if isinstance(layer.mixer, Attention) and layer.mixer.output_gate:
        width = len(layer.mixer.heads(shard).query_features)
        yield width, width
    if layer.experts and layer.experts.shared_gate:
        yield layer.experts.hidden_size, 1


def _matrices(spec: ModelSpec, shard: Shard) -> Iterator[MatrixShape]:
    """Those that may meet a kernel of ours: an adapter's, or one for their codes."""
    for projection in spec.projections(shard):
        if projection.copies == 1 and not projection.dense:
            matrix = _matrix(spec, *projection.slices)
            if projection.adaptable or matrix.layout.kind != "dense":
                yield matrix


def _matrix(spec: ModelSpec, *cuts: WeightSlice) -> MatrixShape:
    outputs, quant = sum(len(cut.rows) for cut in cuts), spec.quantization
    if quant is None or (packed := quantized_columns(quant, cuts[0])) is None:
        return MatrixShape(Layout("dense"), outputs, len(cuts[0].columns))
    columns, group = packed
    group = -(-group // GROUP_ALIGNMENT) * GROUP_ALIGNMENT
    scheme = quant.scheme(cuts[0].module)
    layout = Layout(scheme.layout, group, scheme.act_order, max(scheme.block_rows, 1))
    return MatrixShape(layout, outputs, -(-columns // group) * group)
