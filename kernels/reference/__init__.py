"""Plain torch kernels: slow, short, and the truth that the other back ends are tested against."""

from shardwell.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
