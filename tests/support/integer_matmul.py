"""What the CPU's integer matmuls must give, and checks of their edges for any instruction set."""

import re
from functools import partial

import torch

from shardwell.kernels.conformance import cases
from shardwell.kernels.conformance.matmul import Layout, checks
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.reference import ReferenceKernels
from shardwell.kernels.weights import IntWeight

INTEGER_CASES = {
    name: c for name, c in checks(True).items() if re.search("int[48]|many rows", name)
}


def rounded_linear(x, weight):
    """Each span of 32 inputs, or of 16, is rounded to 127 steps on either side of zero."""
    x = x if weight.input_order is None else x[:, weight.input_order.long()]
    spans = x.unflatten(1, (-1, 16 if weight.group_size % 32 else 32))
    largest = spans.abs().amax(2, keepdim=True).clamp(min=1e-30)
    codes = (spans * torch.tensor(127.0).div(largest)).round()
    return ((codes.double() * largest / 127).flatten(1) @ weight.dequantize().double().T).float()


class RoundedMatrix:
    def __init__(self, weight):
        self.apply = partial(rounded_linear, weight=weight)


class RoundingReference(ReferenceKernels):
    def pack(self, weight):
        return RoundedMatrix(weight) if isinstance(weight, IntWeight) else super().pack(weight)


def conform(kernels, name):
    """A conformance case, against a reference that rounds where these kernels do."""
    if name not in INTEGER_CASES or not kernels._target.byte_dot:
        return cases(tiny=True)[name](kernels)
    # An expert's hidden values differ in their last bits, so one near a tie may round either way.
    trial = Trial(kernels, slack=100 if "experts" in name else 1)
    trial.reference = RoundingReference(kernels.dtype)
    return INTEGER_CASES[name](trial)


def _any_layout(kernels, bits):
    trial = Trial(kernels)
    for group, shuffled in (16, True), (32, False), (48, False), (64, True), (0, False):
        weight = Layout(f"int{bits}", group, shuffled).draw(trial, 70, 192)
        matrix, x = kernels.pack(weight), trial.activations(23, 192)
        assert matrix.format == f"w{bits}a8"
        together = kernels.linear(x, matrix)
        trial.close(together, rounded_linear(x, weight))
        for rows in range(1, 8):
            trial.equal(kernels.linear(x[5 : 5 + rows], matrix), together[5 : 5 + rows])


def _largest_products(kernels, bits):
    """Every code and zero point at either end, times every sign: sums of 16 bits would overflow."""
    top, columns = 2**bits - 1, 64
    ends = torch.cartesian_prod(
        torch.tensor([0, 1, top // 2, top // 2 + 1, top]), torch.tensor([0, top // 2 + 1, top + 1])
    )
    codes, zeros = ends[:, :1].byte().repeat(1, columns), ends[:, 1:].short()
    weight = IntWeight(codes, torch.ones(len(ends), 1), zeros, bits, columns)
    x = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [0, 0]]).repeat(1, columns // 2) * 127
    assert torch.equal(kernels.linear(x, kernels.pack(weight)), x @ weight.dequantize().T)


def _faults(kernels, bits):
    """Even where the weight and its zero point are 0, and in no other row."""
    zeros = torch.zeros(40, 2, dtype=torch.int16)
    codes = torch.zeros(40, 64, dtype=torch.uint8)
    matrix = kernels.pack(IntWeight(codes, torch.ones(40, 2), zeros, bits, 32))
    for poison in torch.nan, torch.inf, -torch.inf:
        x = torch.ones(65, 64)
        x.diagonal().fill_(poison)
        out = kernels.linear(x, matrix)
        assert out[:64].isnan().all() and out[64].isfinite().all()


INTEGER_CHECKS = {
    f"int{bits}, {name}": partial(check, bits=bits)
    for bits in (4, 8)
    for name, check in (
        ("any layout", _any_layout),
        ("largest products", _largest_products),
        ("NaN and infinity", _faults),
    )
}
