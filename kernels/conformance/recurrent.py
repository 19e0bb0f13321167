"""Checks of Gated DeltaNet and Mamba-2, and of the states that they keep in cache blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwell.kernels.arguments import Batch, DeltaWeights, MambaWeights
from shardwell.kernels.cache import FP8, KvCache
from shardwell.kernels.conformance.pages import POISON, Pages
from shardwell.kernels.conformance.trial import Check, Trial
from shardwell.kernels.interface import Kernels
from shardwell.kernels.shapes import BLOCK_SIZE, PADDING_BLOCK, HeadLayout, StateLayout


@dataclass(frozen=True)
class StateScene:
    layout: StateLayout
    cache_heads: HeadLayout  # of the model's attention, which sets the size of a block
    sequences: Sequence[tuple[int, int]]  # (new tokens, length), those with one new token first
    padding: int = 0  # rows before those, which race with each other on PADDING_BLOCK
    first_block: int = 0  # blocks below this are allocated but never touched
    mamba: bool = False
    shared_pages: bool = False
    fp8_pages: bool = False  # attention has an FP8 cache, so blocks are smaller
    kept: Sequence[int] = ()  # the tokens are drafts, and the states take in only this many


def draw_weights(trial: Trial, layout: StateLayout) -> DeltaWeights:
    """Random weights, with heads whose states decay at rates from very slow to very fast."""
    heads = layout.heads.num_heads
    conv, dt_bias, norm = (
        trial.normal(*shape).to(trial.kernels.device)
        for shape in ((layout.channels, layout.conv_width), (heads,), (layout.value_dim,))
    )
    a_log = torch.linspace(-5, 1, heads).to(trial.kernels.device)
    return DeltaWeights(conv / 2, a_log, dt_bias, norm, 1e-6)


def mixer(
    trial: Trial, layout: StateLayout, mamba: bool
) -> Callable[[Kernels[Any, Any], Tensor, Tensor, KvCache, Batch], Tensor]:
    """``mamba`` or ``gated_delta``, with random weights."""
    delta = draw_weights(trial, layout)
    if not mamba:
        return lambda kernels, *inputs: kernels.gated_delta(*inputs, layout, delta)
    bias, skip = (trial.gains(size, True) for size in (layout.channels, layout.heads.num_heads))
    weights = MambaWeights(delta.conv, bias, delta.a_log, delta.dt_bias, skip)
    return lambda kernels, *inputs: kernels.mamba(*inputs, layout, weights)


def state_batch(trial: Trial, tables: Tensor, sequences: Sequence[tuple[int, int]]) -> Batch:
    """A step of (new tokens, length) pairs. The first has the last row of ``tables``, and so on."""
    sizes = [new for new, _ in sequences]
    unused, decodes = trial.indices([-1] * sum(sizes)), sizes.count(1)
    return Batch(
        token_ids=unused,
        rope_rows=unused,
        cache_slots=unused,
        adapter_ids=unused,
        query_starts=trial.indices([0, *accumulate(sizes)]),
        seq_lens=trial.indices([length for _, length in sequences]),
        table_rows=trial.indices(range(len(sizes) - 1, -1, -1)),
        block_tables=trial.indices(tables),
        num_decodes=decodes,
        chunks=tuple(sequences[decodes:]),
    )


def recur(trial: Trial, scene: StateScene) -> None:
    """Run a step on states in scattered blocks, among NaN, and compare the states too."""
    layout, heads, count = scene.layout, scene.layout.heads, len(scene.sequences)
    dtype = FP8 if scene.fp8_pages else trial.kernels.dtype
    size = layout.num_blocks(scene.cache_heads.block_elements * dtype.itemsize)
    # Block 0 is for padding, and one more belongs to no sequence.
    shuffled = torch.randperm(count * size + 1, generator=trial.generator) + 1
    bystander, owned = int(shuffled[0]), shuffled[1:].view(count, size)
    mix = mixer(trial, layout, scene.mamba)
    sequences = [(1, 1)] * scene.padding + list(scene.sequences)
    tokens = sum(new for new, _ in sequences)
    qkvz = trial.activations(tokens, layout.channels + layout.value_width)
    ba = trial.activations(tokens, (1 if scene.mamba else 2) * heads.num_heads, scale=2)
    ba[-1, 0], ba[-1, -1] = -200, 200  # their exponentials overflow float32
    states = [
        (
            blocks,
            trial.normal(heads.num_heads, heads.head_dim, layout.value_dim),
            trial.normal(layout.conv_width - 1, layout.channels),
        )
        for blocks, (new, length) in zip(owned, scene.sequences, strict=True)
        if length > new
    ]

    def run(kernels: Kernels[Any, Any], first_block: int) -> list[Tensor]:
        shape = first_block, len(shuffled) + 1, scene.cache_heads, dtype
        pages = Pages(kernels, *shape, shared=scene.shared_pages)
        cache = pages.cache
        for blocks, recurrent, conv in states:
            kernels.write_state(cache, blocks + first_block, layout, recurrent, conv)
        tables = torch.full((len(sequences), size + 1), 2**26)  # stale entries are out of bounds
        tables[:count, :size], tables[count:] = owned.flip(0) + first_block, PADDING_BLOCK
        batch = state_batch(trial, tables, sequences)
        if scene.kept:
            batch = replace(batch, kept=trial.indices([0] * count), deferred=[])
        found = [mix(kernels, qkvz, ba, cache, batch)[scene.padding :]]
        if batch.kept is not None and batch.deferred:
            batch.kept.copy_(trial.indices(scene.kept))
            batch.deferred[0]()
        untouched = cache.pages[first_block + bystander]
        trial.equal(untouched, torch.full_like(untouched, POISON))
        pages.check_margins(trial)
        for blocks in owned:
            recurrent, conv = kernels.read_state(cache, blocks + first_block, layout)
            found += [recurrent.flatten(1), conv]
        return found

    results = run(trial.kernels, scene.first_block), run(trial.reference, 0)
    for actual, expected in zip(*results, strict=True):
        trial.close(actual, expected)


def _tiny_scenes() -> dict[str, StateScene]:
    small = HeadLayout(1, 1, 16, 1)  # blocks of 1 KiB in a 16-bit type
    even = StateLayout(HeadLayout(2, 1, 16, 2), 8, 4)
    uneven = StateLayout(HeadLayout(3, 2, 12, 3, group_offset=2), 24, 4)
    return {
        "gated_delta, decode": StateScene(even, small, [(1, 1), (1, 9)], shared_pages=True),
        "gated_delta, uneven heads": StateScene(uneven, small, [(1, 2), (2, 2), (2, 7)]),
        "gated_delta, prefill": StateScene(StateLayout(small, 16, 3), small, [(9, 9), (18, 40)]),
        "gated_delta, drafts": StateScene(even, small, [(2, 5), (4, 9)], kept=(2, 1)),
        "mamba": StateScene(
            replace(uneven, value_dim=8), small, [(1, 2), (2, 2), (9, 12)], mamba=True
        ),
    }


def _real_scenes() -> dict[str, StateScene]:
    attention = HeadLayout(16, 4, 256, 4)
    qwen = StateLayout(HeadLayout(32, 16, 128, 2), 128, 4)
    shard = StateLayout(HeadLayout(16, 6, 128, 3, group_offset=1), 128, 4)
    nemotron = StateLayout(HeadLayout(43, 4, 128, 16, group_offset=11), 80, 4)
    mixed = [(1, 1), (1, 2049), (600, 600), (2, 70), (257, 1500)]
    decodes = StateScene(qwen, attention, [(1, 1 + index % 3) for index in range(40)])
    beyond_32_bits = 2**31 // (BLOCK_SIZE * 4 * 256)
    return {
        "gated_delta, decode": replace(decodes, padding=8, shared_pages=True),
        "gated_delta, prefill": StateScene(qwen, attention, mixed),
        "gated_delta, uneven heads": StateScene(shard, HeadLayout(8, 3, 100, 3), mixed),
        "gated_delta, 64-bit offsets": replace(decodes, first_block=beyond_32_bits),
        "gated_delta, drafts": StateScene(qwen, attention, [(5, 9), (12, 70)], kept=(5, 9)),
        "mamba": StateScene(nemotron, attention, mixed, padding=2, mamba=True),
    }


def checks(tiny: bool) -> dict[str, Check]:
    scenes = _tiny_scenes() if tiny else _real_scenes()
    return {name: partial(recur, scene=scene) for name, scene in scenes.items()}
