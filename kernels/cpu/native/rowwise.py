"""Kernels whose task is one row of activations."""

from shardwell.kernels.cpu.native.define import kernel
from shardwell.kernels.cpu.native.pointers import Floats, Ints, address, copy
from shardwell.kernels.cpu.native.rows import add, is_finite, normalize
from shardwell.kernels.cpu.native.tiles import LANES, LOG2_E, exp2, load_some, minimum, store


@kernel
def rms_norm(
    row: int,
    thread: int,
    out: Floats,
    x: Floats,
    addend: Floats,
    weight: Floats,
    width: int,
    eps: float,
) -> None:
    """Add ``addend``, if there is one, to ``x`` in place, and normalise ``x``."""
    x += row * width
    if address(addend):
        add(x, x, addend + row * width, width)
    normalize(out + row * width, x, weight, width, eps)


@kernel
def silu_mul(row: int, thread: int, out: Floats, gate_up: Floats, width: int) -> None:
    gate_up += 2 * row * width
    for i in range(0, width, LANES):
        left = width - i
        gate, up = load_some(gate_up + i, left, 0.0), load_some(gate_up + width + i, left, 0.0)
        silu = gate / (exp2(minimum(gate * -LOG2_E, 128.0)) + 1.0)
        store(out + row * width + i, 0, silu * up, left)


@kernel
def finite_rows(row: int, thread: int, out: Ints, x: Floats, stride: int, width: int) -> None:
    out[row] = is_finite(x + row * stride, width)


@kernel
def gather(
    row: int,
    thread: int,
    out: Floats,
    x: Floats,
    width: int,
    sources: Ints,
    orders: Ints,
    experts: Ints,
    columns: int,
) -> None:
    """``out[row] = x[sources[row], orders[experts[row]]]``. Any of the three may be missing."""
    x += (sources[row] if address(sources) else row) * width
    out += row * columns
    if address(orders):
        orders += (experts[row] if address(experts) else 0) * columns
        for i in range(columns):
            out[i] = x[orders[i]]
    else:
        copy(out, x, columns)
