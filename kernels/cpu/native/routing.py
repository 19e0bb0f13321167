"""Sends tokens to their experts and mixes what comes back."""

import math

from shardwell.kernels.cpu.native.define import kernel
from shardwell.kernels.cpu.native.pointers import Floats, Ints
from shardwell.kernels.cpu.native.rows import argmax
from shardwell.kernels.cpu.native.tiles import LANES, fma, load_some, splat, store


@kernel
def route(
    row: int,
    thread: int,
    ids: Ints,
    weights: Floats,
    logits: Floats,
    count: int,
    top_k: int,
    renormalize: int,
    scratch: Floats,
    scratch_stride: int,
) -> None:
    logits += row * count
    ids += row * top_k
    weights += row * top_k
    left = scratch + thread * scratch_stride  # the logits not yet chosen
    largest = logits[argmax(logits, count)]
    total = 0.0
    for i in range(count):
        total += math.exp(logits[i] - largest)
        left[i] = logits[i] if logits[i] > -3e38 else -3e38  # NaN too: ids stay distinct
    chosen = 0.0
    for i in range(top_k):
        ids[i] = argmax(left, count)
        left[ids[i]] = -math.inf
        weights[i] = math.exp(logits[ids[i]] - largest) / total
        chosen += weights[i]
    if renormalize:
        for i in range(top_k):
            weights[i] /= chosen


@kernel
def sort_by_expert(
    task: int,
    thread: int,
    segments: Ints,
    blocks: int,
    block_rows: int,
    sources: Ints,
    experts: Ints,
    places: Ints,
    ids: Ints,
    pairs: int,
    top_k: int,
    cursors: Ints,
    count: int,
) -> None:
    """A counting sort of the (token, expert) pairs.

    Gives each sorted row's token and expert, each pair's row, and the ``segments`` that
    ``matmul.multiply`` takes, of which the last may be empty.
    """
    for expert in range(count):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ids[pair]] += 1
    for i in range(3 * blocks):
        segments[i] = 0
    start = 0
    for expert in range(count):
        stop = start + cursors[expert]
        cursors[expert] = start
        for row in range(start, stop, block_rows):
            segments[0], segments[1], segments[2] = row, min(block_rows, stop - row), expert
            segments += 3
        start = stop
    for pair in range(pairs):
        row = cursors[ids[pair]]
        cursors[ids[pair]] += 1
        sources[row], experts[row], places[pair] = pair // top_k, ids[pair], row


@kernel
def mix_experts(
    token: int,
    thread: int,
    out: Floats,
    rows: Floats,
    places: Ints,
    weights: Floats,
    top_k: int,
    width: int,
) -> None:
    for i in range(0, width, LANES):
        total = splat(0.0)
        for pair in range(token * top_k, (token + 1) * top_k):
            value = load_some(rows + places[pair] * width + i, width - i, 0.0)
            total = fma(value, weights[pair], total)
        store(out + token * width + i, 0, total, width - i)
