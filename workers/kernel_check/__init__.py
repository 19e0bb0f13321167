"""Proves a model's GPU kernels on the user's card and times the candidates, before it loads."""

from shardwell.workers.kernel_check.check import KernelCheck

__all__ = ["KernelCheck"]
