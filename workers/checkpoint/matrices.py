"""Turns pieces of stored matrices, in any format, into the layouts that kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardwell.kernels.weights import (
    GROUP_ALIGNMENT,
    DenseWeight,
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    Weight,
    e2m1,
)


@dataclass(frozen=True)
class Quantized:
    """The common ground of all formats: a code for each weight and a group for each column."""

    codes: Tensor  # [rows, columns] uint8
    scales: Tensor  # [rows, groups]; for FP4, the bits of E4M3 values
    zeros: Tensor | None  # [rows, groups] int16; None if the codes are floats
    groups: Tensor  # [columns] int64, in any order and of any sizes
    bits: int
    row_scales: Tensor | None = None  # [rows] float32, which FP4 alone has

    def dequantize(self) -> Tensor:
        if self.row_scales is not None:
            scales = self.scales.view(torch.float8_e4m3fn).float() * self.row_scales[:, None]
            return e2m1(self.codes) * scales[:, self.groups]
        if self.zeros is None:
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float() - self.zeros[:, self.groups]
        return values * self.scales[:, self.groups].float()

    def has_codes_like(self, other: "Quantized") -> bool:
        return self.bits == other.bits and (self.zeros is None) == (other.zeros is None)

    def is_like(self, other: "Quantized") -> bool:
        return self.has_codes_like(other) and torch.equal(self.groups, other.groups)


StoredMatrix = Tensor | Quantized


def take(tensor: Tensor, index: range | Tensor, dim: int = 0) -> Tensor:
    if isinstance(index, range):
        span = tensor.narrow(dim, index.start, index[-1] + 1 - index.start if index else 0)
        return span[(slice(None),) * dim + (slice(None, None, index.step),)]
    return tensor.index_select(dim, index)


def as_tensor(index: range | Tensor) -> Tensor:
    return torch.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def stack(pieces: Sequence[StoredMatrix]) -> StoredMatrix:
    """One matrix of all the pieces' rows, in memory of its own.

    Pieces that are quantised differently cannot share a kernel call, so they become dense.
    """
    quantized = [piece for piece in pieces if isinstance(piece, Quantized)]
    if len(quantized) < len(pieces) or not all(map(quantized[0].is_like, quantized)):
        return torch.cat([_dense(piece) for piece in pieces])
    zeros = [piece.zeros for piece in quantized if piece.zeros is not None]
    row_scales = [piece.row_scales for piece in quantized if piece.row_scales is not None]
    return replace(
        quantized[0],
        codes=torch.cat([piece.codes for piece in quantized]),
        scales=torch.cat([piece.scales for piece in quantized]),
        zeros=torch.cat(zeros) if zeros else None,
        row_scales=torch.cat(row_scales) if row_scales else None,
    )


def to_weight(piece: StoredMatrix) -> Weight:
    return to_weights([piece])[0]


def to_weights(pieces: Sequence[StoredMatrix]) -> list[Weight]:
    """Equal-shaped matrices in one layout and group size, as a stack of experts must be."""
    quantized = [piece for piece in pieces if isinstance(piece, Quantized)]
    if len(quantized) < len(pieces) or not all(map(quantized[0].has_codes_like, quantized)):
        return [DenseWeight(_dense(piece)) for piece in pieces]
    counts = [piece.groups.bincount() for piece in quantized]
    size = _group_size(torch.cat(counts), quantized[0].bits)
    slots = max(int(_slots(count, size).sum()) for count in counts)
    width = len(quantized[0].groups)
    in_place = slots * size == width and all((p.groups.diff() >= 0).all() for p in quantized)
    return [_regroup(piece, size, slots, in_place) for piece in quantized]


def _dense(piece: StoredMatrix) -> Tensor:
    return piece.dequantize() if isinstance(piece, Quantized) else piece


def _slots(counts: Tensor, size: int) -> Tensor:
    return (counts + size - 1) // size


def _group_size(counts: Tensor, bits: int) -> int:
    """The uniform group size for groups of ``counts`` columns.

    A shard that cuts through groups, or takes scattered act-order columns, leaves groups of
    unequal sizes. A small size then repeats scales, and a large one needs more padding.
    """
    sizes = counts[counts > 0].unique().tolist()
    if len(sizes) == 1 and sizes[0] % GROUP_ALIGNMENT == 0:
        return int(sizes[0])

    def cost(size: int) -> tuple[bool, int]:
        padded = any(count % size for count in sizes)  # which costs a gather in every matmul
        return padded, int(_slots(counts, size).sum()) * (size * bits // 8 + 4)

    return min((GROUP_ALIGNMENT << shift for shift in range(4)), key=cost)


def _regroup(piece: Quantized, size: int, slots: int, in_place: bool) -> Weight:
    """Lay each stored group out over whole slots of ``size`` columns."""
    counts = piece.groups.bincount()
    needed = _slots(counts, size)
    owners = torch.repeat_interleave(needed)
    owners = torch.cat([owners, owners[-1:].expand(slots - len(owners))])
    scales = piece.scales[:, owners].contiguous()
    zeros = None if piece.zeros is None else piece.zeros[:, owners].contiguous()
    codes, order = piece.codes, None
    if not in_place:
        ranked, columns = piece.groups.sort(stable=True)
        shifts = (needed.cumsum(0) - needed) * size - (counts.cumsum(0) - counts)
        places = torch.arange(len(columns)) + shifts[ranked]
        # Padding has the code that stands for a weight of 0. It repeats the input before it, since
        # kernels that round a group's inputs go by the largest.
        latest = torch.searchsorted(places, torch.arange(slots * size), right=True) - 1
        order = columns[latest].int()
        if zeros is None:
            codes = codes.new_zeros(len(codes), slots * size)
        else:
            codes = zeros.to(torch.uint8).repeat_interleave(size, dim=1)
        codes.index_copy_(1, places, piece.codes.index_select(1, columns))
    if piece.row_scales is not None:
        return Fp4Weight(codes.contiguous(), scales, piece.row_scales, size, order)
    if zeros is None:
        return Fp8Weight(codes.contiguous(), scales.float(), size, order)
    return IntWeight(codes.contiguous(), scales, zeros, piece.bits, size, order)
