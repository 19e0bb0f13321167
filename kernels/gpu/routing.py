# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The choice of each row's experts, by one warp."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.gpu import dependent
from shardwell.kernels.gpu.card import power_of_two
from shardwell.kernels.shapes import Routing


@triton.jit
def _bar_groups(merits, top_groups, GROUPS: tl.constexpr, BEST_TWO: tl.constexpr):
    """Leave only the experts of the best groups any merit."""
    SIZE: tl.constexpr = merits.numel // GROUPS
    by_group = merits.reshape(GROUPS, SIZE)
    best = tl.max(by_group, 1)
    if BEST_TWO:
        member = tl.arange(0, SIZE)[None, :]
        leader = tl.min(tl.where(by_group == best[:, None], member, SIZE), 1)
        best += tl.max(tl.where(member == leader[:, None], -float("inf"), by_group), 1)
    group = tl.arange(0, GROUPS)
    earlier = (best[None, :] == best[:, None]) & (group[None, :] < group[:, None])
    place = tl.sum(((best[None, :] > best[:, None]) | earlier).to(tl.int32), 1)
    return tl.where((place < top_groups)[:, None], by_group, -float("inf")).reshape(GROUPS * SIZE)


@triton.jit(do_not_specialize=["count", "size", "top_k", "top_groups"])
def _route(
    ids, weights, logits, bias, expert_scales, scale, count, size, top_k, top_groups,
    RENORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    launch_pdl: tl.constexpr,
):  # fmt: skip
    """``count`` experts in groups of ``size``, padded to ``GROUPS`` of ``SIZE``."""
    dependent.wait(launch_pdl)
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, GROUPS * SIZE)
    expert = lane if GROUPS == 1 else lane // SIZE * size + lane % SIZE
    real = (lane % SIZE < size) & (expert < count)
    merits = tl.load(logits + row * count + expert, real, -float("inf")).to(tl.float32)
    if SIGMOID:
        shares = 1 / (1 + tl.exp(-merits))
    else:
        shares = tl.exp(merits - tl.max(merits))
        if bias is not None or not RENORMALIZE:
            shares /= tl.sum(shares)
    if bias is not None:
        merits = shares + tl.load(bias + expert, real, -float("inf"))
    # A row of NaN keeps its NaN weights, but must still choose experts that exist.
    merits = tl.where(merits == merits, merits, -float("inf"))
    if GROUPS > 1:
        merits = _bar_groups(merits, top_groups, GROUPS, bias is not None)
    place = tl.full([GROUPS * SIZE], -1, tl.int32)
    for choice in range(top_k):
        free = (place < 0) & real
        best = tl.max(tl.where(free, merits, -float("inf")))
        winner = tl.min(tl.where(free & (merits == best), lane, GROUPS * SIZE))
        place = tl.where(lane == winner, choice, place)
    chosen = place >= 0
    if RENORMALIZE:
        shares /= tl.sum(tl.where(chosen, shares, 0.0)) + 1e-20  # sigmoids can all be 0
    if expert_scales is not None:
        shares *= tl.load(expert_scales + expert, chosen, 0.0)
    tl.store(ids + row * top_k + place, expert, chosen)
    tl.store(weights + row * top_k + place, shares * scale, chosen)


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, expert_scales: Tensor | None, early: bool
) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    ids = logits.new_empty(rows, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(rows, routing.top_k, dtype=torch.float32)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    size, padded_groups = count // groups, power_of_two(groups)
    _route[(rows,)](
        ids, weights, logits, bias, expert_scales, float(routing.scale),
        count, size, routing.top_k, routing.top_groups, routing.renormalize, routing.sigmoid,
        padded_groups, max(power_of_two(size), 32 // padded_groups), num_warps=1, launch_pdl=early,
    )  # fmt: skip
    return ids, weights
