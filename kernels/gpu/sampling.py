# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The draw of ``kernels.reference.sampling``, without a sort.

Top-k and top-p each keep the tokens within some gap of the best logit: the least gap that takes in
k tokens, or p of the mass. A gap is a non-negative float, so its bits order like an integer, and
each round of a search fixes four of them by weighing the row against 16 candidates at once.
A round is a launch, in which the parts of a row run side by side; rows without the filter leave
at once, and a search that no row needs is not launched. Rounds write to places of their own and
sum in a fixed order, so nothing races.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.arguments import SamplingRows
from shardwell.kernels.gpu.maxima import (
    BLOCK,
    PARTS,
    first_maximum,
    load_maximum,
    part_maxima,
    part_range,
)

_WAYS = tl.constexpr(16)
_ROUNDS = tl.constexpr(8)  # of each search: top-k's come first, then top-p's
_ANY_GAP = tl.constexpr(0x7FFFFFFF)
_SETTINGS = ["temperatures", "top_ks", "top_ps"]


@triton.jit
def _gap_bits(peak, logits):
    return (peak - logits).to(tl.int32, bitcast=True) & _ANY_GAP


@triton.jit
def _shift(turn):
    return 4 * (_ROUNDS - 1 - turn % _ROUNDS)


@triton.jit
def _weights_of(sums, row, turn):
    """What each candidate of a finished round took in, over the whole row."""
    part = tl.arange(0, PARTS)[:, None]
    parts = tl.num_programs(1)
    at = ((row * 2 * _ROUNDS + turn) * parts + part) * _WAYS + tl.arange(0, _WAYS)[None, :]
    return tl.sum(tl.load(sums + at, part < parts, 0.0), 0)


@triton.jit
def _settle(sums, prefixes, row, turn, target):
    """The bits of the gap that are known after round ``turn``."""
    short = tl.sum((_weights_of(sums, row, turn) < target).to(tl.int32))
    digit = tl.minimum(short, _WAYS - 1).to(tl.int64)
    prefix = tl.load(prefixes + row * 2 * _ROUNDS + turn) + (digit << _shift(turn))
    return tl.minimum(prefix, _ANY_GAP).to(tl.int32)


@triton.jit
def _top_k_gap(sums, prefixes, row, top_k, width):
    gap = tl.full([], _ANY_GAP, tl.int32)
    if (top_k > 0) & (top_k < width):
        gap = _settle(sums, prefixes, row, _ROUNDS - 1, top_k.to(tl.float32))
    return gap


@triton.jit
def _top_p_target(sums, row, top_p):
    # The widest candidate of the first round takes in all that top-k has left.
    return top_p * tl.max(_weights_of(sums, row, _ROUNDS))


@triton.jit(do_not_specialize=[*_SETTINGS, "turn"])
def _search(
    sums, prefixes, logits, peaks, places, temperatures, top_ks, top_ps, stride, width, turn
):
    row = tl.program_id(0).to(tl.int64)
    parts = tl.num_programs(1)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    counting = turn < _ROUNDS
    if (temperature == 0) | tl.where(counting, (top_k <= 0) | (top_k >= width), top_p >= 1):
        return

    limit = tl.full([], _ANY_GAP, tl.int32)
    target = top_k.to(tl.float32)
    prefix = tl.full([], 0, tl.int32)
    if turn >= _ROUNDS:
        limit = _top_k_gap(sums, prefixes, row, top_k, width)
    if turn > _ROUNDS:
        target = _top_p_target(sums, row, top_p)
    if turn % _ROUNDS > 0:
        prefix = _settle(sums, prefixes, row, turn - 1, target)
    tl.store(prefixes + row * 2 * _ROUNDS + turn, prefix, tl.program_id(1) == 0)

    way = tl.arange(0, _WAYS)
    candidates = prefix + ((way + 1).to(tl.int64) << _shift(turn)) - 1
    candidates = tl.minimum(candidates, limit).to(tl.int32)
    peak, _, _ = load_maximum(peaks, places, row, parts)
    begin, end = part_range(width)
    taken = tl.zeros([_WAYS, BLOCK], tl.float32)
    for start in tl.range(begin, end, BLOCK, num_stages=3):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * stride + column, column < width, 0.0)
        weight = tl.where(counting, 1.0, tl.exp((values - peak) / temperature))
        weight = tl.where(column < width, weight, 0.0)
        within = _gap_bits(peak, values)[None, :] <= candidates[:, None]
        taken += tl.where(within, weight[None, :], 0.0)
    at = ((row * 2 * _ROUNDS + turn) * parts + tl.program_id(1)) * _WAYS + way
    tl.store(sums + at, tl.sum(taken, 1))


@triton.jit
def _gumbel_noise(key, column):
    z = key.to(tl.uint64, bitcast=True) + (column + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = ((z >> 41).to(tl.int32).to(tl.float32) + 0.5) * (1.0 / (1 << 23))
    return -tl.log(-tl.log(uniform))


@triton.jit(do_not_specialize=[*_SETTINGS, "min_ps", "keys"])
def _draw(
    winners, winner_places, sums, prefixes, logits, peaks, places,
    temperatures, top_ks, top_ps, min_ps, keys, stride, width,
):  # fmt: skip
    """Each part's best noisy score among the tokens that the filters keep."""
    row = tl.program_id(0).to(tl.int64)
    parts = tl.num_programs(1)
    temperature = tl.load(temperatures + row)
    peak, first, _ = load_maximum(peaks, places, row, parts)
    winner = peak
    if temperature != 0:
        limit = _top_k_gap(sums, prefixes, row, tl.load(top_ks + row), width)
        top_p = tl.load(top_ps + row)
        if top_p < 1:
            target = _top_p_target(sums, row, top_p)
            limit = tl.minimum(limit, _settle(sums, prefixes, row, 2 * _ROUNDS - 1, target))
        floor = tl.log(tl.load(min_ps + row))
        key = tl.load(keys + row)
        begin, end = part_range(width)
        best = tl.full([BLOCK], -float("inf"), tl.float32)
        place = tl.zeros([BLOCK], tl.int32)
        for start in tl.range(begin, end, BLOCK, num_stages=3):
            column = start + tl.arange(0, BLOCK)
            values = tl.load(logits + row * stride + column, column < width, 0.0)
            scores = tl.div_rn(values - peak, temperature)
            kept = (column < width) & (_gap_bits(peak, values) <= limit) & (scores >= floor)
            noisy = scores + _gumbel_noise(key, column)
            better = kept & (noisy > best)
            best = tl.where(better, noisy, best)
            place = tl.where(better, column, place)
        winner, first = first_maximum(best, place)
    tl.store(winners + row * parts + tl.program_id(1), winner)
    tl.store(winner_places + row * parts + tl.program_id(1), first)


@triton.jit(do_not_specialize=["parts"])
def _pick(tokens, winners, winner_places, parts):
    row = tl.program_id(0).to(tl.int64)
    _, column, _ = load_maximum(winners, winner_places, row, parts)
    tl.store(tokens + row, column)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    count, width = logits.shape
    peaks, places = part_maxima(logits, width, strict=False)
    grid = count, peaks.shape[1]
    turns = 2 * _ROUNDS.value
    sums = logits.new_empty(count, turns, grid[1], _WAYS.value)
    prefixes = places.new_empty(count, turns)
    shared = sums, prefixes, logits, peaks, places, rows.temperature, rows.top_k, rows.top_p
    for turn in range(turns):
        if rows.any_top_k if turn < _ROUNDS.value else rows.any_top_p:
            _search[grid](*shared, logits.stride(0), width, turn)
    winners, winner_places = torch.empty_like(peaks), torch.empty_like(places)
    _draw[grid](winners, winner_places, *shared, rows.min_p, rows.keys, logits.stride(0), width)
    tokens = places.new_empty(count)
    _pick[(count,)](tokens, winners, winner_places, grid[1], num_warps=1)
    return tokens
