"""Runs the sections in a child process, so that a crash or a hang costs only its own section."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from gpu_checks.findings import Finding

#: Each section's share of the time. What one does not use goes to those after it.
SECTIONS = {
    "machine": 5,
    "collectives": 2,
    "engine": 7,
    "tensor_parallel": 5,
    "speed": 12,
    "kernels": 11,
    "poison": 5,
}
SECONDS = 465.0


class Child:
    def __init__(self, tiny: bool) -> None:
        self.connection, theirs = Pipe()
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gpu_checks.child", str(theirs.fileno()), str(int(tiny))],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"},
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.connection.close()


def _findings(connection: Connection, section: str, deadline: float) -> Iterator[Finding]:
    try:
        connection.send(section)
        while connection.poll(max(deadline - time.monotonic(), 0)):
            if (finding := connection.recv()) is None:
                return
            yield finding
        yield Finding("finishes", "failed", f"Out of time. Try it alone with --only {section}.")
    except (EOFError, OSError):
        yield Finding("finishes", "failed", "Its process died.")


def run_sections(sections: list[str], tiny: bool, seconds: float = SECONDS) -> list[Finding]:
    findings: list[Finding] = []
    deadline, shares = time.monotonic(), sum(SECTIONS[section] for section in sections)
    child = Child(tiny)
    try:
        for section in sections:
            deadline += seconds * SECTIONS[section] / shares
            failed = False
            for finding in _findings(child.connection, section, deadline):
                print(f"{section}: {finding.name}: {finding.status}", file=sys.stderr, flush=True)
                findings.append(replace(finding, section=section))
                failed |= finding.status == "failed"
            if failed and section == "machine":
                break
            if failed:  # its CUDA context may be poisoned
                child.close()
                child = Child(tiny)
    finally:
        child.close()
    return findings
