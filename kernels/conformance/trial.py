"""One comparison of a back end with the reference: seeded inputs and tolerances."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwell.kernels.interface import Kernels
from shardwell.kernels.reference import ReferenceKernels

#: Allowed error, relative to an element's size plus its row's: a few roundings of each type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class Trial:
    def __init__(self, kernels: Kernels[Any, Any], slack: float = 1) -> None:
        """``slack`` widens the tolerances."""
        self._slack = slack
        self.kernels = kernels
        self.reference = ReferenceKernels(kernels.dtype, kernels.device, kernels.activation_dtype)
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Float32, on the CPU."""
        return torch.randn(shape, generator=self.generator)

    def integers(self, bound: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """Below ``bound``, on the CPU."""
        return torch.randint(bound, shape, generator=self.generator, dtype=dtype)

    def activations(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (self.normal(*shape) * scale).to(self.kernels.device, self.kernels.activation_dtype)

    def gains(self, width: int, float32: bool, spread: float = 1.0, mean: float = 0.0) -> Tensor:
        """A norm's weights."""
        dtype = torch.float32 if float32 else self.kernels.activation_dtype
        return (self.normal(width) * spread + mean).to(self.kernels.device, dtype)

    def indices(self, values: Sequence[int] | Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.kernels.device)

    def close(self, actual: Tensor, expected: Tensor, precision: torch.dtype | None = None) -> None:
        """Rows agree to ``precision``, by default that of their own type."""
        self._alike(actual, expected)
        tolerance = self._slack * TOLERANCES[precision or expected.dtype]
        actual, expected = actual.float(), expected.float()
        typical = expected.square().mean(-1, keepdim=True).sqrt()
        wrong = ~((actual - expected).abs() <= tolerance * (expected.abs() + typical))
        self._report(wrong, actual, expected)

    def equal(self, actual: Tensor, expected: Tensor) -> None:
        self._alike(actual, expected)
        self._report((actual != expected) & ~(actual.isnan() & expected.isnan()), actual, expected)

    @staticmethod
    def _alike(actual: Tensor, expected: Tensor) -> None:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise AssertionError(
                f"got {actual.dtype} {list(actual.shape)}, "
                f"expected {expected.dtype} {list(expected.shape)}"
            )

    @staticmethod
    def _report(wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements differ; the first, at {at}, "
                f"is {actual[at].item()} rather than {expected[at].item()}"
            )


Check = Callable[[Trial], None]
