"""Compiles the launches of ``GpuKernels`` for a card that is not here.

The back end runs on meta tensors, which have real shapes and alignment but no values, so any host
sync raises. Triton binds and specialises each launch as it would on the card, and stops short of
running it.
"""

import functools
import random
import re
import subprocess
import tempfile
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shardwell.kernels import gpu
from shardwell.kernels.gpu import Card, GpuKernels, attention
from shardwell.workers.memory import _split_bytes
from tests.support.gpu_workloads import MODELS, Workload, empty, make_batch

CARDS = {
    "T4": Card(75, 40, 64 * 1024),
    "A100": Card(80, 108, 163 * 1024),
    "A10": Card(86, 72, 99 * 1024),
    "L40S": Card(89, 142, 99 * 1024),
    "H100": Card(90, 132, 227 * 1024),
}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


@dataclass
class AbsentDriver:
    card: Card
    build: bool

    def get_current_device(self):
        # Triton files its kernels under this. What was built must not hide a variant.
        return self.card, self.build

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card.capability, 32)


@dataclass
class Launches:
    names: list = field(default_factory=list)
    variants: set = field(default_factory=set)  # Triton's own cache keys, where nothing compiles
    binaries: dict = field(default_factory=dict)
    grids: list = field(default_factory=list)


@contextmanager
def intercept(card, *, build):
    """Record every launch. With ``build``, compile it too."""
    launches = Launches()
    run = JITFunction.run

    def note_variant(*, key, fn, **_):
        launches.variants.add((fn.name, key))
        return True  # skips the compilation

    def launch(function, *args, grid, warmup, **options):
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False))
        launches.names.append(function.__name__)
        launches.grids.append(grid)
        binary = run(function, *args, grid=grid, warmup=True, **options)
        if build:
            binary.n_regs = usage(binary).registers  # as the driver reports when it loads one
            launches.binaries[binary.hash] = binary
        return binary

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentDriver(card, build)),
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.dict(attention._resident, clear=True),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.jit_cache_hook = None if build else note_variant
        yield launches


@functools.cache
def usage(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    tf32 = re.search(r"mma\S*\.tf32", binary.asm["ptx"]) is not None
    shared = binary.metadata.shared
    # A plain record, so that a process which has not imported this module can read it.
    return SimpleNamespace(
        name=binary.name, registers=registers, spilled=stack, shared=shared, tf32=tf32,
        ptx=binary.asm["ptx"], ir=binary.asm["ttgir"], early=binary.metadata.launch_pdl,
    )  # fmt: skip


def workload(card, dtype, model, form):
    return Workload(GpuKernels(getattr(torch, dtype), "meta", CARDS[card]), MODELS[model], form)


def build(card, dtype, model, form, calls, candidates=()):
    """What each kernel uses that the ``Workload`` method named ``calls`` launches."""
    work = workload(card, dtype, model, form)
    work.kernels.prefer(candidates)
    with intercept(CARDS[card], build=True) as launches:
        getattr(work, calls)()
    return [usage(binary) for binary in launches.binaries.values()]


def faults(card, dtype, kernels):
    found = []
    for used in kernels:
        if used.spilled:
            found.append(f"{used.name} spills {used.spilled} bytes")
        if used.shared > CARDS[card].shared_memory:
            found.append(f"{used.name} needs {used.shared} bytes of shared memory")
        if used.tf32 and dtype == "float32":
            found.append(f"{used.name} rounds float32 to TF32")
    return found


def split_programs(card, registers):
    """The grids of three decodes of one row, if ``split_attention`` took this many registers."""
    work = workload(card, "bfloat16", "Llama-3.1-8B", "dense")
    measure = mock.Mock(return_value=SimpleNamespace(registers=registers))
    with intercept(CARDS[card], build=True) as launches, mock.patch(f"{__name__}.usage", measure):
        for _ in range(3):
            work.attention(make_batch(1))
    launched = zip(launches.names, launches.grids, strict=True)
    return [grid[0] for name, grid in launched if name == "split_attention"]


def launched_kernels():
    """The name of every Triton function that the back end's source launches."""
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    functions = re.findall(r"@triton.jit.*?\ndef (\w+)\(", source, re.DOTALL)
    return {name for name in functions if re.search(rf"\b{name}\[", source)}


def layer_launches(model, form, decodes, chunks):
    """The Triton kernels and torch operators, views aside, that one layer runs on an H100."""
    work, batch = workload("H100", "bfloat16", model, form), make_batch(decodes, chunks)
    with intercept(CARDS["H100"], build=False) as launches:

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                if not operator.is_view and "empty" not in operator.__name__:
                    launches.names.append(operator.__name__)
                return operator(*args, **(kwargs or {}))

        with Operators():
            work.layer(batch)
    return launches.names


def split_scratch(heads, sequences):
    """The most bytes that an H100's split attention holds at once, and what the plan allows."""
    kernels = GpuKernels(torch.bfloat16, "meta", CARDS["H100"])
    cache, live, most = kernels.allocate_cache(1, heads), [], 0

    class Scratch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            nonlocal most
            result = operator(*args, **(kwargs or {}))
            if result.dtype == torch.float32:
                live.append(weakref.ref(result))
                most = max(most, sum(each().nbytes for each in live if each() is not None))
            return result

    for new in range(1, 65):
        batch = make_batch(0, [(new, 900)] * sequences) if new > 1 else make_batch(sequences)
        query = empty(new * sequences, heads.num_heads * heads.head_dim, dtype=kernels.dtype)
        with intercept(CARDS["H100"], build=False), Scratch():
            kernels.attention(query, cache, batch, heads)
    return most, _split_bytes(SimpleNamespace(max_num_seqs=sequences), heads, 64 * sequences)


def variants_missed_by_warm_up(card, model, form, candidates=()):
    work, draw = workload(card, "bfloat16", model, form), random.Random(0)
    work.kernels.prefer(candidates)
    with intercept(CARDS[card], build=False) as warm:
        work.warm_up()
    with intercept(CARDS[card], build=False) as served:
        for rows in [*range(1, 20), *draw.sample(range(20, 700), 25)]:
            sizes = [draw.randint(2, draw.choice([5, 2400])) for _ in range(draw.randint(0, 3))]
            chunks = [(size, size + draw.choice([0, 99_999])) for size in sizes]
            work.layer(make_batch(rows, chunks, table_width=draw.randint(7000, 8192)))
            work.layer(make_batch(rows, table_width=rows))
            work.lora(rows)
            work.ends(rows)
    assert served.variants
    return sorted(served.variants - warm.variants)
