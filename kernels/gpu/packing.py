"""The layout of matrices on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwell.kernels.gpu.card import Card, ceil_div
from shardwell.kernels.weights import (
    DenseWeight,
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    QuantizedWeight,
    Weight,
    e2m1,
)


class PackedFormat(IntEnum):
    DENSE = 0
    INT4 = 1
    INT8 = 2
    FP8 = 3
    FP4 = 4
    E4M3 = 5  # FP8 in plain rows, for FP8 tensor cores

    @property
    def per_word(self) -> int:
        """Codes in an int32."""
        return 8 if self in (PackedFormat.INT4, PackedFormat.FP4) else 4


#: The low bits of a float32 scale that hold its group's zero point. A 16-bit scale has nothing
#: there; a float32 one is rounded by 3 parts in 100,000 at most.
ZERO_BITS = {PackedFormat.INT4: 5, PackedFormat.INT8: 9}
#: The side of the square blocks that share a scale in DeepSeek's and Qwen3's FP8.
SCALE_BLOCK = 128


@dataclass(frozen=True)
class Matrices:
    """A stack of equal-shaped matrices: one for a linear layer, or one for each expert.

    Quantised columns are cut into steps that lie within one group. A step of all the outputs is
    contiguous, so a program reads one unbroken run of bytes in each turn of its loop.

    FP4's groups are too short for that. A word of its ``scales`` has the e4m3 bytes of four groups,
    and a step lies within those.

    ``E4M3`` needs no unpacking, so its values are laid out as dense ones and its scales are floats.
    """

    format: PackedFormat
    outputs: int
    columns: int
    values: Tensor  # dense: [count, outputs, columns]; else int32 [count, steps, outputs, words]
    step: int = 0
    run: int = 0  # see ``_words``
    scales: Tensor | None = None  # int32 [count, groups, outputs]: float32 bits, see ZERO_BITS
    input_order: Tensor | None = None  # int32 [count, columns]
    scale_columns: int = 0  # that one word of ``scales`` covers
    output_scales: Tensor | None = None  # float32 [count, outputs], of FP4
    block_scales: Tensor | None = None  # of one E4M3 matrix, if it has them; see ``_block_scales``

    @property
    def words(self) -> int:
        """For one output in one step."""
        return self.step // self.format.per_word


def pack(
    card: Card, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device
) -> Matrices:
    dense = [weight for weight in weights if isinstance(weight, DenseWeight)]
    if not dense:
        quantised = [weight for weight in weights if not isinstance(weight, DenseWeight)]
        return _pack_quantised(card, quantised, dtype, device)
    outputs, columns = dense[0].values.shape
    values = torch.empty(len(weights), outputs, columns, dtype=dtype, device=device)
    for target, weight in zip(values, dense, strict=True):
        target.copy_(weight.values)
    return Matrices(PackedFormat.DENSE, outputs, columns, values)


def _pack_quantised(
    card: Card, weights: Sequence[QuantizedWeight], dtype: torch.dtype, device: torch.device
) -> Matrices:
    first = weights[0]
    floats = PackedFormat.FP4 if isinstance(first, Fp4Weight) else PackedFormat.FP8
    form = PackedFormat[f"INT{first.bits}"] if isinstance(first, IntWeight) else floats
    outputs, columns = first.codes.shape
    covered = first.group_size * (4 if form == PackedFormat.FP4 else 1)
    step = min(covered & -covered, columns & -columns, 32 if dtype == torch.float32 else 128)
    order = _input_order(weights, device)
    if form == PackedFormat.FP8 and card.multiplies_fp8(dtype) and step >= 32:  # one instruction's
        return _pack_e4m3(weights, step, order, device)
    run = 2 if card.capability == 90 else 4
    shape = len(weights), columns // step, outputs, step // form.per_word
    values = torch.empty(shape, dtype=torch.int32, device=device)
    shape_of_scales = len(weights), ceil_div(columns, covered), outputs
    scales = torch.empty(shape_of_scales, dtype=torch.int32, device=device)
    for index, weight in enumerate(weights):
        codes = weight.codes.to(device)
        scales[index] = _scale_words(weight, codes, form).T
        values[index] = _words(codes, form, step, run).transpose(0, 1)

    row_scales = [weight.row_scales for weight in weights if isinstance(weight, Fp4Weight)]
    output_scales = torch.stack(row_scales).to(device, torch.float32) if row_scales else None
    return Matrices(
        form, outputs, columns, values, step, run, scales, order, covered, output_scales
    )


def _input_order(weights: Sequence[QuantizedWeight], device: torch.device) -> Tensor | None:
    if all(weight.input_order is None for weight in weights):
        return None
    plain = torch.arange(weights[0].codes.shape[1], dtype=torch.int32)
    orders = [plain if weight.input_order is None else weight.input_order for weight in weights]
    return torch.stack(orders).to(device, torch.int32)


def _pack_e4m3(
    weights: Sequence[QuantizedWeight], step: int, order: Tensor | None, device: torch.device
) -> Matrices:
    first = weights[0]
    (outputs, columns), groups = first.codes.shape, first.scales.shape[1]
    codes = torch.empty(len(weights), outputs, columns, dtype=torch.uint8, device=device)
    scales = torch.empty(len(weights), groups, outputs, dtype=torch.float32, device=device)
    for index, weight in enumerate(weights):
        codes[index].copy_(weight.codes)
        scales[index].copy_(weight.scales.T)
    blocks = _block_scales(first) if len(weights) == 1 else None
    return Matrices(
        PackedFormat.E4M3, outputs, columns, codes.view(torch.float8_e4m3fn), step,
        scales=scales, input_order=order, scale_columns=first.group_size,
        block_scales=None if blocks is None else blocks.to(device),
    )  # fmt: skip


def _block_scales(weight: QuantizedWeight) -> Tensor | None:
    """``[blocks of outputs, groups]``, if whole blocks share their scales, as cuBLAS reads them.

    It assumes that the groups are padded to a multiple of four.
    """
    if weight.group_size != SCALE_BLOCK or len(weight.scales) % SCALE_BLOCK:
        return None
    blocks = weight.scales.unflatten(0, (-1, SCALE_BLOCK))
    if not (blocks == blocks[:, :1]).all():
        return None
    return F.pad(blocks[:, 0], (0, -blocks.shape[2] % 4), value=1.0).contiguous()


def _words(codes: Tensor, form: PackedFormat, step: int, run: int) -> Tensor:
    """``[outputs, steps, words]``, ordered so that unpacking moves nothing between threads.

    A tensor core takes a row from four threads, which hold ``run`` of its columns in turn. Each
    thread's codes are put side by side. Even ones go in the low half of a word and odd ones in
    the high half, so that one shift and one mask give a register with two neighbours in it.
    """
    per_word = form.per_word
    threads = min(step // per_word, 4)
    dealt = codes.reshape(-1, step // (threads * run), threads, run).transpose(1, 2)
    halves = dealt.reshape(-1, per_word // 2, 2).transpose(1, 2).flatten()
    if per_word == 8:
        halves = halves[0::2] | halves[1::2] << 4
    return halves.view(torch.int32).view(len(codes), -1, step // per_word)


def unpack(matrices: Matrices, index: int, outputs: slice) -> Tensor:
    """Some outputs of one matrix as float32 ``[outputs, columns]``, in plain torch."""
    if matrices.scales is None:
        return matrices.values[index, outputs].float()
    form, step, run = matrices.format, matrices.step, matrices.run
    if form == PackedFormat.E4M3:
        groups = matrices.values[index, outputs].float().unflatten(1, (-1, matrices.scale_columns))
        numbers: Tensor = groups.mul_(matrices.scales[index, :, outputs].T[:, :, None])
        return numbers.flatten(1)
    words = matrices.values[index, :, outputs].transpose(0, 1).contiguous()
    codes, per_word = words.view(torch.uint8), form.per_word
    if per_word == 8:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1)
    # The inverse of ``_words``.
    threads = min(step // per_word, 4)
    dealt = codes.reshape(-1, 2, per_word // 2).transpose(1, 2)
    codes = dealt.reshape(-1, threads, step // (threads * run), run).transpose(1, 2)
    scales = matrices.scales[index, :, outputs].T.contiguous()[:, :, None]
    if matrices.output_scales is not None:
        numbers = e2m1(codes).reshape(len(scales), -1, matrices.scale_columns // 4)
        small = scales.flatten(1).view(torch.float8_e4m3fn)[:, : numbers.shape[1], None].float()
        return numbers.mul_(small * matrices.output_scales[index, outputs, None, None]).flatten(1)
    codes = codes.reshape(*scales.shape[:2], -1)
    if form == PackedFormat.FP8:
        numbers = codes.view(torch.float8_e4m3fn).float()
        return numbers.mul_(scales.view(torch.float32) / 256).flatten(1)
    zeros = scales & (1 << ZERO_BITS[form]) - 1
    return codes.float().sub_(zeros).mul_((scales ^ zeros).view(torch.float32)).flatten(1)


def _scale_words(weight: QuantizedWeight, codes: Tensor, form: PackedFormat) -> Tensor:
    if isinstance(weight, Fp4Weight):
        padded = F.pad(weight.scales.to(codes.device), (0, -weight.scales.shape[1] % 4))
        return padded.contiguous().view(torch.int32)
    scales = weight.scales.to(codes.device, torch.float32)
    if isinstance(weight, Fp8Weight):
        # The kernel reads codes as 1/256 of their value, and the code for NaN as a number.
        broken = ((codes & 0x7F) == 0x7F).unflatten(1, (-1, weight.group_size)).any(2)
        return torch.where(broken, torch.nan, scales * 256).view(torch.int32)
    unit = 1 << ZERO_BITS[form]
    words = torch.where(scales.isnan(), torch.nan, scales).view(torch.int32)
    return (words + unit // 2) & -unit | weight.zeros.to(codes.device, torch.int32)
