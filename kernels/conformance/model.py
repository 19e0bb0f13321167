"""The checks of the kernels that one rank of one model needs, at its own shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from shardwell.kernels.conformance import attention, matmul, recurrent, routing, rows
from shardwell.kernels.conformance.attention import Scene
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.recurrent import StateScene
from shardwell.kernels.conformance.routing import RouterShape
from shardwell.kernels.conformance.rows import Span
from shardwell.kernels.conformance.trial import Check
from shardwell.kernels.shapes import LORA_RANK_ALIGNMENT, UNPACKED_ROWS, Activation

_LONG = 1100  # tokens: beyond any size at which attention or experts change their method
_SHORT = 40


@dataclass(frozen=True)
class MatrixShape:
    layout: Layout
    outputs: int
    columns: int


@dataclass(frozen=True)
class ExpertShapes:
    router: RouterShape
    gate_up: MatrixShape
    down: MatrixShape
    activation: Activation = "silu"
    biased: bool = False
    weigh_inputs: bool = False


@dataclass(frozen=True)
class GroupNormShape:
    width: int
    spans: tuple[Span, ...]
    float32: bool


@dataclass(frozen=True)
class ModelShapes:
    """Each shape is listed once. The scenes have no sequences yet."""

    hidden: int
    vocabulary: int
    max_tokens: int  # in a step
    max_length: int  # of a request
    embedding_scale: float
    head: MatrixShape
    matrices: tuple[MatrixShape, ...]  # of the linear layers
    attention: tuple[Scene, ...]
    states: tuple[StateScene, ...]
    experts: tuple[ExpertShapes, ...]
    mlps: tuple[tuple[int, Activation], ...]  # neurons
    norms: tuple[tuple[int, bool], ...]  # the width, and whether the gains are float32
    group_norms: tuple[GroupNormShape, ...]
    gate_widths: tuple[tuple[int, int], ...]  # of each sigmoid gate: its input's, and its own


def model_checks(shapes: ModelShapes) -> Iterator[tuple[str, Check]]:
    """Each check, under the name of the kernel that it tries."""
    hidden, most = shapes.hidden, min(shapes.max_tokens, _LONG)
    few = max(min(most, _SHORT), 3)
    sizes = sorted({min(size, most) for size in (1, 24, 64, 200, 300)})
    yield from _row_checks(shapes, few)
    for state in shapes.states:
        step = replace(state, sequences=[(1, 1), (1, 2), (few, few), (2, few + 2)])
        for each in step, replace(state, sequences=[(3, 5)], kept=[2]):
            yield "mamba" if state.mamba else "gated_delta", partial(recurrent.recur, scene=each)
    for scene in _scenes(shapes, most):
        yield "rope", partial(attention.attend, scene=scene)
        yield "attention", partial(attention.attend, scene=scene)
    for matrix in *shapes.matrices, shapes.head:
        if matrix.layout.kind != "dense":  # a dense matmul is torch's own
            unpacked = matrix is not shapes.head and shapes.max_tokens >= UNPACKED_ROWS
            counts = sizes + [UNPACKED_ROWS] * unpacked
            yield "linear", partial(matmul.linear, rows=counts, **vars(matrix))
    for matrix in shapes.matrices:
        lora = partial(matmul.lora, outputs=matrix.outputs, columns=matrix.columns)
        yield "lora", partial(lora, rows=few, rank=LORA_RANK_ALIGNMENT)
    for experts in shapes.experts:
        yield "route", partial(routing.route, router=experts.router)
        yield (
            "experts",
            partial(
                matmul.experts,
                layout=experts.gate_up.layout,
                down_layout=experts.down.layout,
                rows=sorted({*sizes, most}),
                count=experts.router.count,
                top_k=experts.router.routing.top_k,
                hidden=experts.gate_up.columns,
                width=experts.down.columns,
                activation=experts.activation,
                biased=experts.biased,
                weigh_inputs=experts.weigh_inputs,
            ),
        )
    yield "finite_rows", partial(rows.finite_rows, width=hidden)
    yield "best_tokens", partial(rows.best_tokens, width=max(shapes.head.outputs, 10))
    yield "sample", partial(rows.sample, rows=8, width=max(shapes.vocabulary, 2))


def _row_checks(shapes: ModelShapes, few: int) -> Iterator[tuple[str, Check]]:
    yield "embed", partial(rows.embed, width=shapes.hidden, scales=[shapes.embedding_scale])
    for width, float32 in shapes.norms:
        yield "rms_norm", partial(rows.norms, rows=few, width=width, float32=float32)
    for norm in shapes.group_norms:
        yield "group_norm", partial(rows.group_norm, rows=few, **vars(norm))
    for width, activation in shapes.mlps:
        activate = partial(rows.act_and_mul, rows=few, activation=activation)
        yield "act_and_mul", partial(activate, width=max(width, 2))
    for width, gate_width in shapes.gate_widths:
        gate = partial(rows.sigmoid_gate, width=width, gate_width=gate_width)
        yield "sigmoid_gate", partial(gate, rows=few)
    # Any model may come to need these two, through an adapter.
    yield "scaled_add", partial(rows.scaled_add, rows=few, width=shapes.hidden)
    yield "copy_rows", partial(rows.copy_rows, rows=few, width=shapes.hidden)


def _scenes(shapes: ModelShapes, most: int) -> Iterator[Scene]:
    """Decodes beside a whole prompt and a later chunk; then drafts, which are attended apart."""
    length = min(shapes.max_length, 3 * _LONG)
    chunk = max(min(most, length), 2)
    later = max(chunk // 4, 2)
    mixed = [(1, 1), (1, length), (chunk, chunk), (later, max(length // 2, later))]
    for scene in shapes.attention:
        yield replace(scene, sequences=mixed)
        yield replace(scene, sequences=[(2, max(length, 2)), (2, 2)])
