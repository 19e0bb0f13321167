"""Each kernel's time at the sizes of real models, against the device's limit.

The models are Llama-3.1-8B, Qwen3-30B-A3B for experts, Qwen3.5-9B for Gated DeltaNet, Nemotron-H-8B
for Mamba-2, Gemma 4 for wide heads and an eighth of DeepSeek-V3 for a latent cache. The limit is
the longer of moving the kernel's bytes and doing its arithmetic.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch

from shardwell.cluster.gpu_check.findings import Finding
from shardwell.cluster.gpu_check.limits import measure_limits
from shardwell.cluster.gpu_check.rig import Cases, Rig
from shardwell.kernels.arguments import LoraBank, NormGroups, SamplingRows
from shardwell.kernels.cache import FP8
from shardwell.kernels.conformance.attention import Scene, make_batch, packed_batch, writer
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.recurrent import mixer, state_batch
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.interface import Kernels
from shardwell.kernels.reference import ReferenceKernels
from shardwell.kernels.shapes import BLOCK_SIZE, UNPACKED_ROWS, HeadLayout, Routing, StateLayout

_LAYOUTS = {
    "dense": (0, 16),
    "int4": (128, 4.25),
    "int8": (0, 8),
    "fp4": (16, 4.5),
    "fp8": (128, 8.25),
}  # group, bits
_BEYOND_CACHE = 200 << 20  # weights are used in turn until they add up to this


class TimedCall(NamedTuple):
    label: str
    run: Callable[[], object]
    bytes: float
    flops: float = 0


class KernelSizes(NamedTuple):
    hidden: int
    mlp: int
    vocabulary: int
    heads: HeadLayout
    rows: tuple[int, ...]
    context: int
    experts: tuple[int, int, int, int]  # how many, top-k, hidden, width
    state: StateLayout
    mamba: StateLayout
    wide: HeadLayout
    latent: HeadLayout


_REAL = KernelSizes(
    4096,
    14336,
    128_256,
    HeadLayout(32, 8, 128, 4),
    (1, 32, 256, 8192),
    32_768,
    (128, 8, 2048, 768),
    StateLayout(HeadLayout(32, 16, 128, 2), 128, 4),
    StateLayout(HeadLayout(128, 8, 128, 16), 64, 4),
    HeadLayout(32, 4, 512, 8),
    HeadLayout(16, 1, 576, 128, latent=512),
)
_TINY = KernelSizes(
    128,
    16,
    301,
    HeadLayout(2, 1, 16, 2),
    (1, 4),
    32,
    (3, 2, 32, 16),
    StateLayout(HeadLayout(2, 1, 16, 2), 8, 4),
    StateLayout(HeadLayout(2, 1, 16, 2), 8, 4),
    HeadLayout(1, 1, 32, 1),
    HeadLayout(2, 1, 24, 2, latent=16),
)


def cases(rig: Rig) -> Cases:
    sizes = _TINY if rig.tiny else _REAL
    latent = Scene(sizes.latent, (), query_dim=sizes.latent.head_dim // 3)
    works: dict[str, Callable[[Trial, KernelSizes], Iterator[TimedCall]]] = {
        **{f"linear, {kind}": partial(_linear, kind) for kind in _LAYOUTS},
        "attention": partial(_attention, Scene(sizes.heads, ())),
        "attention, fp8 cache": partial(_attention, Scene(sizes.heads, (), fp8=True)),
        "attention, wide heads": partial(_attention, Scene(sizes.wide, ())),
        "attention, latent": partial(_attention, latent),
        "gated_delta": partial(_recurrent, False),
        "mamba": partial(_recurrent, True),
        "experts": partial(_experts, "dense"),
        **{f"experts, {kind}": partial(_experts, kind) for kind in ("fp4", "fp8")},
        "lora": _lora,
        "row-wise": _row_wise,
        "sampling": _sampling,
    }
    return {"limits": partial(_limits, rig)} | {
        name: partial(_time, rig, name, work) for name, work in works.items()
    }


def _limits(rig: Rig) -> Iterator[Finding]:
    limits = measure_limits(rig)
    yield Finding("memory bandwidth", value=limits.bytes_per_s / 1e9, unit="GB/s")
    yield Finding("matmul", value=limits.flops / 1e12, unit="TFLOP/s")


def _time(
    rig: Rig, name: str, works: Callable[[Trial, KernelSizes], Iterator[TimedCall]]
) -> Iterator[Finding]:
    limits, calls = measure_limits(rig), 1 if rig.tiny else 8
    kernels: Kernels[Any, Any] = ReferenceKernels()
    if rig.device == "cuda":
        from shardwell.kernels.gpu import GpuKernels

        kernels = GpuKernels(getattr(torch, rig.dtype))
    for work in works(Trial(kernels), _TINY if rig.tiny else _REAL):

        def repeat(work: TimedCall = work) -> None:
            for _ in range(calls):
                work.run()

        replay = kernels.capture(repeat)  # so that the host's time for a launch does not count
        seconds = min(rig.seconds(replay, calls) for _ in range(1 if rig.tiny else 3)) / calls
        del replay
        memory, arithmetic = work.bytes / limits.bytes_per_s, work.flops / limits.flops
        bound = "bandwidth" if memory >= arithmetic else "matmul rate"
        detail = f"{max(memory, arithmetic) / seconds:.0%} of the {bound}"
        yield Finding(f"{name}: {work.label}", detail=detail, value=seconds * 1e6, unit="us")


def _linear(kind: str, trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    (group, bits), outputs, columns = _LAYOUTS[kind], 2 * sizes.mlp, sizes.hidden
    weight, size = Layout(kind, group).draw(trial, outputs, columns), outputs * columns * bits / 8
    matrices = cycle(
        [trial.kernels.pack(weight) for _ in range(min(int(_BEYOND_CACHE // size) + 1, 4))]
    )

    def multiply(x: torch.Tensor) -> None:
        trial.kernels.linear(x, next(matrices))

    # Just below the size at which it is unpacked for cuBLAS, a matrix is at its slowest.
    for rows in sorted({*sizes.rows, min(UNPACKED_ROWS - 1, sizes.rows[-1])}):
        run = partial(multiply, trial.activations(rows, columns))
        moved = size + 2 * rows * (outputs + columns)
        yield TimedCall(f"{rows} rows", run, moved, 2 * rows * outputs * columns)


def _attention(scene: Scene, trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    kernels, heads, context, chunk = trial.kernels, scene.heads, sizes.context, sizes.rows[-1]
    both = heads.num_heads * (heads.head_dim + heads.value_dim)  # a token's query and its result
    stored = heads.block_elements // BLOCK_SIZE * (1 if scene.fp8 else 2)  # a token's bytes
    store, streams = writer(trial, scene, context), sizes.rows[-2]
    inputs = [trial.activations(chunk, width) for width in scene.widths]
    for label, sequences in {
        f"one decode at {context:,}": [(1, context)],
        f"{streams} decodes at {context // 32:,}": [(1, context // 32)] * streams,
        f"a prompt of {chunk:,}": [(chunk, chunk)],
        f"a chunk of {chunk:,} up to {context:,}": [(chunk, context)],
    }.items():
        batch, blocks = packed_batch(trial, sequences)
        cache = kernels.allocate_cache(blocks, heads, FP8 if scene.fp8 else None)
        for start in range(0, blocks * BLOCK_SIZE, chunk):  # zeros would flatter the tensor cores
            end = min(start + chunk, blocks * BLOCK_SIZE)
            filling = make_batch(trial, torch.arange(blocks)[None], [(0, start, end)])
            filling.rope_rows.remainder_(context)
            store(kernels, [x[: end - start] for x in inputs], cache, filling)
        tokens = len(batch.token_ids)
        write = partial(store, kernels, [x[:tokens] for x in inputs], cache, batch)
        scores = sum(new * (length - (new - 1) / 2) for new, length in sequences)
        moved = stored * sum(length for _, length in sequences) + 2 * tokens * both
        yield TimedCall(
            label,
            partial(kernels.attention, write(), cache, batch, heads),
            moved,
            2 * scores * both,
        )
    moved = tokens * (2 * sum(scene.widths) + 2 * heads.num_heads * heads.head_dim + stored)
    yield TimedCall(f"RoPE and cache write, {tokens} rows", write, moved)


def _recurrent(mamba: bool, trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    kernels, streams, chunk = trial.kernels, sizes.rows[-2], sizes.rows[-1]
    layout = sizes.mamba if mamba else sizes.state
    blocks = layout.num_blocks(kernels.allocate_cache(1, sizes.heads).pages.nbytes)
    cache = kernels.allocate_cache(streams * blocks, sizes.heads)
    cache.pages.zero_()
    tables, mix = torch.arange(streams * blocks).view(streams, -1), mixer(trial, layout, mamba)
    qkvz = trial.activations(chunk, layout.channels + layout.value_width)
    ba = trial.activations(chunk, (1 if mamba else 2) * layout.heads.num_heads)
    for label, sequences in {
        "one decode": [(1, 2)],
        f"{streams} decodes": [(1, 2)] * streams,
        f"a prompt of {chunk:,}": [(chunk, chunk)],
    }.items():
        batch = state_batch(trial, tables, sequences)
        tokens = len(batch.token_ids)
        run = partial(mix, kernels, qkvz[:tokens], ba[:tokens], cache, batch)
        moved = 8 * layout.floats * len(sequences) + qkvz[:tokens].nbytes
        moved += 2 * tokens * layout.value_width
        yield TimedCall(label, run, moved, (5 if mamba else 7) * tokens * layout.recurrent_floats)


def _experts(kind: str, trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    kernels, (count, top_k, hidden, width) = trial.kernels, sizes.experts
    group, bits = _LAYOUTS[kind]
    stacks = [
        kernels.pack_experts([Layout(kind, min(group, width)).draw(trial, *sides)] * count)
        for sides in ((2 * width, hidden), (hidden, width))
    ]
    for rows in sizes.rows:
        route = partial(kernels.route, trial.activations(rows, count), Routing(top_k))
        ids, weights = route()
        used, size = len(ids.cpu().unique()), 3 * hidden * width
        run = partial(kernels.experts, trial.activations(rows, hidden), ids, weights, *stacks)
        yield TimedCall(
            f"{rows} rows", run, used * size * bits / 8 + 4 * rows * hidden, 2 * rows * top_k * size
        )
    yield TimedCall(f"routing, {rows} rows", route, rows * (2 * count + 8 * top_k))


def _lora(trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    hidden, rank = sizes.hidden, 16
    bank = LoraBank(trial.activations(2, rank, hidden), trial.activations(2, hidden, rank, scale=0))
    for rows in sizes.rows:
        y, x = trial.activations(2, rows, hidden)
        run = partial(
            trial.kernels.add_lora, y, x, bank, trial.indices(torch.arange(rows) * 2 // rows)
        )
        yield TimedCall(
            f"{rows} rows", run, hidden * (6 * rows + 4 * rank), 4 * rows * rank * hidden
        )


def _row_wise(trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    kernels, hidden = trial.kernels, sizes.hidden

    def normalize(x: torch.Tensor, groups: NormGroups) -> None:
        kernels.normalize_groups(x, kernels.sum_squares(x, groups), groups)

    for rows in sizes.rows[0], sizes.rows[-1]:
        (x, residual), gain = trial.activations(2, rows, hidden), trial.activations(hidden)
        table = kernels.pack(Layout("dense").draw(trial, rows, hidden))
        gate_up = trial.activations(1, 2 * sizes.mlp).repeat(rows, 1)
        embed = partial(kernels.embed, trial.indices(torch.arange(rows)), table, 0)
        yield TimedCall(f"embed, {rows} rows", embed, 2 * x.nbytes)
        norm = partial(kernels.add_rms_norm, x, residual, gain, 1e-5)
        yield TimedCall(f"add_rms_norm, {rows} rows", norm, 4 * x.nbytes)
        activate = partial(kernels.act_and_mul, gate_up)
        yield TimedCall(f"silu_mul, {rows} rows", activate, 1.5 * gate_up.nbytes)
        gelu = partial(activate, "gelu_tanh")
        yield TimedCall(f"gelu_mul, {rows} rows", gelu, 1.5 * gate_up.nbytes)
        gate = partial(kernels.sigmoid_gate, x, residual)
        yield TimedCall(f"sigmoid_gate, {rows} rows", gate, 3 * x.nbytes)
        add = partial(kernels.scaled_add, x, residual, 0.5, 0.5)
        yield TimedCall(f"scaled_add, {rows} rows", add, 3 * x.nbytes)
        groups = NormGroups(trial.indices(torch.tensor([[0, 0, hidden, hidden]])), gain, 1e-5)
        yield TimedCall(f"group_norm, {rows} rows", partial(normalize, x, groups), 3 * x.nbytes)
        yield TimedCall(f"finite_rows, {rows} rows", partial(kernels.finite_rows, x), x.nbytes)


def _sampling(trial: Trial, sizes: KernelSizes) -> Iterator[TimedCall]:
    kernels, width = trial.kernels, sizes.vocabulary
    for rows in dict.fromkeys((sizes.rows[0], sizes.rows[-2])):
        logits = trial.normal(rows, width).to(kernels.device) * 3
        yield TimedCall(
            f"greedy, {rows} rows", partial(kernels.best_tokens, logits, width, 0), logits.nbytes
        )
        ones, keys = logits.new_ones(rows), torch.arange(rows, device=kernels.device)
        for label, top_k, top_p in ("no filter", 0, 1.0), ("top-k and top-p", 50, 0.9):
            settings = SamplingRows(ones, (ones * top_k).int(), ones * top_p, ones * 0, keys)
            yield TimedCall(
                f"{label}, {rows} rows", partial(kernels.sample, logits, settings), logits.nbytes
            )
