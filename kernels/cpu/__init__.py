"""The CPU back end: Numba kernels, compiled once for each kind of host and run without the GIL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwell.kernels.cpu.backend import CpuKernels, preload

__all__ = ["CpuKernels", "preload"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the compiler's process, which lives under this package, never imports torch.
    if name in __all__:
        return getattr(import_module(f"{__name__}.backend"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
