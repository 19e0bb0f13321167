"""Packs weights into panels (see ``target.PanelFormat``) and cuts matmuls with them into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwell.kernels.cpu.launch import KernelLauncher
from shardwell.kernels.cpu.library import Library, load
from shardwell.kernels.cpu.memory import Slabs
from shardwell.kernels.cpu.target import FORMATS, STREAMED_ROWS, Target, paired_words, rounded_words
from shardwell.kernels.cpu.units import matrix_unit
from shardwell.kernels.weights import DenseWeight, Fp4Weight, IntWeight, Weight

_BLOCK_BYTES = 256 << 10  # of activations, to stay in the L2 cache while panels stream past
_TASK_WEIGHTS = 32 << 10  # enough that claiming a task costs nothing, few enough to share out
_SMALL_BATCH = 64  # rows that make too few blocks to keep the threads equally busy


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix, or a stack of them for the experts of a layer."""

    data: Tensor  # [matrices, panels, bytes] uint8
    outputs: int
    columns: int
    group_size: int
    format: str
    input_order: Tensor | None  # [matrices, columns] int32
    output_scales: Tensor | None  # [matrices, outputs] float32, of FP4
    kernels: Library  # for its format
    block_rows: int  # rows of activations in one task
    task_panels: int  # panels in one task; even, because floats are multiplied by pairs of them
    streamed_rows: int  # up to this many rows take the panels singly

    @property
    def nbytes(self) -> int:
        return sum(
            x.nbytes for x in (self.data, self.input_order, self.output_scales) if x is not None
        )

    @property
    def rounded_words(self) -> int:
        """The length of a row of activations once rounded for it. 0 if it takes them as floats."""
        if FORMATS[self.format].integer:
            return rounded_words(self.columns, self.group_size)
        return paired_words(self.columns) if FORMATS[self.format].paired else 0

    def runs(self, rows: int) -> tuple[int, int]:
        """The tasks for one block of rows, and the panels in each."""
        size = self.task_panels // 2 if rows <= self.streamed_rows else self.task_panels
        return -(-self.data.shape[1] // size), size


def format_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if not dtype.is_floating_point or name not in FORMATS:
        raise ValueError(f"The CPU kernels take float32, bfloat16 or float16, not {name}.")
    return name


class Packer:
    def __init__(self, target: Target, dtype: torch.dtype, launcher: KernelLauncher) -> None:
        self._target = target
        self._dtype = dtype
        self._launcher = launcher
        self._slabs = Slabs()

    def pack(self, weights: Sequence[Weight]) -> PackedMatrix:
        layouts = {self._layout(weight) for weight in weights}
        if len(layouts) != 1:
            raise ValueError(f"Experts must share one format, shape and group size: {layouts}.")
        name, outputs, columns, group_size = layouts.pop()
        kernels = load(matrix_unit(self._target, name))
        panel, tile_rows = self._target.panel, self._target.tile_rows
        panels = -(-outputs // panel)
        panel_bytes = FORMATS[name].panel_bytes(panel, columns, group_size)
        nbytes = len(weights) * panels * panel_bytes
        data = self._slabs.take(nbytes).view(-1, panels, panel_bytes)
        for weight, packed in zip(weights, data, strict=True):
            self._fill(kernels, packed, weight)

        task_panels = 2 * max(1, _TASK_WEIGHTS // (2 * panel * columns))
        # Widening a quantised panel is paid for once a block, so its blocks are taller.
        fewest_tiles = 16 if FORMATS[name].quantized else 8 if FORMATS[name].paired else 4
        tiles = min(max(_BLOCK_BYTES // (4 * columns * tile_rows), fewest_tiles), 32)
        row_scales = [weight.row_scales for weight in weights if isinstance(weight, Fp4Weight)]
        return PackedMatrix(
            data,
            outputs,
            columns,
            group_size,
            name,
            _input_orders(weights, columns),
            torch.stack(row_scales) if row_scales else None,
            kernels,
            block_rows=tiles * tile_rows,
            task_panels=task_panels,
            streamed_rows=self._streamed_rows(name),
        )

    def _streamed_rows(self, name: str) -> int:
        if FORMATS[name].integer or FORMATS[name].paired:
            return _SMALL_BATCH
        return STREAMED_ROWS if self._target.wide and not FORMATS[name].quantized else 0

    def _layout(self, weight: Weight) -> tuple[str, int, int, int]:
        if isinstance(weight, DenseWeight):
            outputs, columns = weight.values.shape
            return self._target.arithmetic(format_name(self._dtype)), outputs, columns, columns
        outputs, columns = weight.codes.shape
        if not isinstance(weight, IntWeight):
            name = "fp4" if isinstance(weight, Fp4Weight) else "fp8"
        elif self._target.byte_dot and self._dtype != torch.float32:
            name = f"w{weight.bits}a8"
        else:
            name = f"int{weight.bits}"
        return name, outputs, columns, weight.group_size

    def _fill(self, kernels: Library, packed: Tensor, weight: Weight) -> None:
        launch = self._launcher.launch
        if isinstance(weight, DenseWeight):
            values = weight.values.to(self._dtype)
            if values.stride(1) != 1:
                values = values.contiguous()
            launch(kernels["pack"], len(packed), packed, values[0], values.stride(0), *values.shape)
        else:
            scales = weight.scales if isinstance(weight, Fp4Weight) else weight.scales.float()
            codes, scales = weight.codes.contiguous(), scales.contiguous()
            zeros = weight.zeros.short().contiguous() if isinstance(weight, IntWeight) else None
            shape = (*codes.shape, weight.group_size)
            launch(kernels["pack_codes"], len(packed), packed, codes, scales, zeros, *shape)


def _input_orders(weights: Sequence[Weight], columns: int) -> Tensor | None:
    orders = [None if isinstance(w, DenseWeight) else w.input_order for w in weights]
    if all(order is None for order in orders):
        return None
    return torch.stack([torch.arange(columns) if o is None else o for o in orders]).int()
