"""Checks of matmuls: dense, quantised, LoRA and experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwell.kernels.arguments import LoraBank
from shardwell.kernels.cache import decode
from shardwell.kernels.conformance.trial import Check, Trial
from shardwell.kernels.shapes import FP8_MAX, UNPACKED_ROWS, Activation, Routing
from shardwell.kernels.weights import DenseWeight, Fp4Weight, Fp8Weight, IntWeight, Weight

_EXPERT_WEIGHTS = 1 << 25
_FP8_ONE = 0x38
_FP8_ROUNDING = 2**-4  # at most, as a share of the number


@dataclass(frozen=True)
class Layout:
    kind: str  # dense, int4, int8, fp4 or fp8
    group_size: int = 0  # 0 for one group in each row
    shuffled: bool = False
    block_rows: int = 1  # that share their scales, in fp8

    def draw(self, trial: Trial, outputs: int, columns: int) -> Weight:
        """A matrix that keeps activations at about their size, with every code and zero point."""
        size = columns**-0.5
        if self.kind == "dense":
            return DenseWeight(trial.normal(outputs, columns) * size)
        group = self.group_size or columns
        scales = (trial.normal(outputs, columns // group).abs() + 0.5) * size
        order = trial.integers(columns, columns) if self.shuffled else None
        levels = 16 if self.kind in ("int4", "fp4") else 256
        codes = trial.integers(levels, outputs, columns, dtype=torch.uint8)
        if self.kind == "fp4":
            # Each row's scales span two octaves, somewhere from the subnormals to the largest.
            tops = trial.integers(0x7F - 15, outputs, 1) + 15
            small = (tops - trial.integers(16, *scales.shape)).to(torch.uint8)
            largest = decode(tops[:, 0].to(torch.uint8))
            return Fp4Weight(codes, small, scales[:, 0] / 3 / largest, group, order)
        if self.kind == "fp8":
            codes[(codes & 0x7F) == 0x7F] = 0  # NaN
            shared = scales[torch.arange(outputs) // self.block_rows]
            return Fp8Weight(codes, shared / 128, group, order)
        zeros = trial.integers(levels + 1, *scales.shape, dtype=torch.int16)
        scales = (scales * 2 / levels).to(torch.float16 if levels == 16 else torch.float32)
        return IntWeight(codes, scales, zeros, levels.bit_length() - 1, group, order)


def _rounds_inputs(trial: Trial, weight: Weight) -> bool:
    return trial.kernels.rounds_fp8_inputs and isinstance(weight, Fp8Weight)


def _exact_inputs(trial: Trial, x: Tensor, weight: Weight) -> Tensor:
    """Near ``x``, but such that rounding to FP8 changes nothing, so the usual tolerances hold."""
    if not (isinstance(weight, Fp8Weight) and _rounds_inputs(trial, weight)):
        return x
    order = slice(None) if weight.input_order is None else weight.input_order.long()
    groups = x.cpu().float()[:, order].unflatten(1, (-1, weight.group_size))
    # A power of two, under which each group's largest saturates; and not the same for all.
    octaves = (groups.abs().amax(2, keepdim=True) / FP8_MAX).log2().floor()
    codes = (groups / octaves.exp2()).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    octaves -= trial.integers(3, *octaves.shape)
    exact = torch.empty(x.shape)
    exact[:, order] = (codes.float() * octaves.exp2()).flatten(1)
    return exact.to(x)


def linear(trial: Trial, layout: Layout, rows: Sequence[int], outputs: int, columns: int) -> None:
    weight = layout.draw(trial, outputs, columns)
    matrix, plain = trial.kernels.pack(weight), trial.reference.pack(weight)
    for index, count in enumerate(rows):
        x = _exact_inputs(trial, trial.activations(count, columns), weight)
        bias = None if index % 2 else trial.activations(outputs)
        actual = trial.kernels.linear(x, matrix, bias)
        trial.close(actual, trial.reference.linear(x, plain, bias))
        if index == 0:
            trial.equal(trial.kernels.linear(x, matrix, bias), actual)  # no order-dependent sums
            trial.close(trial.kernels.logits(x, matrix), trial.reference.logits(x, plain))


def _large_activations(trial: Trial, layout: Layout, outputs: int, columns: int) -> None:
    """An unscaled code times one of these overflows float16, though the result does not."""
    weight = layout.draw(trial, outputs, columns)
    matrix, plain = trial.kernels.pack(weight), trial.reference.pack(weight)
    for rows in 1, 45, 200:
        x = trial.activations(rows, columns)
        x[:, 3], x[:, 4], x[:, -1] = 14_500, 20_000, -15_000
        x = _exact_inputs(trial, x, weight)
        trial.close(trial.kernels.linear(x, matrix), trial.reference.linear(x, plain))


def _rows_apart(trial: Trial, outputs: int, columns: int) -> None:
    """Rows of any size, zeros, NaN and infinity, none of which may affect another's rounding."""
    for layout in Layout("fp8"), Layout("fp8", 128):
        weight = layout.draw(trial, outputs, columns)
        matrix, plain = trial.kernels.pack(weight), trial.reference.pack(weight)
        x = trial.activations(6, columns)
        x[0], x[1] = x[0] * 1000, x[1] / 100
        x = _exact_inputs(trial, x, weight)
        x[2], x[4, 5], x[5, -1] = 0, torch.nan, torch.inf
        actual, expected = trial.kernels.linear(x, matrix), trial.reference.linear(x, plain)
        trial.close(actual[:4], expected[:4])
        trial.equal(actual.isfinite(), expected.isfinite())


def _many_rows(trial: Trial, layouts: Sequence[Layout], outputs: int, columns: int) -> None:
    for layout in layouts:
        weight = layout.draw(trial, outputs, columns)
        x = _exact_inputs(trial, trial.activations(UNPACKED_ROWS, columns), weight)
        expected = trial.reference.linear(x, trial.reference.pack(weight))
        trial.close(trial.kernels.linear(x, trial.kernels.pack(weight)), expected)


def linear_by_head(trial: Trial, rows: int, heads: int, outputs: int, columns: int) -> None:
    stack = [Layout("dense").draw(trial, outputs, columns) for _ in range(heads)]
    packed, plain = trial.kernels.pack_experts(stack), trial.reference.pack_experts(stack)
    for tokens, unused in (1, 0), (rows, 8):
        x = trial.activations(tokens, heads, columns + unused)
        x[..., columns:] = torch.nan
        expected = trial.reference.linear_by_head(x.flatten(1), plain)
        trial.close(trial.kernels.linear_by_head(x.flatten(1), packed), expected)


def lora(trial: Trial, rows: int, rank: int, outputs: int, columns: int) -> None:
    bank = LoraBank(
        trial.activations(3, rank, columns, scale=columns**-0.5),
        trial.activations(3, outputs, rank, scale=rank**-0.5),
    )
    ids = trial.indices(trial.integers(4, rows) - 1)
    ids[0], ids[-2:] = -1, 2
    x, before = trial.activations(rows, columns), trial.activations(rows, outputs)
    x[0] = torch.nan  # a neighbour without an adapter
    actual, expected = before.clone(), before.clone()
    trial.kernels.add_lora(actual, x, bank, ids)
    trial.reference.add_lora(expected, x, bank, ids)
    trial.close(actual, expected)
    trial.equal(actual[ids < 0], before[ids < 0])


def experts(
    trial: Trial,
    layout: Layout,
    rows: Sequence[int],
    count: int,
    hidden: int,
    width: int,
    top_k: int = 2,
    down_layout: Layout | None = None,
    activation: Activation = "silu",
    biased: bool = False,
    weigh_inputs: bool = False,
) -> None:
    # Real models have too many to draw, or to hold in float32, so a few are used in turn.
    distinct = max(2, min(count, _EXPERT_WEIGHTS // (hidden * width)))
    neurons = width if activation == "relu2" else 2 * width
    gate_up = [layout.draw(trial, neurons, hidden) for _ in range(distinct)]
    down = [(down_layout or layout).draw(trial, hidden, width) for _ in range(distinct)]
    turns = [index % distinct for index in range(count)]
    packed = [trial.kernels.pack_experts([side[i] for i in turns]) for side in (gate_up, down)]
    unpacked = map(trial.reference.pack_experts, (gate_up, down))
    plain = [[side[i] for i in turns] for side in unpacked]
    up_bias, down_bias = (
        trial.activations(count, n) if biased else None for n in (neurons, hidden)
    )
    rules = activation, (up_bias, down_bias), weigh_inputs
    copiers = list(_copiers(trial, down[0], count))
    for tokens in rows:
        x, logits = trial.activations(tokens, hidden), trial.activations(tokens, count)
        x = _exact_inputs(trial, x, gate_up[0])
        logits[:, count // 2], logits[:, -1] = -9, 2  # one expert is idle and one is crowded
        ids, weights = trial.reference.route(logits, Routing(top_k))
        actual = trial.kernels.experts(x, ids, weights, packed[0], packed[1], *rules)
        if copiers:
            # A neuron near a tie may round either way, so the truth takes the kernel's neurons.
            rounded = _neurons(trial, x, ids, weights, (packed[0], plain[0]), copiers, rules)
            y = torch.zeros(ids.numel(), hidden, device=x.device)
            for expert, matrix in enumerate(plain[1]):
                (own,) = torch.where(ids.flatten() == expert)
                y[own] = matrix.apply(rounded[own]) + (
                    0 if down_bias is None else down_bias[expert]
                )
            y = y if weigh_inputs else y * weights.view(-1, 1)
            expected = y.view(tokens, top_k, hidden).sum(1).to(x.dtype)
        else:
            expected = trial.reference.experts(x, ids, weights, plain[0], plain[1], *rules)
        trial.close(actual, expected)


class _Copier(NamedTuple):
    """In place of every expert's down matrix, it passes on the next ``width`` neurons."""

    width: int
    packed: Any
    plain: Any


def _copiers(trial: Trial, down: Weight, count: int) -> Iterator[_Copier]:
    """Enough to read out all the neurons, if ``down`` has them rounded to FP8."""
    if not (isinstance(down, Fp8Weight) and _rounds_inputs(trial, down)):
        return
    hidden, width = down.codes.shape
    for first in range(0, width, hidden):
        weight = replace(
            down, codes=torch.zeros_like(down.codes), scales=torch.ones_like(down.scales)
        )
        copied = len(weight.codes.diagonal(first).fill_(_FP8_ONE))
        plain = trial.reference.pack_experts([weight]) * count
        yield _Copier(copied, trial.kernels.pack_experts([weight] * count), plain)


def _neurons(
    trial: Trial,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: tuple[Any, Any],
    copiers: Sequence[_Copier],
    rules: tuple[Activation, tuple[Tensor | None, Tensor | None], bool],
) -> Tensor:
    """The kernel's, for each token and choice. Each must be the reference's, rounded to FP8."""
    (activation, (bias, _), weigh_inputs), (packed, plain) = rules, gate_up
    rules, top_k = (activation, (bias, None), weigh_inputs), ids.shape[1]
    weights = weights if weigh_inputs else torch.ones_like(weights)
    apart = x.repeat_interleave(top_k, 0), ids.view(-1, 1), weights.view(-1, 1)
    found, truths = [], []
    for copier in copiers:
        # The call keeps its shapes, so that it sums and rounds exactly as it did.
        choices = [
            trial.kernels.experts(x, ids, weights * alone, packed, copier.packed, *rules)
            for alone in torch.eye(top_k, device=x.device)
        ]
        found.append(torch.stack(choices, 1).flatten(0, 1)[:, : copier.width])
        truth = trial.reference.experts(*apart, plain, copier.plain, *rules)
        truths.append(truth[:, : copier.width])
    actual, truth = torch.cat(found, 1), torch.cat(truths, 1)
    rounding = truth.abs() * _FP8_ROUNDING
    trial.close(actual, truth + (actual - truth).clamp(-rounding, rounding))
    return actual


def checks(tiny: bool) -> dict[str, Check]:
    layouts = {
        "dense": Layout("dense"),
        "int4": Layout("int4", 128),
        "int4, act-order, groups of 16": Layout("int4", 16, shuffled=True),
        "int8": Layout("int8"),
        "fp8": Layout("fp8", 64),
        "fp4": Layout("fp4", 16),
    }
    found: dict[str, Check] = {}
    for name, layout in layouts.items():
        columns = 3584 if not tiny else 48 if layout.shuffled else 640
        rows = (2, 257) if tiny else (1, 7, 24, 64, 200, 700)
        found[f"linear, {name}"] = partial(
            linear, layout=layout, rows=rows, outputs=29 if tiny else 4611, columns=columns
        )
        side = layout.group_size or 48
        count, hidden, width = (3, side, side) if tiny else (16, 2048, 768)
        found[f"experts, {name}"] = partial(
            experts,
            layout=layout,
            rows=(1, 100, 1500) if not tiny else (1, 40) if name == "dense" else (3,),
            count=count,
            hidden=hidden,
            width=width,
        )
    for name, layout in {
        "row": Layout("fp8"),
        "group": Layout("fp8", 128),
        "block": Layout("fp8", 128, block_rows=128),
    }.items():
        found[f"linear, fp8 by {name}"] = partial(
            linear,
            layout=layout,
            rows=(3,) if tiny else (1, 7, 64, 201, 2100),
            outputs=256 if tiny else 4608,
            columns=384 if tiny else 3712,  # not a multiple of four groups
        )
    found["experts, fp8 by row"] = partial(
        experts,
        layout=Layout("fp8"),
        rows=(3,) if tiny else (1, 1500),
        count=3 if tiny else 16,
        hidden=96 if tiny else 2048,
        width=32 if tiny else 768,
    )
    found["linear, fp8 apart"] = partial(
        _rows_apart, outputs=16 if tiny else 1024, columns=256 if tiny else 20_480
    )
    found["linear, many rows"] = partial(
        _many_rows,
        layouts=[layouts[name] for name in ("int4", "int8", "fp8", "fp4")],
        outputs=45 if tiny else 4611,
        columns=128 if tiny else 3584,
    )
    found["experts, GELU"] = partial(
        experts,
        layout=layouts["dense"],
        rows=(3,) if tiny else (1, 100),
        count=3 if tiny else 16,
        hidden=48 if tiny else 2048,
        width=48 if tiny else 512,
        activation="gelu_tanh",
    )
    found["linear, fp4, groups of 32"] = partial(
        linear,
        layout=Layout("fp4", 32),
        rows=(2,) if tiny else (1, 24, 200, 700),
        outputs=29 if tiny else 4611,
        columns=320 if tiny else 2880,
    )
    found["linear_by_head"] = partial(
        linear_by_head,
        rows=5 if tiny else 700,
        heads=3 if tiny else 16,
        outputs=20 if tiny else 512,
        columns=12 if tiny else 128,
    )
    some_experts = partial(experts, rows=(2,) if tiny else (1, 100), count=3 if tiny else 32)
    found["experts, fp4 with biases"] = partial(
        some_experts,
        layout=Layout("fp4", 32),
        hidden=32 if tiny else 2880,
        width=512 if tiny else 736,  # wide enough to be split, and a bias must count once
        activation="clamped_swiglu",
        biased=True,
    )
    found["experts, weighed inputs"] = partial(
        some_experts,
        layout=layouts["dense"],
        hidden=48 if tiny else 1024,
        width=21 if tiny else 464,
        activation="relu2",
        weigh_inputs=True,
    )
    for name in "int4", "int8", "fp8", "fp4":
        outputs, columns = (16, 128) if tiny else (5120, 5120)
        found[f"large activations, {name}"] = partial(
            _large_activations, layout=layouts[name], outputs=outputs, columns=columns
        )
    outputs, columns = (270, 520) if tiny else (6144, 4096)
    return found | {
        "lora": partial(lora, rows=19 if tiny else 700, rank=16, outputs=outputs, columns=columns),
        "lora, few rows": partial(lora, rows=3, rank=32, outputs=outputs, columns=columns),
    }
