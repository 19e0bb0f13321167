"""Batches for calling kernels directly."""

import torch

from shardwell.kernels.arguments import Batch, Rope
from shardwell.kernels.shapes import BLOCK_SIZE


def span_batch(begin, end):
    """A step that computes positions ``begin`` to ``end`` of a sequence in blocks 0, 1, 2..."""
    positions = torch.arange(begin, end).int()
    decoding = end - begin == 1
    return Batch(
        token_ids=torch.zeros_like(positions),
        rope_rows=positions,
        cache_slots=positions,
        adapter_ids=torch.full_like(positions, -1),
        query_starts=torch.tensor([0, end - begin]).int(),
        seq_lens=torch.tensor([end]).int(),
        table_rows=torch.zeros(1).int(),
        block_tables=torch.arange(-(-end // BLOCK_SIZE)).int()[None],
        num_decodes=int(decoding),
        chunks=() if decoding else ((end - begin, end),),
    )


def filled_cache(kernels, heads, length, qkv=None):
    """The queries of one sequence, and a cache that holds all of it."""
    if qkv is None:
        width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        qkv = torch.randn(length, width, generator=torch.Generator().manual_seed(0))
    still = Rope(torch.ones(length, 1), torch.zeros(length, 1))
    cache = kernels.allocate_cache(-(-length // BLOCK_SIZE), heads)
    return kernels.rope_and_cache(qkv, cache, span_batch(0, length), heads, still), cache
