"""Each kernel against the reference."""

from collections.abc import Iterator

import torch

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig
from shardwell.kernels.conformance import cases
from shardwell.kernels.reference import ReferenceKernels
from shardwell.workers.runner.backends import AnyKernels


def run(rig: Rig) -> Iterator[Finding]:
    kernels: AnyKernels
    if rig.tiny:
        # The test suite holds the real back ends to these cases; this only proves the harness.
        kernels = ReferenceKernels(torch.bfloat16)
    else:
        from shardwell.kernels.gpu import GpuKernels

        kernels = GpuKernels(torch.bfloat16)
    for name, check in cases(rig.tiny).items():
        yield rig.attempt(name, check, kernels)
    if not rig.tiny:
        # What float16 has of its own is a narrow range, which the quantised products can exceed.
        kernels = GpuKernels(torch.float16)
        for name, check in cases(tiny=False).items():
            if "large activations" in name:
                yield rig.attempt(f"{name} in float16", check, kernels)
