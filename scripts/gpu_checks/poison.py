"""A real out-of-bounds kernel poisons a worker's CUDA context, and the request still completes."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig

DRILL = Path(__file__).with_name("poison_drill.py")
NAME = "recovery from a poisoned context"


def run(rig: Rig) -> Iterator[Finding]:
    if rig.tiny:
        yield Finding(NAME, "skipped", "It needs a GPU.")
    elif importlib.util.find_spec("ray") is None:
        yield Finding(NAME, "skipped", "It needs Ray, which is not installed.")
    else:
        drill = subprocess.run([sys.executable, DRILL], stdout=subprocess.PIPE, text=True)
        print(drill.stdout, end="", flush=True)
        last_line = drill.stdout.strip().rpartition("\n")[2]
        yield Finding(NAME, "failed" if drill.returncode else "ok", last_line)
