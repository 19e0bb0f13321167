"""Runs the GPU kernels as Triton compiles them for an H100, under ttsem; see ``gpu_process``.

ttsem executes Triton's IR on CPU tensors, with real bfloat16 arithmetic. It checks every access
against its tensor's bounds, looks for races between the programs of a launch, and fills
``torch.empty`` with NaN. It is an alpha, and the private names used here are those of 0.1.0.
"""

import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from ttsem import harness, memory, mlir, ops, sanitize

from shardwell.kernels.candidates import Candidate
from shardwell.kernels.conformance import cases
from shardwell.kernels.gpu import Card, GpuKernels
from tests.emulator.ptx import evaluate_ptx

HOPPER = Card(90, 2, 227 * 1024)  # two multiprocessors make small problems split

_variants = {}


def _compile(launch, stage, target):
    """ttsem's own version compiles down to a binary first, and on every launch."""
    options, *specialization = harness._specialize(launch.fn, launch.args, launch.kwargs, target)
    key = launch.fn, repr(specialization), options.num_warps, options.num_stages
    if key not in _variants:
        _variants[key] = harness._stage_text(launch, stage, target)
    return _variants[key]


def _inline_asm(interpreter, op, operands):
    """ttsem knows PTX fragments only by their text. This evaluates the one that was compiled."""
    source = str(ops._attr(op, "asm_string", "")).replace("\\0A", "\n")
    if source.startswith("griddepcontrol"):  # ttsem runs one launch at a time
        return [np.int32(0)]
    registers = [np.ascontiguousarray(x) for x in np.broadcast_arrays(*operands)]
    return [evaluate_ptx(source, registers)]


np.seterr(all="ignore")  # NaN and overflow are among the inputs
torch.set_num_threads(1)
mlir.enable_generic_printing()
mlir.parse = functools.cache(mlir.parse)
harness.ir_for_launch = _compile
ops.register("tt.elementwise_inline_asm")(_inline_asm)


@contextmanager
def _sanitized():
    """Launches run under ttsem. Raises ``AssertionError`` unless all are shown to be sound."""
    # The session's own redirection of CUDA would also make torch.cuda claim a GPU.
    with sanitize.session(HOPPER.capability, cuda_is_cpu=False) as session, sanitize._cuda_is_cpu():
        try:
            yield
        # ttsem's exceptions cannot be unpickled in the test's process.
        except sanitize.KernelFault as error:
            fault = error.fault
            where = f"{fault.kernel}, line {fault.source_line}"
            raise AssertionError(f"{fault.kind} in {where}\n{error}") from None
        except sanitize.Unjudged as error:
            raise AssertionError(f"ttsem could not run a kernel: {error}") from None
    assert not session.races_unchecked, "a launch was too large to be checked for races"


def conform(name):
    with _sanitized():
        cases(tiny=True)[name](GpuKernels(torch.bfloat16, "cpu", HOPPER))


def conform_with(method, name):
    card = replace(HOPPER, preferred=frozenset([Candidate(method)]))
    with _sanitized():
        cases(tiny=True)[name](GpuKernels(torch.bfloat16, "cpu", card))


@triton.jit
def _copy_with_race(out, x, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size)
    tl.store(out + at % BLOCK, values, at < size)  # planted: race


@triton.jit
def _copy_without_mask(out, x, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)  # planted: oob_read
    tl.store(out + at, values, at < size)


def launch_planted(kind):
    kernel = {"race": _copy_with_race, "oob_read": _copy_without_mask}[kind]
    with _sanitized():
        kernel[(2,)](torch.empty(20), torch.arange(20.0), 20, 16)


def launch_race_beyond_the_access_log():
    with mock.patch.object(memory, "ACCESS_BUDGET", 1):
        launch_planted("race")
