"""A candidate against the kernel whose work it would do: the same results, and which is faster."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwell.kernels.arguments import AttentionOptions
from shardwell.kernels.cache import FP8
from shardwell.kernels.candidates import CANDIDATES, Candidate, Method
from shardwell.kernels.conformance.attention import Scene, packed_batch, writer
from shardwell.kernels.conformance.model import ExpertShapes, MatrixShape, ModelShapes
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.shapes import BLOCK_SIZE

#: The conformance cases that reach each method, if it is preferred for any number of rows.
CASES: dict[Method, tuple[str, ...]] = {
    "scaled_mm": tuple(f"linear, fp8 {how}" for how in ("by row", "by group", "by block", "apart")),
    "grouped_mm": ("experts, dense", "experts, GELU"),
    "cudnn": ("attention, prefill",),
    "cudnn_context": ("attention, long context",),
    "pipelined_decode": ("attention, decode", "attention, fp8 cache", "attention, latent"),
    "dependent_launch": ("linear, int4", "experts, fp8", "attention, decode", "route"),
}

_MARGIN = 0.99  # a candidate that gains less may owe it to noise
_ROUND_S, _CONTEST_S = 0.002, 0.3
_LONG_CONTEXT = 1024  # in a shorter one, a program has too few tiles of keys to pipeline
_BEYOND_CACHE = 1 << 26  # elements of K and V that no L2 cache holds

Run = Callable[[], Sequence[Tensor]]
Work = Callable[[int], Run]  # for a number of rows; the weights are shared


class Times(NamedTuple):
    rows: int
    usual_s: float
    candidate_s: float

    @property
    def won(self) -> bool:
        return self.candidate_s < _MARGIN * self.usual_s

    def __str__(self) -> str:
        candidate, usual = self.candidate_s * 1e6, self.usual_s * 1e6
        return f"{candidate:,.1f} us against {usual:,.1f} us, at {self.rows:,} rows"


def entrants(shapes: ModelShapes, method: Method) -> dict[str, int]:
    """The method's candidates that this model could use, and the rows at which each is timed."""
    most = shapes.max_tokens
    if method in ("cudnn", "cudnn_context"):
        most = min(most, shapes.max_length - (method == "cudnn_context"))
    return {
        name: min(_typical_rows(candidate), most)
        for name, candidate in CANDIDATES.items()
        if candidate.method == method and candidate.least <= most and _parts(shapes, method)
    }


def _typical_rows(candidate: Candidate) -> int:
    # cuDNN's prompt is one that it has to pad by the usual share.
    fixed = {"cudnn": 7500, "cudnn_context": 7500, "pipelined_decode": 32, "dependent_launch": 4}
    return fixed.get(candidate.method) or min(candidate.most // 2, 4096)


def hold(trial: Trial, shapes: ModelShapes, method: Method) -> dict[str, Times]:
    """Times for each of the ``entrants``. Raises if any of them fails or gives other results."""
    works = [part(trial) for part in _parts(shapes, method)]
    found = {}
    for name, rows in entrants(shapes, method).items():
        runs = [work(rows) for work in works]
        found[name] = _contest(trial, name, rows, partial(_run_all, runs))
    return found


def _run_all(runs: Sequence[Run]) -> list[Tensor]:
    return [result for run in runs for result in run()]


def _contest(trial: Trial, name: str, rows: int, run: Run) -> Times:
    kernels = trial.kernels

    def side(preferred: list[str], repeats: int = 1) -> tuple[Tensor, ...]:
        kernels.prefer(preferred)
        for _ in range(repeats - 1):
            run()
        return tuple(run())

    expected = side([])
    torch.cuda.synchronize(kernels.device)
    repeats = min(int(_ROUND_S / _seconds(partial(side, []), kernels.device)) + 1, 32)
    sides: list[Callable[[], tuple[Tensor, ...]]] = [
        partial(side, preferred, repeats) for preferred in ([], [name])
    ]
    # As it will be served, so that a launch's cost on the host counts only where it does there.
    if kernels.capturable and kernels.bucket(rows):
        sides = [kernels.capture(each) for each in sides]
    for actual, usual in zip(sides[1](), expected, strict=True):
        finite = usual.isfinite().all(1)
        trial.equal(actual.isfinite().all(1), finite)
        trial.close(actual[finite], usual[finite])

    # In turns, so that a clock that rises or falls meanwhile favours neither.
    rounds, end = list[list[float]](), time.perf_counter() + _CONTEST_S
    while not rounds or time.perf_counter() < end:
        rounds.append([_seconds(each, kernels.device) / repeats for each in sides])
    return Times(rows, *map(min, zip(*rounds, strict=True)))


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """Until the device has finished. It must be idle at the start."""
    start = time.perf_counter()
    run()
    torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _parts(shapes: ModelShapes, method: Method) -> list[Callable[[Trial], Work]]:
    """The work of a model that the method may change."""
    if method == "scaled_mm":
        fp8 = [matrix for matrix in shapes.matrices if matrix.layout.kind == "fp8"]
        # Only the weights tell whether blocks share their scales, so the other kind is tried too.
        others = [
            MatrixShape(replace(layout, block_rows=1 if layout.block_rows > 1 else 128), 128, 640)
            for layout in dict.fromkeys(matrix.layout for matrix in fp8)
            if layout.group_size == 128
        ]
        return [partial(_linear, matrix, False) for matrix in fp8 + others]
    if method == "grouped_mm":
        return [
            partial(_experts, each)
            for each in shapes.experts
            if each.gate_up.layout.kind == "dense" and not (each.biased or each.weigh_inputs)
        ]
    if method in ("cudnn", "cudnn_context"):
        return [
            partial(_prompt, scene)
            if method == "cudnn"
            else partial(_later_chunk, scene, shapes.max_length)
            for scene in shapes.attention
            if scene.heads.head_dim <= 128 and not (scene.fp8 or scene.sinks or scene.soft_cap)
        ]
    length = min(shapes.max_length, 4 * _LONG_CONTEXT)
    if method == "pipelined_decode":
        scenes = shapes.attention if length >= _LONG_CONTEXT else ()
        return [partial(_decodes, scene, length) for scene in scenes]
    return [
        *(partial(_decodes, scene, min(length, 256)) for scene in shapes.attention),
        *(partial(_linear, matrix, True) for matrix in shapes.matrices),
        *(partial(_experts, each) for each in shapes.experts),
    ]


def _inputs(trial: Trial, rows: int, columns: int) -> Tensor:
    x = trial.activations(rows, columns)
    x[1:2, -1] = torch.nan  # which must reach its own row, and no other
    return x


def _linear(shape: MatrixShape, chained: bool, trial: Trial) -> Work:
    """If ``chained``, between kernels that write its input and read its output."""
    kernels, gain = trial.kernels, trial.gains(shape.columns, False)
    matrix = kernels.pack(shape.layout.draw(trial, shape.outputs, shape.columns))

    def run(x: Tensor) -> list[Tensor]:
        y = kernels.linear(kernels.rms_norm(x, gain, 1e-5) if chained else x, matrix)
        return [kernels.act_and_mul(y, "relu2") if chained else y]

    return lambda rows: partial(run, _inputs(trial, rows, shape.columns))


def _experts(shapes: ExpertShapes, trial: Trial) -> Work:
    kernels, count = trial.kernels, shapes.router.count
    gate_up, down = (
        kernels.pack_experts([drawn[index % len(drawn)] for index in range(count)])
        for side in (shapes.gate_up, shapes.down)
        for drawn in [[side.layout.draw(trial, side.outputs, side.columns) for _ in range(3)]]
    )

    def run(x: Tensor, logits: Tensor) -> list[Tensor]:
        ids, weights = kernels.route(logits, shapes.router.routing)
        return [kernels.experts(x, ids, weights, gate_up, down, shapes.activation)]

    def work(rows: int) -> Run:
        logits = trial.activations(rows, count)
        logits[:, count // 2] = -9  # one expert is idle
        return partial(run, _inputs(trial, rows, shapes.gate_up.columns), logits)

    return work


def _prompt(scene: Scene, trial: Trial) -> Work:
    """No longer than the window, beyond which it would never reach cuDNN."""

    def work(rows: int) -> Run:
        length = min(rows, scene.window or rows)
        return _attention(trial, scene, [(length, length)])

    return work


def _later_chunk(scene: Scene, max_length: int, trial: Trial) -> Work:
    """The third of a prompt, if the model and its window allow one so long."""

    def work(rows: int) -> Run:
        length = min(3 * rows, max_length, scene.window or max_length)
        return _attention(trial, scene, [(min(rows, max(length - 1, 1)), length)])

    return work


def _decodes(scene: Scene, length: int, trial: Trial) -> Work:
    most = max(_BEYOND_CACHE * BLOCK_SIZE // (scene.heads.block_elements * length), 1)
    return lambda rows: _attention(trial, scene, [(1, length)] * min(rows, most))


def _attention(trial: Trial, scene: Scene, sequences: list[tuple[int, int]]) -> Run:
    kernels, heads = trial.kernels, scene.heads
    batch, blocks = packed_batch(trial, sequences)
    cache = kernels.allocate_cache(blocks, heads, FP8 if scene.fp8 else None)
    past = cache.pages.view(torch.float8_e4m3fn if scene.fp8 else kernels.dtype)
    past.copy_(torch.randn(past.shape, dtype=kernels.dtype, device=kernels.device))
    write = writer(trial, scene, sequences[0][1])
    inputs = [trial.activations(len(batch.token_ids), width) for width in scene.widths]
    sinks = trial.gains(heads.num_heads, True) if scene.sinks else None
    options = AttentionOptions(scene.window, scene.chunked, scene.scale, scene.soft_cap, sinks)
    return lambda: [
        kernels.attention(write(kernels, inputs, cache, batch), cache, batch, heads, options)
    ]
