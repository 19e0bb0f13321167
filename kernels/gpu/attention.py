"""Chooses an attention kernel for each of a step's sequences, from the host's fields alone."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.compiler import CompiledKernel

from shardwell.kernels.arguments import AttentionOptions, Batch
from shardwell.kernels.cache import FP8, KvCache
from shardwell.kernels.gpu import cudnn, paged
from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.fp8 import FP8_SHRINKAGE
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout

#: A whole prompt this long repays the copy of its K and V that torch's FlashAttention needs.
FLASH_TOKENS = 1024
#: Sequences that one launch of the split kernel divides among its programs.
SPLIT_SEQUENCES = 512
#: The split kernel gets at most this many spare programs for each multiprocessor, and ``MAX_SPARE``
#: for each KV head. Each of them needs scratch memory.
MAX_RESIDENT = 4
MAX_SPARE = 256
_SHORT_ROWS = 64  # a chunk with no more rows (a draft to verify) is split like a decode
_NO_WINDOW = 1 << 30
_LOG2_E = math.log2(math.e)

#: Programs of the split kernel that a multiprocessor holds, by card and variant.
#: It depends on the compiler, so a variant's first launch finds it. A capture is never the first.
_resident: dict[tuple[object, ...], int] = {}


@dataclass(frozen=True)
class _Tiles:
    rows: int
    keys: int
    warps: int
    stages: int


def _count_resident(card: Card, warps: int, kernel: CompiledKernel | None) -> int:
    if kernel is None:  # an interpreter compiles nothing
        return MAX_RESIDENT
    return min(card.resident_programs(warps, kernel.n_regs, kernel.metadata.shared), MAX_RESIDENT)


def _in_tiles(heads: HeadLayout, rows: int) -> HeadLayout:
    """A latent cache's query heads in even groups, as if each had a KV head of its own."""
    count = ceil_div(heads.num_heads, rows)
    size = ceil_div(heads.num_heads, count)
    return replace(heads, num_kv_heads=count, group_size=size, group_offset=0)


class AttentionLauncher:
    """One layer's attention for one step."""

    def __init__(
        self,
        card: Card,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        self._card = card
        self._query = query
        self._cache = cache
        self._batch = batch
        self._tensor_cores = card.uses_tensor_cores(query.dtype)
        self._fp8 = cache.dtype == FP8  # widening it takes registers, so some tiles are smaller
        # A T4's shared memory does not hold 16 rows of a latent cache's queries beside the keys.
        self._least_rows = 8 if heads.latent and card.shared_memory <= 64 * 1024 else 16
        self._heads = heads = _in_tiles(heads, self._least_rows) if heads.latent else heads
        self._options = options
        self._window = min(options.window or _NO_WINDOW, _NO_WINDOW)
        self._scale = float(options.score_scale(heads.head_dim))
        self._served = min(heads.group_size, heads.num_heads)  # the most heads on one KV head
        self._padded = max(power_of_two(heads.value_dim), 16)
        self._out = out

    def run(self) -> Tensor:
        sequence = token = self._batch.num_decodes
        self._split(0, sequence, 1, max(power_of_two(self._served), self._least_rows))
        short = _SHORT_ROWS if self._tensor_cores and self._padded <= 256 else self._least_rows
        for by_torch, chunks in groupby(self._batch.chunks, self._suits_flash):
            sizes, lengths = zip(*chunks, strict=True)
            if by_torch:
                for index, size in enumerate(sizes):
                    self._flash(sequence + index, token + sum(sizes[:index]), size, lengths[index])
            elif max(sizes) * self._served <= short:
                self._split(sequence, len(sizes), max(sizes), short)
            else:
                self._tiled(sequence, len(sizes), sum(sizes))
            sequence += len(sizes)
            token += sum(sizes)
        return self._out

    def _prefill_tiles(self) -> _Tiles:
        padded = self._padded
        if not self._tensor_cores:  # the operands pass through registers
            return _Tiles(self._least_rows, 16, 4 if padded <= 64 else 8, 1)
        if padded > 256:
            return _Tiles(16 if self._fp8 else 32, 32, 8, 2)
        if padded > 128:
            return _Tiles(64, 32, 8, 2)
        # The block table's load takes half of the stages, so five give K and V two buffers.
        # Before Hopper, K and V pass through registers too, which leaves room for fewer keys.
        return _Tiles(128, 64 if self._card.capability == 90 or padded <= 64 else 32, 8, 5)

    def _split_tiles(self, rows: int) -> _Tiles:
        if not self._tensor_cores:
            return _Tiles(rows, 16, 8, 1)
        if self._padded > 256:
            return _Tiles(rows, 32, 8, 2)
        size = rows * self._padded
        if size <= 16 * 128:
            return _Tiles(rows, 64, 8 if self._fp8 else 4, 3)
        if size <= 64 * 128:
            return _Tiles(rows, 32, 4, 3)
        return _Tiles(rows, 16 if self._fp8 else 32, 8, 3)

    def _pipelined(self, tiles: _Tiles) -> _Tiles:
        """With two buffers for K and V, at the price of fewer programs on a multiprocessor."""
        if self._card.roomy:
            return replace(tiles, stages=5)
        return replace(tiles, keys=max(tiles.keys // 2, 16), stages=5)

    def _suits_flash(self, chunk: tuple[int, int]) -> bool:
        """Whether to use torch's kernels, which need a copy of K and V."""
        tokens, length = chunk
        heads = self._heads
        first = tokens == length
        return (
            (tokens >= FLASH_TOKENS if first else self._card.prefers("cudnn_context", tokens))
            and length <= self._window
            and heads.num_heads == heads.num_kv_heads * self._served
            and (heads.group_offset == 0 or heads.num_kv_heads == 1)
            and heads.head_dim % 8 == 0
            and heads.head_dim <= 128
            and self._query.dtype != torch.float32
            and self._card.capability >= 80
            and not self._fp8
            and not heads.latent
            and not self._options.soft_cap
            and self._options.sinks is None
        )

    def _flash(self, sequence: int, token: int, size: int, length: int) -> None:
        table = self._batch.block_tables[:, : ceil_div(length, BLOCK_SIZE)]
        blocks = table.index_select(0, self._batch.table_rows[sequence : sequence + 1])[0]
        out = self._out[token : token + size]
        q = self._query[token : token + size].view(size, -1, self._heads.head_dim)
        if size < length:
            cudnn.attend(out, q, self._cache, blocks, length, self._scale)
            return
        k, v = (cudnn.gather(x, blocks, 0, size) for x in (self._cache.keys, self._cache.values))
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        if self._card.prefers("cudnn", size):
            backends = [SDPBackend.CUDNN_ATTENTION]
            q, k, v = map(cudnn.padded, (q, k, v))
        q, k, v = map(cudnn.by_head, (q, k, v))
        with sdpa_kernel(backends):
            result = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=self._scale, enable_gqa=True
            )
        out.copy_(result[0, :, :size].transpose(0, 1).flatten(1))

    def _arguments(self, first: int, count: int) -> tuple[Tensor | float | None, ...]:
        batch, heads, cache, options = self._batch, self._heads, self._cache, self._options
        shrinkage = FP8_SHRINKAGE if self._fp8 else 1.0
        rest = heads.head_dim - heads.value_dim
        return (
            self._out, self._query, cache.keys, None if heads.latent else cache.values,
            cache.keys.stride(0), batch.query_starts, batch.seq_lens, batch.table_rows,
            batch.block_tables, batch.block_tables.stride(0), first, count, self._window,
            _LOG2_E * self._scale * shrinkage * cache.key_scale, _LOG2_E * options.soft_cap or None,
            options.sinks, shrinkage * cache.value_scale,
            heads.num_heads, heads.num_kv_heads, heads.group_size, heads.group_offset, self._served,
            heads.value_dim, self._padded, rest, max(power_of_two(rest), 16), options.chunked,
        )  # fmt: skip

    def _tiled(self, first: int, count: int, tokens: int) -> None:
        tiles = self._prefill_tiles()
        programs = (tokens * self._served // tiles.rows + count) * self._heads.num_kv_heads
        paged.tiled_attention[(programs,)](
            *self._arguments(first, count),
            tiles.rows, tiles.keys, self._window < _NO_WINDOW,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def _split(self, first: int, count: int, tokens: int, rows: int) -> None:
        """``count`` sequences of at most ``tokens`` new tokens, in tiles of ``rows``."""
        card, heads, query = self._card, self._heads, self._query
        tiles = self._split_tiles(rows)
        if tokens == 1 and card.prefers("pipelined_decode"):
            tiles = self._pipelined(tiles)
        # As many programs as the card holds at once: more would wait for a second wave.
        options = self._options
        kind = options.chunked, not options.soft_cap, options.sinks is None, self._cache.dtype
        variant = card, query.dtype, heads.head_dim, heads.latent, tiles, *kind
        resident = _resident.get(variant)
        programs = (resident or MAX_RESIDENT) * card.processors
        spare = min(max(programs // heads.num_kv_heads, 1), MAX_SPARE)
        part_rows = tokens * heads.num_heads
        for begin in range(first, first + count, SPLIT_SEQUENCES):
            size = min(first + count - begin, SPLIT_SEQUENCES)
            totals = query.new_empty(size + spare, part_rows, heads.value_dim, dtype=torch.float32)
            peaks = totals.new_empty(size + spare, part_rows, 2)  # each part's maximum and mass
            shares = query.new_empty(size, 2, dtype=torch.int32)  # first part, number of parts
            kernel = paged.split_attention[((size + spare) * heads.num_kv_heads,)](
                *self._arguments(begin, size), totals, peaks, shares, spare, part_rows,
                tiles.rows, tiles.keys, SPLIT_SEQUENCES,
                num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=card.launches_early,
            )  # fmt: skip
            if resident is None:
                _resident[variant] = _count_resident(card, tiles.warps, kernel)
            paged.merge_parts[size, part_rows](
                self._out, totals, peaks, shares, self._batch.query_starts, begin,
                heads.num_heads, part_rows, heads.value_dim, self._padded, 16,
                launch_pdl=card.launches_early,
            )  # fmt: skip
            del totals  # or the next launch's would lie beside it
