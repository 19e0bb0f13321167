# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Dense experts by torch's ``grouped_mm``, which takes a copy of the rows in the experts' order."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu import rowwise
from shardwell.kernels.gpu.card import Card, ceil_div
from shardwell.kernels.gpu.packing import Matrices, PackedFormat
from shardwell.kernels.shapes import Activation

_BLOCK = 1024
_MOST_EXPERTS = 1023  # torch describes each with one thread of a single block


@triton.jit(do_not_specialize=["ids", "rows"])
def _sort(places, ends, ids, rows, BLOCK: tl.constexpr):
    """Each program gives one expert's rows their places, after those of all earlier experts."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        earlier += (tl.load(ids + start + lane, start + lane < rows, expert) < expert).to(tl.int32)
    filled = tl.sum(earlier)
    for start in range(0, rows, BLOCK):
        mine = tl.load(ids + start + lane, start + lane < rows, -1) == expert
        tl.store(places + start + lane, filled + tl.cumsum(mine.to(tl.int32), 0) - 1, mine)
        filled += tl.sum(mine.to(tl.int32))
    tl.store(ends + expert, filled)


@triton.jit
def _spread(out, x, places, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * width + columns, columns < width)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + choice).to(tl.int64)
        tl.store(out + place * width + columns, values, columns < width)


@triton.jit(do_not_specialize=["weights"])
def _collect(out, y, places, weights, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + choice).to(tl.int64)
        values = tl.load(y + place * width + columns, columns < width, 0.0).to(tl.float32)
        total += values * tl.load(weights + token * TOP_K + choice)
    tl.store(out + token * width + columns, total, columns < width)


def suits_torch(*stacks: Matrices) -> bool:
    """Every stride must be a multiple of 16 bytes."""
    return all(
        stack.format == PackedFormat.DENSE
        and len(stack.values) <= _MOST_EXPERTS
        and stack.outputs % 8 == stack.columns % 8 == 0
        for stack in stacks
    )


def experts(
    card: Card,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation,
) -> Tensor:
    (tokens, top_k), count = ids.shape, len(gate_up.values)
    places, ends = torch.empty_like(ids), ids.new_empty(count)
    _sort[(count,)](places, ends, ids, ids.numel(), 4096, num_warps=8)
    # Under one name, so that each stage's input is freed as soon as it has been read.
    rows = x.new_empty(tokens * top_k, gate_up.columns)
    _spread[tokens, ceil_div(x.shape[1], _BLOCK)](rows, x, places, x.shape[1], top_k, _BLOCK)
    rows = F.grouped_mm(rows, gate_up.values.mT, offs=ends)
    rows = rowwise.act_and_mul(rows, activation, card.launches_early)
    rows = F.grouped_mm(rows, down.values.mT, offs=ends)
    out, grid = x.new_empty(tokens, down.outputs), (tokens, ceil_div(down.outputs, _BLOCK))
    _collect[grid](out, rows, places, weights, down.outputs, top_k, _BLOCK)
    return out
