# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Mixture of experts: groups the rows by expert without asking the host."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu import dependent, grouped, matmul, rowwise
from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.packing import Matrices
from shardwell.kernels.shapes import Activation


@triton.jit(do_not_specialize=["ids", "rows", "tiles", "height"])
def _group(
    tile_rows, tile_matrices, ids, rows, tiles, height,
    BINS: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """Each program lists one expert's rows, and one more marks the tiles that are left over."""
    dependent.wait(launch_pdl)
    expert = tl.program_id(0)
    last = tl.num_programs(0) - 1
    lane = tl.arange(0, BLOCK)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, rows, BLOCK):
        counts += tl.histogram(tl.load(ids + start + lane, start + lane < rows, last), BINS)
    bins = tl.arange(0, BINS)
    first = tl.sum(tl.where(bins < expert, tl.cdiv(counts, height), 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    end = tl.where(expert == last, tiles, first + tl.cdiv(count, height))
    for start in range(first, end, BLOCK):
        owner = tl.where(expert == last, -1, expert)
        tl.store(tile_matrices + start + lane, owner, start + lane < end)
    if (expert == last) | (count == 0):
        return

    filled = first * height
    for start in range(0, rows, BLOCK):
        mine = tl.load(ids + start + lane, start + lane < rows, last) == expert
        tl.store(tile_rows + filled + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lane, mine)
        filled += tl.sum(mine.to(tl.int32))
    tl.store(tile_rows + filled + lane, rows, filled + lane < end * height)


def _most_tiles(rows: int, count: int, height: int) -> int:
    return min(rows, rows // height + count)


def _groups(card: Card, ids: Tensor, count: int, height: int) -> matmul.Groups:
    rows = ids.numel()
    tiles = _most_tiles(rows, count, height)
    groups = matmul.Groups(rows, ids.new_empty(tiles, height), ids.new_empty(tiles))
    bins = max(power_of_two(count + 1), 32)
    _group[(count + 1,)](
        groups.tile_rows, groups.tile_matrices, ids, rows, tiles, height, bins, 1024,
        launch_pdl=card.launches_early,
    )  # fmt: skip
    return groups


def experts(
    card: Card,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrices,
    down: Matrices,
    activation: Activation,
    biases: tuple[Tensor | None, Tensor | None],
    weigh_inputs: bool,
) -> Tensor:
    tokens, top_k = ids.shape
    plain = not weigh_inputs and biases[0] is None and biases[1] is None
    if plain and card.prefers("grouped_mm", tokens) and grouped.suits_torch(gate_up, down):
        return grouped.experts(card, x, ids, weights, gate_up, down, activation)
    count, early = len(gate_up.values), card.launches_early
    nominal = power_of_two(tokens) * top_k
    # Twice the mean, since an expert that overflows its tile has its weights read again.
    height = matmul.tile_height(card, gate_up, ceil_div(2 * nominal, count), x.dtype)
    groups = _groups(card, ids, count, height)

    if gate_up.input_order is not None:
        x = rowwise.reorder(x, gate_up.input_order, ids, top_k)
    multiply = partial(matmul.multiply, card, groups=groups)
    before, after = (weights, None) if weigh_inputs else (None, weights)
    hidden = multiply(x, gate_up, 1, x.dtype, bias=biases[0], row_weights=before)[:, 0]
    hidden = rowwise.act_and_mul(hidden, activation, early)
    if down.input_order is not None:
        hidden = rowwise.reorder(hidden, down.input_order, ids)
    splits = matmul.count_splits(card, down, _most_tiles(nominal, count, height), height, x.dtype)
    dtype = x.dtype if splits == 1 else torch.float32
    parts = multiply(hidden, down, splits, dtype, bias=biases[1], row_weights=after)
    parts = parts.view(tokens, top_k * splits, down.outputs)
    return rowwise.add_parts(parts, None, x.dtype, early)
