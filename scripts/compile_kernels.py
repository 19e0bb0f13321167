#!/usr/bin/env python
"""Compile every variant of the GPU kernels for the A100, A10, L40S and H100. Needs no GPU.

Fails if one spills registers, needs more shared memory than its card has, or uses TF32 for
float32. The whole matrix is slow; the options narrow it. A T4 is compiled for only if it is named
(``--card T4 --dtype float16``), because its matmuls are known to spill.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.gpu_compiler import CARDS, build, faults
from tests.support.gpu_workloads import FORMS, MODELS

AXES = {
    "card": list(CARDS),
    "dtype": ["bfloat16", "float16", "float32"],
    "model": list(MODELS),
    "form": list(FORMS),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in AXES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.set_defaults(card=[card for card in CARDS if card != "T4"])
    failed = False
    for card, dtype, model, form in product(*vars(parser.parse_args()).values()):
        used = build(card, dtype, model, form, "warm_up")
        found = faults(card, dtype, used)
        verdict = "; ".join(found) or "ok"
        registers = max(kernel.registers for kernel in used)
        shared = max(kernel.shared for kernel in used) / 1024
        print(
            f"{card}, {dtype}, {model}, {form}: {len(used)} variants, at most {registers} "
            f"registers and {shared:.0f} KiB of shared memory, {verdict}",
            flush=True,
        )
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
