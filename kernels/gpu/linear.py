"""Chooses between cuBLAS and the packed-weight kernel for a linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwell.kernels.gpu import matmul, rowwise, scaled
from shardwell.kernels.gpu.card import Card, ceil_div, power_of_two
from shardwell.kernels.gpu.packing import Matrices, PackedFormat
from shardwell.kernels.shapes import UNPACKED_ROWS


def linear(
    card: Card, x: Tensor, matrix: Matrices, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """``x @ matrix.T + bias`` as ``dtype``, which is that of ``x`` if there is a bias."""
    if matrix.format == PackedFormat.DENSE:
        return _dense(x, matrix.values[0], bias, dtype)
    if matrix.input_order is not None:
        x = rowwise.reorder(x, matrix.input_order)
    if dtype == x.dtype:  # logits stay fused: a dense copy of an output head would take gigabytes
        if card.prefers("scaled_mm", len(x)) and scaled.suits_torch(card, matrix):
            return scaled.linear(card, x, matrix, bias)
        if len(x) >= UNPACKED_ROWS and matrix.format != PackedFormat.E4M3:
            return F.linear(x, matmul.dequantize(matrix, dtype), bias)

    height = matmul.tile_height(card, matrix, len(x), x.dtype)
    # A warm-up's step of ``UNPACKED_ROWS`` does not come here, so it cannot stand for smaller ones.
    tiles = ceil_div(min(power_of_two(len(x)), UNPACKED_ROWS // 2), height)
    splits = matmul.count_splits(card, matrix, tiles, height, x.dtype)
    if splits == 1:
        return matmul.multiply(card, x, matrix, 1, dtype, bias=bias).squeeze(1)
    parts = matmul.multiply(card, x, matrix, splits, torch.float32)
    return rowwise.add_parts(parts, bias, dtype, card.launches_early)


def linear_by_head(x: Tensor, stack: Matrices) -> Tensor:
    """One batched matmul. cuBLAS takes the heads' strides, so nothing is copied."""
    heads = x.unflatten(1, (len(stack.values), -1))[..., : stack.columns]
    out = x.new_empty(len(x), len(stack.values), stack.outputs)
    torch.bmm(heads.transpose(0, 1), stack.values.mT, out=out.transpose(0, 1))
    return out.flatten(1)


def _dense(x: Tensor, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == x.dtype:
        return F.linear(x, values, bias)
    if x.is_cpu:  # under the interpreter: only CUDA can widen the result
        return F.linear(x.to(dtype), values.to(dtype))
    return torch.mm(x, values.T, out_dtype=dtype)
