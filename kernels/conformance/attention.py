"""Checks of RoPE, the cache write and attention. Each back end has its own cache layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwell.kernels.arguments import AttentionOptions, Batch, HeadNorm, Rope
from shardwell.kernels.cache import FP8, KvCache, decode
from shardwell.kernels.conformance.pages import Pages
from shardwell.kernels.conformance.trial import Check, Trial
from shardwell.kernels.interface import Kernels
from shardwell.kernels.shapes import BLOCK_SIZE, FP8_MAX, HeadLayout

_FP8_SCALES = 0.37, 0.011  # with the second, some values saturate


@dataclass(frozen=True)
class Scene:
    heads: HeadLayout
    sequences: Sequence[tuple[int, int]]  # (new tokens, length), those with one new token first
    window: int = 0
    pairs: int = 0  # that RoPE turns; 0 for all
    interleaved: bool = False
    head_norm: bool = False
    float32_norms: bool = False
    scale: float | None = None
    first_block: int = 0  # blocks below this are allocated but never touched
    chunked: bool = False
    soft_cap: float = 0.0
    sinks: bool = False
    span: int = 0
    query_scales: bool = False
    value_norm: bool = False  # with ``head_norm``
    keys_as_values: bool = False
    query_dim: int = 0  # for a latent cache, before the matrix of the keys is absorbed
    fp8: bool = False
    shared_pages: bool = False

    @property
    def widths(self) -> list[int]:
        """Of the activations that the cache is written from."""
        heads = self.heads
        if heads.latent:
            return [
                heads.num_heads * self.query_dim,
                heads.num_heads * heads.latent,
                heads.head_dim,
            ]
        cached = heads.num_kv_heads * (1 if self.keys_as_values else 2)
        return [(heads.num_heads + cached) * heads.head_dim]


def make_batch(trial: Trial, tables: Tensor, spans: list[tuple[int, int, int]]) -> Batch:
    """A step that computes the positions ``begin`` to ``end`` of each (table row, begin, end)."""
    positions = torch.cat([torch.arange(begin, end) for _, begin, end in spans])
    owners = torch.cat([torch.full((end - begin,), row) for row, begin, end in spans])
    sizes = [end - begin for _, begin, end in spans]
    decodes = next((index for index, size in enumerate(sizes) if size > 1), len(sizes))
    slots = tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return Batch(
        token_ids=trial.indices(torch.zeros_like(positions)),
        rope_rows=trial.indices(positions),
        cache_slots=trial.indices(slots),
        adapter_ids=trial.indices(torch.full_like(positions, -1)),
        query_starts=trial.indices([0, *accumulate(sizes)]),
        seq_lens=trial.indices([end for _, _, end in spans]),
        table_rows=trial.indices([row for row, _, _ in spans]),
        block_tables=trial.indices(tables),
        num_decodes=decodes,
        chunks=tuple((end - begin, end) for _, begin, end in spans[decodes:]),
    )


def packed_batch(trial: Trial, sequences: Sequence[tuple[int, int]]) -> tuple[Batch, int]:
    """For (new tokens, length) of each sequence; and how many blocks they take."""
    counts = [-(-length // BLOCK_SIZE) for _, length in sequences]
    firsts = torch.tensor([0, *accumulate(counts)])
    tables = firsts[:-1, None] + torch.arange(max(counts))
    spans = [(row, length - new, length) for row, (new, length) in enumerate(sequences)]
    return make_batch(trial, tables, spans), sum(counts)


def writer(
    trial: Trial, scene: Scene, length: int
) -> Callable[[Kernels[Any, Any], Sequence[Tensor], KvCache, Batch], Tensor]:
    """``rope_and_cache`` or ``cache_latent``, with random angles for ``length`` positions."""
    heads, device = scene.heads, trial.kernels.device
    angles = trial.normal(length, scene.pairs or (heads.head_dim - heads.latent) // 2).to(device)
    gains = [trial.gains(heads.value_dim, scene.float32_norms, spread=0.3, mean=1) for _ in "qk"]
    scales = (trial.normal(length) * 0.3 + 1).to(device) if scene.query_scales else None
    rope = Rope(angles.cos(), angles.sin(), scene.interleaved, scene.span, scales)
    norm = HeadNorm(gains[0], gains[1], 1e-6, scene.value_norm) if scene.head_norm else None

    def write(
        kernels: Kernels[Any, Any], inputs: Sequence[Tensor], cache: KvCache, batch: Batch
    ) -> Tensor:
        if not heads.latent:
            return kernels.rope_and_cache(inputs[0], cache, batch, heads, rope, norm)
        query, absorbed, latent = inputs
        return kernels.cache_latent(
            query, absorbed, latent, cache, batch, heads, rope, gains[0], 1e-6
        )

    return write


def attend(trial: Trial, scene: Scene) -> None:
    """Fill scattered blocks with each sequence's past and with NaN around it, then run a step."""
    heads, device = scene.heads, trial.kernels.device
    counts = [-(-length // BLOCK_SIZE) for _, length in scene.sequences]
    blocks = torch.randperm(sum(counts), generator=trial.generator)
    tables = torch.full((len(counts), max(counts) + 1), 2**26)  # stale entries are out of bounds
    for row, owned in enumerate(blocks.split(counts)):
        tables[-1 - row, : len(owned)] = owned
    rows = range(len(counts) - 1, -1, -1)

    write, width = writer(trial, scene, max(counts) * BLOCK_SIZE), sum(scene.widths)
    sinks = (trial.normal(heads.num_heads) * 2 + 2).to(device) if scene.sinks else None
    options = AttentionOptions(scene.window, scene.chunked, scene.scale, scene.soft_cap, sinks)
    everything = [(row, 0, count * BLOCK_SIZE) for row, count in zip(rows, counts, strict=True)]
    step = [(row, end - new, end) for row, (new, end) in zip(rows, scene.sequences, strict=True)]
    past = trial.activations(sum(counts) * BLOCK_SIZE, width)
    kept = tables.clone()
    for start, count, (row, begin, _) in zip(accumulate(counts), counts, step, strict=True):
        own = past[(start - count) * BLOCK_SIZE : start * BLOCK_SIZE]
        freed = max(options.oldest(begin), 0) // BLOCK_SIZE
        own[: freed * BLOCK_SIZE], own[begin:], kept[row, :freed] = torch.nan, torch.nan, 2**26
    new = trial.activations(sum(new for new, _ in scene.sequences), width)

    def fill(kernels: Kernels[Any, Any], first_block: int) -> tuple[Tensor, KvCache, Batch]:
        dtype = FP8 if scene.fp8 else kernels.dtype
        pages = Pages(
            kernels, first_block, len(blocks), heads, dtype, _FP8_SCALES, scene.shared_pages
        )
        for x, table, spans in (past, tables, everything), (new, kept, step):
            inputs = [part.contiguous() for part in torch.split(x, scene.widths, dim=1)]
            batch = make_batch(trial, table + first_block, spans)
            query = write(kernels, inputs, pages.cache, batch)
        pages.check_margins(trial)
        return query, pages.cache, batch

    actual, expected = fill(trial.kernels, scene.first_block), fill(trial.reference, 0)
    trial.close(actual[0], expected[0])
    if scene.fp8:
        # A number near a tie may round either way, which would show in attention's result.
        codes = trial.kernels.read_blocks(actual[1], blocks + scene.first_block, heads)
        _same_but_for_ties(trial, codes, trial.reference.read_blocks(expected[1], blocks, heads))
        trial.reference.write_blocks(expected[1], blocks, heads, codes)
    output = trial.kernels.attention(*actual, heads, options)
    trial.close(output, trial.reference.attention(*expected, heads, options), trial.kernels.dtype)


def _same_but_for_ties(trial: Trial, actual: Tensor, expected: Tensor) -> None:
    def place(codes: Tensor) -> Tensor:
        """Among the numbers of the type, in their order. NaN is far from all."""
        size = codes.int() & 0x7F
        return torch.where(size == 0x7F, 1000, torch.where(codes < 0x80, size, -size))

    gaps = (place(actual) - place(expected)).abs()
    rare = gaps.count_nonzero() < gaps.numel() / 100
    trial.equal(gaps, gaps.clamp(max=1 if rare else 0))


def _round_to_fp8(trial: Trial) -> None:
    """Every number of the type, each tie between two and its neighbours, and what lies beyond."""
    kernels, heads = trial.kernels, HeadLayout(1, 1, 64, 1)
    numbers = decode(torch.arange(0x7F, dtype=FP8))
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = torch.tensor([1e-5, 450, 464, 465, 480, 1e3, 1e4])
    x = torch.cat([numbers, ties, ties * (1 - 2**-7), ties * (1 + 2**-7), beyond])
    x = torch.cat([x, -x]).view(BLOCK_SIZE, -1).to(kernels.device, kernels.activation_dtype)
    cache = Pages(kernels, 0, 1, heads, FP8, (2.0, 4.0)).cache
    angles = torch.zeros(BLOCK_SIZE, 1, device=kernels.device)
    batch = make_batch(trial, torch.tensor([[0]]), [(0, 0, BLOCK_SIZE)])
    qkv = torch.cat([x, 2 * x, 4 * x], dim=1)
    kernels.rope_and_cache(qkv, cache, batch, heads, Rope(angles + 1, angles))
    expected = x.float().clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
    for stored in kernels.read_blocks(cache, trial.indices([0]), heads)[0, :, 0]:
        trial.equal(decode(stored), expected)

    # With one key to see, attention returns its value.
    options = AttentionOptions(window=1)
    trial.close(kernels.attention(x * 0, cache, batch, heads, options), (4 * expected).to(x.dtype))


def copy_blocks(trial: Trial, heads: HeadLayout) -> None:
    """What RoPE stored is read back, and can be moved both as values and as pages."""
    kernels, tokens = trial.kernels, 2 * BLOCK_SIZE
    qkv = trial.activations(tokens, heads.num_heads + 2 * heads.num_kv_heads, heads.head_dim)
    kv = qkv[:, heads.num_heads :].unflatten(1, (2, -1)).unflatten(0, (2, BLOCK_SIZE))
    expected = kv.permute(0, 2, 3, 1, 4).to(kernels.dtype)
    angles = torch.zeros(tokens, 1, device=kernels.device)
    cache = kernels.allocate_cache(6, heads)
    batch = make_batch(trial, torch.tensor([[3, 1]]), [(0, 0, tokens)])
    kernels.rope_and_cache(qkv.flatten(1), cache, batch, heads, Rope(angles + 1, angles))
    kernels.write_blocks(cache, trial.indices([0, 4]), heads, expected)
    pages = cache.pages
    trial.equal(trial.indices(pages.shape), trial.indices([6, expected[0].nbytes]))
    pages[5], pages[2] = pages[3], pages[1]
    for blocks in [3, 1], [0, 4], [5, 2]:
        trial.equal(kernels.read_blocks(cache, trial.indices(blocks), heads), expected)


def _tiny_scenes() -> dict[str, Scene]:
    pair, even = HeadLayout(2, 1, 16, 2), HeadLayout(4, 2, 16, 2)
    uneven = HeadLayout(5, 3, 24, 3, group_offset=2)
    return {
        "decode": Scene(even, [(1, 1), (1, 139), (1, 16)]),
        "prefill": Scene(HeadLayout(3, 1, 16, 3), [(1, 3), (45, 45), (2, 2), (24, 90)]),
        "long context": Scene(pair, [(3, 21)]),
        "uneven heads": Scene(uneven, [(1, 5), (23, 27)], pairs=5, head_norm=True),
        "window": Scene(HeadLayout(2, 1, 16, 7, 3), [(1, 40), (35, 47)], window=9),
        "freed blocks": Scene(
            HeadLayout(2, 1, 16, 2),
            [(1, 3), (1, 51), (34, 85)],
            window=20,
            head_norm=True,
            float32_norms=True,
            scale=0.4,
        ),
        "drafts": Scene(
            HeadLayout(2, 1, 16, 2), [(4, 150), (2, 2)], window=127, pairs=4, interleaved=True
        ),
        "sinks": Scene(
            HeadLayout(3, 2, 16, 2, 1), [(1, 1), (1, 139), (35, 40)], sinks=True, shared_pages=True
        ),
        "chunked": Scene(
            pair, [(1, 24), (1, 49), (34, 70)], 24, pairs=1, chunked=True, query_scales=True
        ),
        "keys as values": Scene(
            pair,
            [(1, 20), (3, 9)],
            pairs=3,
            span=8,
            head_norm=True,
            value_norm=True,
            keys_as_values=True,
            soft_cap=1.5,
        ),
        "fp8 cache": Scene(even, [(1, 139), (33, 35)], soft_cap=2.0, fp8=True, shared_pages=True),
        "latent": Scene(
            HeadLayout(17, 1, 32, 20, 3, latent=24), [(1, 1), (3, 12)], scale=0.3, query_dim=20
        ),
        "latent, fp8 cache": Scene(
            HeadLayout(2, 1, 22, 2, latent=16),
            [(1, 75), (2, 18)],
            interleaved=True,
            query_dim=14,
            fp8=True,
            shared_pages=True,
        ),
    }


def _real_scenes() -> dict[str, Scene]:
    llama = HeadLayout(32, 8, 128, 4)
    mixed = [(1, 1), (1, 2049), (1, 16), (300, 300), (1100, 1100), (2, 70), (257, 1500)]
    plain = Scene(llama, mixed)
    gpt_oss = Scene(HeadLayout(64, 8, 64, 8), mixed, sinks=True)
    deepseek = HeadLayout(16, 1, 576, 128, 16, latent=512)
    latent = Scene(deepseek, mixed, interleaved=True, scale=0.135, query_dim=192)
    return {
        "decode": Scene(llama, [(1, 1), (1, 20_001), (1, 16), (1, 129)]),
        "many decodes": Scene(llama, [(1, 1 + index % 50) for index in range(600)] + [(1, 3000)]),
        "prefill": plain,
        "long context": Scene(llama, [(1, 9), (2100, 2101), (2200, 2200 + 2 * 4096 + 2048 + 77)]),
        "uneven heads": Scene(HeadLayout(14, 4, 128, 5, 3), mixed, head_norm=True),
        "narrow heads": Scene(HeadLayout(9, 3, 64, 3), mixed),
        "head_dim 96": Scene(HeadLayout(8, 8, 96, 1), mixed, pairs=24, interleaved=True),
        "window": replace(plain, window=200),
        "head_dim 256": Scene(
            HeadLayout(8, 4, 256, 2),
            mixed,
            window=512,
            head_norm=True,
            float32_norms=True,
            scale=0.1,
        ),
        "scaled": replace(plain, scale=168**-0.5),
        "drafts in a window": Scene(HeadLayout(16, 2, 256, 8), [(5, 9000), (2, 2)], 1024, pairs=32),
        "drafts": Scene(llama, [(1, 9), (5, 9000), (2, 2), (8, 130)]),
        "64-bit offsets": replace(plain, first_block=2**31 // (BLOCK_SIZE * 8 * 128)),
        "sinks": gpt_oss,
        "sinks in a window": replace(gpt_oss, window=128, shared_pages=True),
        "chunked": replace(plain, window=1200, chunked=True, query_scales=True),
        "soft cap": replace(plain, soft_cap=3.0),
        "head_dim 512": Scene(
            HeadLayout(16, 2, 512, 8),
            mixed,
            pairs=64,
            span=256,
            head_norm=True,
            value_norm=True,
            keys_as_values=True,
        ),
        "fp8 cache": replace(plain, fp8=True),
        "latent": latent,
        "latent, uneven heads": replace(latent, heads=replace(deepseek, num_heads=43)),
        "latent, fp8 cache": replace(latent, fp8=True),
    }


def checks(tiny: bool) -> dict[str, Check]:
    scenes = _tiny_scenes() if tiny else _real_scenes()
    found: dict[str, Check] = {
        f"attention, {name}": partial(attend, scene=scene) for name, scene in scenes.items()
    }
    heads = HeadLayout(2, 2, 24, 1) if tiny else HeadLayout(16, 4, 256, 4)
    return found | {
        "attention, copied blocks": partial(copy_blocks, heads=heads),
        "attention, rounding to fp8": _round_to_fp8,
    }
