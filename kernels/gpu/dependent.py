# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Programmatic dependent launch: a kernel is put on the card while the one before it still runs.

That is safe only if it waits before it touches memory. So a kernel has a parameter with the name of
Triton's launch option, ``launch_pdl``, and one keyword turns on both the early start and the wait.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait(launch_pdl: tl.constexpr):
    """A kernel's first statement. The next may start only after it, so no third one overtakes."""
    if launch_pdl:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
