"""The tools with which a format reads one rank's part of one stored matrix."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwell.workers.checkpoint.matrices import Quantized, StoredMatrix, as_tensor, take
from shardwell.workers.checkpoint.quantization import QuantSpec
from shardwell.workers.checkpoint.slices import WeightSlice
from shardwell.workers.checkpoint.store import TensorStore

_E4M3_MAX = 448
_E4M3_NAN = 0x7F  # above it lie the negative numbers
_E8M0_BIAS, _E8M0_NAN = 127, 0xFF
#: E4M3 holds the powers of two from 2**8 down to 2**-9.
_TOP_POWER, _POWER_SPAN = 8, 17
#: The E4M3 bits of 2**8, halved this many times.
_HALVINGS = torch.exp2(_TOP_POWER - torch.arange(256.0)).to(torch.float8_e4m3fn).view(torch.uint8)


class MatrixReader:
    """Tensor names are relative to the module. ``rows`` and ``columns`` are this rank's."""

    take = staticmethod(take)

    def __init__(self, store: TensorStore, cut: WeightSlice, quant: QuantSpec) -> None:
        self._store, self._cut = store, cut
        self.quant = quant
        self.module, self.shape = cut.module, cut.shape
        self.rows, self.columns = cut.rows, cut.columns
        self.group_size = quant.group_size or cut.shape[1]
        self.num_groups = -(-cut.shape[1] // self.group_size)

    def under(self, quant: QuantSpec) -> "MatrixReader":
        """The same matrix, for a format whose tensors say more than its config does."""
        return MatrixReader(self._store, self._cut, quant)

    def has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self._store

    def holds(self, name: str, dtype: str) -> bool:
        return self._store.dtype(f"{self.module}.{name}") == dtype

    def tensor(self, name: str, shape: tuple[int, ...] | None, dtype: str | None = None) -> Tensor:
        return self._store.view(f"{self.module}.{name}", shape, dtype)

    def skip(self, *names: str) -> None:
        for name in names:
            self._store.skip(f"{self.module}.{name}")

    def dense(self) -> Tensor:
        return self._own(self.tensor("weight", self.shape))

    def codes(self, name: str, dtype: str) -> Tensor:
        """The bits of a matrix that is stored one byte to a weight."""
        return self._own(self.tensor(name, self.shape, dtype).view(torch.uint8))

    def _own(self, stored: Tensor) -> Tensor:
        return self._store.fetched(take(take(stored, self.rows), self.columns, 1))

    def scales(self, name: str, dtype: str | None = None) -> Tensor:
        """``[rows, groups]``, from a value for each tensor, row, group or block. E4M3 as bits."""
        height = self.quant.block_rows or self.shape[0]
        shape = (-(-self.shape[0] // height), self.num_groups)
        stored = self.tensor(name, None, dtype)
        # Writers add and drop dimensions of size 1 as they please.
        if stored.squeeze().shape != tuple(size for size in shape if size != 1):
            stored = self.tensor(name, shape, dtype)
        if dtype == "float8_e4m3fn":
            stored = stored.view(torch.uint8)
        return stored.reshape(shape)[as_tensor(self.rows) // height]

    def words(self, count: int) -> int:
        """How many 32-bit words hold ``count`` codes."""
        return -(-count * self.quant.bits // 32)

    def unpack(
        self,
        packed: Tensor,
        rows: range | Tensor,
        columns: range | Tensor,
        places: Sequence[int] | None = None,
    ) -> Tensor:
        """Some of the codes in words or bytes packed along each row, lowest bits first.

        ``places`` gives each code's place in its word, for a format that shuffles them.
        """
        packed = take(packed, rows)
        if self.quant.bits == 3:
            return _three_bit_codes(self._store.fetched(packed), as_tensor(columns))
        per_word = 8 * packed.element_size() // self.quant.bits
        if isinstance(columns, range):
            first = columns.start // per_word
            packed, before = packed[:, first : -(-columns.stop // per_word)], first * per_word
            columns = range(columns.start - before, columns.stop - before, columns.step)
        packed = self._store.fetched(packed)
        codes = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        if self.quant.bits == 4:
            wide = codes.short()
            codes = ((wide | (wide << 4)) & 0x0F0F).view(torch.uint8)
        if places is not None:
            words = codes.view(-1, per_word)
            codes = torch.stack([words[:, place] for place in places], dim=1)
        return take(codes.view(len(packed), -1), columns, 1)

    def groups(self) -> Tensor:
        """The group of every column of the whole matrix."""
        for name in filter(self.has, ("g_idx", "weight_g_idx")):
            dtype = "int64" if self.holds(name, "int64") else "int32"
            index = self.tensor(name, self.shape[1:], dtype).to(torch.int64, copy=True)
            if (index == -1).all():  # compressed-tensors' mark for "in order"
                break
            if index.min() < 0 or index.max() >= self.num_groups:
                problem = f"names groups outside 0 to {self.num_groups - 1}"
                raise self._store.error(f"{self.module}.{name}", problem)
            return index
        return torch.arange(self.shape[1]) // self.group_size

    def quantized(self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Quantized:
        """``codes`` is this rank's cut. ``scales`` and ``zeros`` have its rows, and all groups."""
        groups = take(self.groups(), self.columns)
        zeros = None if zeros is None else zeros.short()
        return Quantized(codes, scales, zeros, groups, self.quant.packed_bits)

    def nvfp4(self, codes: str, scales: str, global_scale: str, divides: bool = False) -> Quantized:
        """From the names of its codes, its groups' E4M3 scales, and the scale of the whole."""
        packed = self.tensor(codes, (self.shape[0], -(-self.shape[1] // 2)), "uint8")
        group_scales = self.scales(scales, "float8_e4m3fn")
        if group_scales.max() >= _E4M3_NAN:
            raise self._store.error(f"{self.module}.{scales}", "has a negative scale or a NaN")
        whole = self.under(replace(self.quant, group_size=0, block_rows=0))
        row_scales = whole.scales(global_scale).float().flatten()
        piece = self.quantized(self.unpack(packed, self.rows, self.columns), group_scales)
        return replace(piece, row_scales=1 / row_scales if divides else row_scales)

    def mxfp4(self, packed: Tensor, scales: str) -> Quantized:
        """From all of its bytes of codes, and the name of its groups' E8M0 scales.

        Those are powers of two, so each is exactly an E4M3 scale times one for its row. The
        exception is a group whose scale is under 2**-17 of the row's largest: it becomes zero.
        """
        powers = self.scales(scales, "uint8").int()
        if powers.max() == _E8M0_NAN:
            raise self._store.error(f"{self.module}.{scales}", "has a NaN")
        piece = self.quantized(self.unpack(packed, self.rows, self.columns), powers)
        if (powers.amax(1) - powers.amin(1)).max() > _POWER_SPAN:
            # A group of zeros may have any scale, which must not push the others out of range.
            sizes = torch.zeros_like(powers).index_add_(1, piece.groups, (piece.codes & 7).int())
            powers = powers * (sizes > 0)
        top = powers.amax(1)
        row_scales = torch.exp2((top - _E8M0_BIAS - _TOP_POWER).float())
        return replace(piece, scales=_HALVINGS[top[:, None] - powers], row_scales=row_scales)

    def rounded(self) -> StoredMatrix:
        """A dense matrix rounded to symmetric codes, unless it is one to leave alone.

        Scales come from whole groups, even where a shard holds only part of one, so that the
        model is the same at every TP size.
        """
        if not self.quant.covers(self.module):
            return self.dense()
        assert isinstance(self.columns, range)
        size, half = self.group_size, 1 << (self.quant.bits - 1)
        start, stop = self.columns.start // size * size, -(-self.columns.stop // size) * size
        values = take(self.tensor("weight", self.shape), self.rows)[:, start:stop]
        values = self._store.fetched(values).float()
        values = F.pad(values, (0, stop - start - values.shape[1])).unflatten(1, (-1, size))
        largest = values.abs().amax(2)
        scales = largest / _E4M3_MAX if self.quant.floating else (largest / (half - 1)).bfloat16()
        steps = values / scales[..., None].float().clamp(min=torch.finfo(torch.float32).tiny)
        if self.quant.floating:
            codes, zeros = steps.to(torch.float8_e4m3fn).view(torch.uint8), None
        else:
            codes = steps.round_().clamp_(-half, half - 1).add_(half).to(torch.uint8)
            zeros = torch.full(scales.shape, half, dtype=torch.int16)
        local = range(self.columns.start - start, self.columns.stop - start)
        groups = as_tensor(local) // size
        return Quantized(take(codes.flatten(1), local, 1), scales, zeros, groups, self.quant.bits)


def _three_bit_codes(packed: Tensor, columns: Tensor) -> Tensor:
    """A row is one stream of bits, so a code may straddle two bytes."""
    stream = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    stream = F.pad(stream.view(len(packed), -1), (0, 1)).short()
    pairs = stream[:, :-1] | stream[:, 1:] << 8
    return (pairs[:, 3 * columns // 8] >> (3 * columns % 8).short() & 7).to(torch.uint8)
