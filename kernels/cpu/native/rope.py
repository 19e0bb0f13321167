"""RoPE, and the write to the KV cache in the layout that ``attention`` describes."""

import math

from numba import float32

from shardwell.kernels.cpu.native.define import kernel
from shardwell.kernels.cpu.native.microkernel import place
from shardwell.kernels.cpu.native.pointers import Floats, Ints, Stored, address, copy
from shardwell.kernels.cpu.native.rows import normalize, rescale, rotate, sum_of_squares
from shardwell.kernels.cpu.native.tiles import LANES, load, store_spaced
from shardwell.kernels.shapes import BLOCK_SIZE


@kernel
def rope_and_cache(
    task: int,
    thread: int,
    out: Floats,
    qkv: Floats,
    row_heads: int,
    tokens: int,
    task_tokens: int,
    cache: Stored,
    block_stride: int,
    key_scale: float,
    value_scale: float,
    slots: Ints,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    cos: Floats,
    sin: Floats,
    rope_rows: Ints,
    pairs: int,
    distance: int,
    interleaved: int,
    query_scales: Floats,
    query_norm: Floats,
    key_norm: Floats,
    eps: float,
    norm_values: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    key = scratch + thread * scratch_stride
    for token in range(task * task_tokens, min((task + 1) * task_tokens, tokens)):
        angles = rope_rows[token] * pairs
        block, offset = slots[token] // BLOCK_SIZE, slots[token] % BLOCK_SIZE
        for head in range(num_heads + num_kv_heads):
            source = qkv + (token * row_heads + head) * head_dim
            is_key = head >= num_heads
            target = key if is_key else out + (token * num_heads + head) * head_dim
            if address(query_norm):
                normalize(target, source, key_norm if is_key else query_norm, head_dim, eps)
            else:
                copy(target, source, head_dim)
            rotate(target, cos + angles, sin + angles, pairs, distance, interleaved)
            if is_key:
                page = cache + block * block_stride + (head - num_heads) * 2 * BLOCK_SIZE * head_dim
                value = source + (row_heads - num_heads - num_kv_heads) * head_dim
                factor = 1.0 / value_scale
                if norm_values:
                    factor /= math.sqrt(sum_of_squares(value, head_dim) / head_dim + eps)
                of_keys, of_values = float32(1.0 / key_scale), float32(factor)
                keys, values = (
                    page + place(offset, BLOCK_SIZE),
                    page + (BLOCK_SIZE + offset) * head_dim,
                )
                whole = head_dim - head_dim % LANES
                for i in range(0, whole, LANES):
                    store_spaced(keys + i * BLOCK_SIZE, BLOCK_SIZE, load(key + i, LANES) * of_keys)
                    store_spaced(values + i, 1, load(value + i, LANES) * of_values)
                for i in range(whole, head_dim):
                    keys[i * BLOCK_SIZE], values[i] = key[i] * of_keys, value[i] * of_values
            elif address(query_scales):
                rescale(target, target, query_scales[rope_rows[token]], head_dim)
