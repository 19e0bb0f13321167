# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Kernels that treat each row by itself: embedding, norms, activations, gates and gathers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwell.kernels.arguments import NormGroups
from shardwell.kernels.gpu import dependent
from shardwell.kernels.gpu.card import ceil_div, power_of_two
from shardwell.kernels.shapes import GELU_CUBIC, GELU_SLOPE, SWIGLU_LIMIT, SWIGLU_SLOPE, Activation

_GELU_CUBIC = tl.constexpr(GELU_CUBIC)
_GELU_SLOPE = tl.constexpr(GELU_SLOPE)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SWIGLU_SLOPE = tl.constexpr(SWIGLU_SLOPE)
_BLOCK = 1024  # 16 bytes for each thread of four warps


@triton.jit(do_not_specialize=["token_ids", "first_id", "held"])
def _embed(out, table, token_ids, first_id, held, scale, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(token_ids + token).to(tl.int64) - first_id
    inside = columns < width
    values = tl.load(table + row * width + columns, inside & (row >= 0) & (row < held), 0.0)
    tl.store(out + token * width + columns, values.to(tl.float32) * scale, inside)


def embed(token_ids: Tensor, table: Tensor, first_id: int, scale: float) -> Tensor:
    held, width = table.shape
    out = table.new_empty(len(token_ids), width)
    grid = len(out), ceil_div(width, _BLOCK)
    _embed[grid](out, table, token_ids, first_id, held, float(scale), width, _BLOCK)
    return out


@triton.jit
def _rms_norm(out, x, residual, weight, eps, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
        total = values.to(residual.dtype.element_ty)
        values = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    if residual is not None:
        # Only after the sum, which all warps join, has every read of the old values been made.
        tl.store(residual + at, total, inside)
    tl.store(out + at, values * scale * gain, inside)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, early: bool) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    block = power_of_two(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(rows,)](
        out, x, residual, weight, float(eps), width, block, num_warps=warps, launch_pdl=early
    )
    return out


@triton.jit
def _sum_squares(out, x, spans, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    end = tl.load(spans + 4 * group + 2)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(tl.load(spans + 4 * group + 1), end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + columns, columns < end, 0.0).to(tl.float32)
        total += values * values
    tl.store(out + row * tl.num_programs(1) + group, tl.sum(total))


def sum_squares(x: Tensor, groups: NormGroups) -> Tensor:
    grid = len(x), len(groups.spans)
    out = x.new_empty(grid, dtype=torch.float32)
    _sum_squares[grid](out, x, groups.spans, x.shape[1], _BLOCK)
    return out


@triton.jit
def _normalize_groups(x, squares, spans, gain, eps, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    end = tl.load(spans + 4 * group + 2)
    total = tl.load(squares + row * tl.num_programs(1) + group)
    scale = tl.rsqrt(total / tl.load(spans + 4 * group + 3) + eps)
    for start in range(tl.load(spans + 4 * group), end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < end
        values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
        values *= scale * tl.load(gain + columns, inside, 0.0).to(tl.float32)
        tl.store(x + row * width + columns, values, inside)


def normalize_groups(x: Tensor, squares: Tensor, groups: NormGroups) -> None:
    grid = len(x), len(groups.spans)
    _normalize_groups[grid](
        x, squares, groups.spans, groups.gain, float(groups.eps), x.shape[1], _BLOCK
    )


@triton.jit
def _scaled_add(total, x, total_scale, x_scale, width, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    kept = tl.load(total + at, inside, 0.0).to(tl.float32) * total_scale
    tl.store(total + at, kept + tl.load(x + at, inside, 0.0).to(tl.float32) * x_scale, inside)


def scaled_add(total: Tensor, x: Tensor, total_scale: float, x_scale: float) -> None:
    rows, width = x.shape
    grid = rows, ceil_div(width, _BLOCK)
    _scaled_add[grid](total, x, float(total_scale), float(x_scale), width, _BLOCK)


@triton.jit(do_not_specialize=["adapter_ids", "adapter"])
def _copy_rows(y, x, adapter_ids, adapter, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    copied = (columns < width) & (tl.load(adapter_ids + row) == adapter)
    tl.store(y + row * width + columns, tl.load(x + row * width + columns, copied), copied)


def copy_rows(y: Tensor, x: Tensor, adapter_ids: Tensor, adapter: int) -> None:
    rows, width = x.shape
    _copy_rows[rows, ceil_div(width, _BLOCK)](y, x, adapter_ids, adapter, width, _BLOCK)


@triton.jit
def _act_and_mul(out, gate_up, width, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = gate_up + row * 2 * width + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + width, inside, 0.0).to(tl.float32)
    inner = gate
    if ACTIVATION == "gelu_tanh":
        inner = gate * (gate * gate * _GELU_CUBIC + 1) * _GELU_SLOPE
    if ACTIVATION == "clamped_swiglu":  # ``tl.minimum`` would hide a NaN
        gate = tl.where(gate > _SWIGLU_LIMIT, _SWIGLU_LIMIT, gate)
        up = tl.where(up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, up)
        up = tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up) + 1
        inner = gate * _SWIGLU_SLOPE
    tl.store(out + row * width + columns, gate / (1 + tl.exp(-inner)) * up, inside)


# Each activation is a kernel of its own, so that a profile or a fault names it.
@triton.jit
def _silu_mul(out, gate_up, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    _act_and_mul(out, gate_up, width, BLOCK, "silu")


@triton.jit
def _gelu_mul(out, gate_up, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    _act_and_mul(out, gate_up, width, BLOCK, "gelu_tanh")


@triton.jit
def _clamped_swiglu(out, gate_up, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    _act_and_mul(out, gate_up, width, BLOCK, "clamped_swiglu")


@triton.jit
def _relu_squared(out, x, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + at, columns < width, 0.0).to(tl.float32)
    tl.store(out + at, tl.where(values < 0, 0.0, values * values), columns < width)


def act_and_mul(gate_up: Tensor, activation: Activation, early: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // (1 if activation == "relu2" else 2)
    out, grid = gate_up.new_empty(rows, width), (rows, ceil_div(width, _BLOCK))
    if activation == "silu":
        launch = _silu_mul[grid]
    elif activation == "gelu_tanh":
        launch = _gelu_mul[grid]
    else:
        launch = _relu_squared[grid] if activation == "relu2" else _clamped_swiglu[grid]
    launch(out, gate_up, width, _BLOCK, launch_pdl=early)
    return out


@triton.jit
def _sigmoid_gate(
    out, x, gate, width, ONE_GATE: tl.constexpr, ADDING: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = row * width + columns
    gates = tl.load(gate + row) if ONE_GATE else tl.load(gate + at, inside, 0.0)
    gated = tl.load(x + at, inside, 0.0).to(tl.float32) / (1 + tl.exp(-gates.to(tl.float32)))
    if ADDING:
        gated += tl.load(out + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, gated, inside)


def sigmoid_gate(x: Tensor, gate: Tensor, into: Tensor | None) -> Tensor:
    rows, width = x.shape
    out, grid = torch.empty_like(x) if into is None else into, (rows, ceil_div(width, _BLOCK))
    _sigmoid_gate[grid](out, x, gate, width, gate.shape[1] == 1, into is not None, _BLOCK)
    return out


@triton.jit(do_not_specialize=["choices", "fan_out"])
def _reorder(out, x, orders, choices, fan_out, x_width, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    if choices is not None:
        orders += tl.load(choices + row).to(tl.int64) * width
    sources = tl.load(orders + columns, inside, 0)
    values = tl.load(x + row // fan_out * x_width + sources, inside)
    tl.store(out + row * width + columns, values, inside)


def reorder(x: Tensor, orders: Tensor, choices: Tensor | None = None, fan_out: int = 1) -> Tensor:
    """Row ``i`` is ``x[i // fan_out]`` with its columns in the order ``orders[choices[i]]``."""
    rows, width = len(x) * fan_out, orders.shape[1]
    out = x.new_empty(rows, width)
    grid = rows, ceil_div(width, _BLOCK)
    _reorder[grid](out, x, orders, choices, fan_out, x.shape[1], width, _BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_parts(out, parts, bias, count, width, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    dependent.wait(launch_pdl)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros([8, BLOCK], tl.float32)
    for first in range(0, count, 8):
        part = first + tl.arange(0, 8)[:, None]
        at = (row * count + part) * width + columns[None, :]
        total += tl.load(parts + at, (part < count) & inside[None, :], 0.0).to(tl.float32)
    result = tl.sum(total, 0)
    if bias is not None:
        result += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, result, inside)


def add_parts(parts: Tensor, bias: Tensor | None, dtype: torch.dtype, early: bool) -> Tensor:
    """Sum ``[rows, count, width]`` over ``count``, always in the same order, unlike atomics."""
    rows, count, width = parts.shape
    out = parts.new_empty(rows, width, dtype=dtype)
    _add_parts[rows, ceil_div(width, 512)](out, parts, bias, count, width, 512, launch_pdl=early)
    return out
