"""What the kernel check runs in its child process."""

import torch

from shardwell.kernels.candidates import Method
from shardwell.kernels.conformance import contests
from shardwell.kernels.conformance.model import ModelShapes
from shardwell.kernels.conformance.trial import Check, Trial
from shardwell.kernels.gpu import GpuKernels
from shardwell.kernels.gpu.plain import REPLACES
from shardwell.workers.memory import CONTEXT_BYTES
from shardwell.workers.runner.backends import require_triton

#: Among millions of outputs, rounding alone takes a few past the tolerances: by up to 1.9 times,
#: in plain torch's experts. A false verdict here would slow or stop a sound deployment.
_SLACK = 4


def run(check: Check, kernel: str | None, dtype: str, utilization: float) -> None:
    """Every kernel but ``kernel`` is plain torch, so that a failure is that one's own."""
    kernels = _kernels(dtype, utilization)
    kernels.fall_back(REPLACES.keys() - {kernel})
    check(Trial(kernels, _SLACK))
    torch.cuda.synchronize()


def contest(
    shapes: ModelShapes,
    method: Method,
    draft: ModelShapes | None,
    failed: list[str],
    dtype: str,
    utilization: float,
) -> dict[str, contests.Times]:
    kernels = _kernels(dtype, utilization)
    kernels.fall_back(failed)
    if draft:  # a winner serves its layers too, so it must not fail at their shapes
        contests.hold(Trial(kernels, _SLACK), draft, method)
    return contests.hold(Trial(kernels, _SLACK), shapes, method)


def _kernels(dtype: str, utilization: float) -> GpuKernels:
    require_triton()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(max(utilization - CONTEXT_BYTES / total, 0.0))
    return GpuKernels(getattr(torch, dtype))
