"""Launches the kernels that touch the cache: RoPE, attention and the recurrences."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwell.kernels.arguments import (
    AttentionOptions,
    Batch,
    DeltaWeights,
    HeadNorm,
    MambaWeights,
    Rope,
)
from shardwell.kernels.cache import FP8, KvCache
from shardwell.kernels.cpu import units
from shardwell.kernels.cpu.launch import KernelLauncher, strided
from shardwell.kernels.cpu.library import Library, load
from shardwell.kernels.cpu.matrices import format_name
from shardwell.kernels.cpu.target import (
    KEY_PARTS,
    LATENT_CHUNK,
    SCORE_STRIDE,
    STRIP_FLOATS,
    Target,
    Unit,
)
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout, StateLayout

_ATTENTION_ROWS = 192  # (token, head) pairs that share each read of the keys and values


def cache_format(dtype: torch.dtype) -> str:
    return "e4m3" if dtype == FP8 else format_name(dtype)


def _blocks(cache: KvCache) -> tuple[Tensor, int]:
    """Where the blocks begin, and how many elements apart they are."""
    return cache.keys[0], cache.keys.stride(0)


def _sequences(batch: Batch) -> tuple[Tensor | int, ...]:
    return batch.query_starts, batch.seq_lens, batch.table_rows, *strided(batch.block_tables)


class Mixers:
    """The methods are those of ``Kernels``. Each unit is loaded when it is first needed."""

    def __init__(self, target: Target, launcher: KernelLauncher) -> None:
        self._target = target
        self._launcher = launcher
        self._launch, self._empty, self._scratch = launcher.launch, launcher.empty, launcher.scratch
        self._libraries: dict[tuple[object, torch.dtype], Library] = {}

    def _library(self, unit: Callable[[Target, str], Unit], cache: KvCache) -> Library:
        if (key := (unit, cache.dtype)) not in self._libraries:
            name = cache_format(cache.dtype)
            if unit is units.attention_unit:
                name = self._target.arithmetic(name)
            self._libraries[key] = load(unit(self._target, name))
        return self._libraries[key]

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        norm: HeadNorm | None,
    ) -> Tensor:
        tokens, width = qkv.shape
        task_tokens = BLOCK_SIZE if batch.chunks else 1  # keys of one block share cache lines
        out = self._empty(tokens, heads.num_heads * heads.head_dim)
        self._launch(
            self._library(units.attention_unit, cache)["rope_and_cache"],
            -(-tokens // task_tokens),
            *(out, qkv, width // heads.head_dim, tokens, task_tokens),
            *(*_blocks(cache), cache.key_scale, cache.value_scale, batch.cache_slots),
            *(heads.num_heads, heads.num_kv_heads, heads.head_dim),
            *(rope.cos, rope.sin, batch.rope_rows, rope.cos.shape[1], rope.distance),
            *(rope.interleaved, rope.query_scales),
            *((norm.query, norm.key, norm.eps, norm.values) if norm else (None, None, 0.0, 0)),
            *self._scratch(heads.head_dim),
        )
        return out

    def cache_latent(
        self,
        query: Tensor,
        absorbed: Tensor,
        latent: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        gain: Tensor,
        eps: float,
    ) -> Tensor:
        tokens, width = query.shape
        out = self._empty(tokens, heads.num_heads * heads.head_dim)
        self._launch(
            self._library(units.latent_unit, cache)["cache_latent"],
            tokens,
            *(out, query, width // heads.num_heads, absorbed, latent),
            *(*_blocks(cache), cache.key_scale, batch.cache_slots),
            *(heads.num_heads, heads.head_dim, heads.latent),
            *(rope.cos, rope.sin, batch.rope_rows, rope.interleaved, gain, eps),
            *self._scratch(heads.head_dim),
        )
        return out

    def attention(
        self,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions,
    ) -> Tensor:
        scale = options.score_scale(heads.head_dim) * cache.key_scale
        if heads.latent:
            return self._attend_latent(query, cache, batch, heads, scale)
        library, out = self._library(units.attention_unit, cache), self._empty(*query.shape)
        group = min(heads.group_size, heads.num_heads)
        # Small pieces if large ones would be too few to keep the threads equally busy.
        pairs = query.shape[0] * heads.num_heads
        plenty = pairs >= 8 * _ATTENTION_ROWS * (self._launcher.threads - 1)
        most = _ATTENTION_ROWS if plenty else _ATTENTION_ROWS // 2
        piece_tokens = max(1, most // group) if batch.chunks else 1
        pieces = batch.num_decodes + sum(-(-new // piece_tokens) for new, _ in batch.chunks)
        tasks, rows = pieces * heads.num_kv_heads, piece_tokens * group
        strip = self._target.strip
        sums = heads.head_dim + -heads.head_dim % strip + strip + BLOCK_SIZE
        per_row = SCORE_STRIDE + 3 * sums
        # A few decodes are too few tasks to keep the threads equally busy.
        split = not batch.chunks and tasks < 4 * (self._launcher.threads - 1)
        partials = self._empty(pieces * heads.num_heads, KEY_PARTS * sums) if split else None
        self._launch(
            library["attend"],
            tasks * KEY_PARTS if split else tasks,
            *(out, query, *_blocks(cache), *_sequences(batch), batch.num_decodes, piece_tokens),
            *(options.window, options.chunked, scale, options.soft_cap, options.sinks),
            *(cache.value_scale, heads.num_heads, heads.num_kv_heads, heads.head_dim),
            *(heads.group_size, heads.group_offset, partials),
            *self._scratch(
                max(STRIP_FLOATS, (heads.head_dim + 2) * strip)
                + (rows + self._target.tile_rows) * per_row
            ),
        )
        if split:
            shape = heads.num_heads, heads.head_dim, cache.value_scale
            self._launch(library["merge_parts"], pieces, out, partials, batch.seq_lens, *shape)
        return out

    def _attend_latent(
        self, query: Tensor, cache: KvCache, batch: Batch, heads: HeadLayout, scale: float
    ) -> Tensor:
        tokens, width = query.shape[0], heads.head_dim
        out = self._empty(tokens, heads.num_heads * heads.latent)
        self._launch(
            self._library(units.latent_unit, cache)["attend_latent"],
            tokens * -(-heads.num_heads // BLOCK_SIZE),
            *(out, query, *_blocks(cache), *_sequences(batch), batch.seq_lens.shape[0]),
            *(scale, cache.value_scale, heads.num_heads, width, heads.latent),
            *self._scratch((2 * BLOCK_SIZE + LATENT_CHUNK) * (width + 2 * BLOCK_SIZE)),
        )
        return out

    def recur(
        self,
        qkvz: Tensor,
        gates: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: DeltaWeights | MambaWeights,
    ) -> Tensor:
        """``gated_delta`` or ``mamba``."""
        batch.defer(lambda b, x, g: self.recur(x, g, cache, b, layout, weights), qkvz, gates)
        library = self._library(units.recurrent_unit, cache)
        heads, tokens, sequences = layout.heads, qkvz.shape[0], batch.seq_lens.shape[0]
        pages, stride = strided(cache.pages)
        states = (
            *(tokens, pages, stride // 4, layout.floats_per_block(pages.shape[1])),
            *(*_sequences(batch), batch.kept),
            *(heads.num_heads, heads.num_kv_heads, heads.head_dim, layout.value_dim),
        )
        before: tuple[Tensor | None, bool]
        after: tuple[Tensor | None, float, Tensor | None]
        if isinstance(weights, MambaWeights):
            before, after = (weights.conv_bias, False), (None, 0.0, weights.skip)
        else:
            before, after = (None, True), (weights.norm, weights.eps, None)
        mixed = self._empty(tokens * layout.channels)
        self._launch(
            library["causal_conv"],
            sequences * (2 * heads.num_kv_heads + heads.num_heads),
            *(mixed, qkvz, weights.conv, *before, *states, layout.conv_width),
            *self._scratch(2 * layout.conv_width * max(heads.head_dim, layout.value_dim)),
        )
        out = self._empty(tokens, layout.value_width)
        self._launch(
            library["recur"],
            sequences * heads.num_heads,
            *(out, mixed, qkvz, gates, weights.a_log, weights.dt_bias, *after, *states),
            *(heads.group_size, heads.group_offset, self._empty(tokens, 2 * heads.num_heads)),
            *self._scratch(heads.head_dim * (layout.value_dim + -layout.value_dim % BLOCK_SIZE)),
        )
        return out
