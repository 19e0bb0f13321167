#!/usr/bin/env python
"""Run the CPU kernels' checks on the code for other processors, from an x86 host.

    python scripts/check_cpu_targets.py [--target neon-dotprod ...] [--only REGEX]

AVX2 and AVX-VNNI run natively. A host with AVX-512 VNNI runs the latter in its own encoding of the
same instructions. NEON runs under QEMU, and needs Debian's qemu-user, gcc-aarch64-linux-gnu and
libc6-dev-arm64-cross. Compiling takes a few minutes for each target.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from shardwell.kernels.conformance import cases
from shardwell.kernels.cpu import CpuKernels, backend, library, memory, units
from shardwell.kernels.cpu.launch import KernelLauncher
from shardwell.kernels.cpu.library import NativeFunction
from shardwell.kernels.cpu.target import Target, host_target
from tests.support.integer_matmul import INTEGER_CHECKS, conform

HOST = host_target().features.split(",")
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
VNNI = "+avxvnni" if "+avxvnni" in HOST else "+avx512vnni,+avx512vl"
TARGETS = {
    "avx2": Target(X86, "haswell", "+avx2,+fma,+f16c", panel=16, tile_rows=6),
    "avx-vnni": Target(X86, "haswell", f"+avx2,+fma,+f16c,{VNNI}", panel=16, tile_rows=6),
    "neon": Target(ARM, "cortex-a72", "", panel=16, tile_rows=5),
    "neon-dotprod": Target(ARM, "neoverse-n1", "+dotprod", panel=16, tile_rows=5),
}

# Reads a call and the buffers that it points into, runs its tasks, and writes the buffers back.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
typedef long Kernel(long *, long, long);
Kernel %(names)s;
Kernel *kernels[] = {%(names)s};
long word(void) { long value; if (!fread(&value, 8, 1, stdin)) exit(0); return value; }
int main(void) {
    for (;;) {
        long kernel = word(), tasks = word(), count = word(), sizes[64], arguments[64];
        char *buffers[64];
        for (long i = 0; i < count; i++) {
            sizes[i] = word();
            fread(buffers[i] = malloc(sizes[i]), 1, sizes[i], stdin);
        }
        for (long i = 0, words = word(); i < words; i++) {
            long buffer = word();
            arguments[i] = word() + (buffer < 0 ? 0 : (long) buffers[buffer]);
        }
        for (long task = 0; task < tasks; task++) kernels[kernel](arguments, task, 0);
        for (long i = 0; i < count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(buffers[i]);
        }
        fflush(stdout);
    }
}
"""


class Emulator(KernelLauncher):
    """Each unit is a process under QEMU. A function's address is its place in ``_functions``."""

    def __init__(self, cleanup: ExitStack, cpu: str) -> None:
        super().__init__(library.load(*units.common_units(host_target())), threads=1)
        self._cleanup, self._cpu = cleanup, cpu
        self._functions: list[tuple[subprocess.Popen[bytes], int]] = []

    def link(self, image: bytes) -> dict[str, NativeFunction]:
        header, code = image.split(b"\n", 1)
        parameters = json.loads(header)
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        names = ", ".join(f"shardwell_{name}" for name in parameters)
        (folder / "driver.c").write_text(DRIVER % {"names": names})
        (folder / "unit.o").write_bytes(code)
        link = "aarch64-linux-gnu-gcc -static driver.c unit.o -lm -o unit"
        subprocess.run(link.split(), cwd=folder, check=True)
        command = ["qemu-aarch64", "-cpu", self._cpu, str(folder / "unit")]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._cleanup.enter_context(process)
        linked = {}
        for index, (name, kinds) in enumerate(parameters.items()):
            linked[name] = NativeFunction(name, len(self._functions), kinds, struct.Struct(""))
            self._functions.append((process, index))
        return linked

    def launch(
        self, function: NativeFunction, tasks: int, *arguments: Tensor | float | None
    ) -> None:
        process, index = self._functions[function.address]
        assert process.stdin and process.stdout
        buffers: dict[int, Any] = {}  # by address
        words = []
        for kind, value in zip(function.parameters, arguments, strict=True):
            if isinstance(value, Tensor):
                storage = value.untyped_storage()
                start = storage.data_ptr()
                buffers[start] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                words.append(
                    struct.pack("qq", list(buffers).index(start), value.data_ptr() - start)
                )
            else:
                words.append(struct.pack("qd" if kind == "float" else "qq", -1, value or 0))
        process.stdin.write(struct.pack("qqq", index, tasks, len(buffers)))
        for data in buffers.values():
            process.stdin.write(struct.pack("q", len(data)) + data.tobytes())
        process.stdin.write(struct.pack("q", len(words)) + b"".join(words))
        process.stdin.flush()
        for data in buffers.values():
            if process.stdout.readinto(data) < len(data):
                raise RuntimeError(f"{function.name} ended QEMU with status {process.wait()}")

    def record(self, run: Callable[[], Any]) -> Callable[[], Any]:
        return run


@contextmanager
def kernels_for(target: Target) -> Iterator[CpuKernels]:
    with ExitStack() as cleanup:
        if target.triple == ARM:
            emulator = Emulator(cleanup, target.cpu)
            cleanup.enter_context(patch.object(library, "_link", emulator.link))
            cleanup.enter_context(patch.object(backend, "KernelLauncher", lambda *_: emulator))
            cleanup.enter_context(patch.object(memory, "_SLAB_BYTES", 0))  # less to copy
        yield CpuKernels(torch.bfloat16, threads=2, target=target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", default="", help="run only the checks whose names match this")
    args = parser.parse_args()

    checks = {name: partial(conform, name=name) for name in cases(tiny=True)} | INTEGER_CHECKS
    checks = {name: check for name, check in checks.items() if re.search(args.only, name)}
    failures = 0
    for name in args.target:
        target = TARGETS[name]
        if target.triple == X86 and not set(target.features.split(",")) <= set(HOST):
            print(f"{name}: skipped, as this processor cannot run it")
            continue
        passed = 0
        with kernels_for(target) as kernels:
            for case, check in checks.items():
                try:
                    check(kernels)
                    passed += 1
                except AssertionError as error:
                    print(f"{name}, {case}: {error}")
        print(f"{name}: {passed} of {len(checks)} checks passed", flush=True)
        failures += len(checks) - passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
