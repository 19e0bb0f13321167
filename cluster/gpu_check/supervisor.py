"""Runs the cases in a child process, so that a fault, a crash or a hang costs only its own case."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from shardwell.cluster.gpu_check.findings import Finding
from shardwell.core.isolation import IsolatedError, IsolatedProcess


class SectionLimits(NamedTuple):
    share: float  # of the time; what a section does not use goes to those after it
    timeout_s: float  # for each case, compiling aside
    # Whether each case gets a new process: an old context would count as memory held, or keep
    # other processes off a card in exclusive mode, and NCCL reads its host's name only once.
    fresh: bool = False


#: In the order of running. The kernels come first, since a wrong one explains all that follows.
SECTIONS = {
    "machine": SectionLimits(1, 60),
    "kernels": SectionLimits(12, 120),
    "start_up": SectionLimits(4, 600, fresh=True),  # its own child compiles, which is not seen here
    "kernel_speed": SectionLimits(3, 60),
    "candidates": SectionLimits(3, 60),
    "engine": SectionLimits(6, 120),
    "collectives": SectionLimits(1, 60),
    "speed": SectionLimits(10, 600, fresh=True),  # as for start_up
    "tensor_parallel": SectionLimits(4, 180, fresh=True),
    "poison": SectionLimits(4, 420, fresh=True),
    "peer_kill": SectionLimits(4, 420, fresh=True),
    # NCCL does not support what this does, so it comes after all else, whatever their time.
    "shared_card": SectionLimits(0, 120, fresh=True),
}

_CHILD = "shardwell.cluster.gpu_check.child"
_LIST_S = 300  # the first import of torch and transformers, from a cold disk


class Supervisor:
    def __init__(self, tiny: bool, patterns: Sequence[str]) -> None:
        self._tiny = tiny
        self._patterns = patterns
        self._child = IsolatedProcess({"HF_HUB_OFFLINE": "1", "RAY_ENABLE_AUTO_CONNECT": "0"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def describe(self, sections: Sequence[str]) -> Iterator[str]:
        for section in sections:
            try:
                yield from (f"{section}: {name}" for name in self._names(section))
            except IsolatedError as error:
                yield str(_failure(section, "starts", error))

    def run(self, sections: Sequence[str], seconds: float) -> Iterator[Finding]:
        """Cases that find no time in their section's share get what the later sections leave."""
        try:
            self._child.call(f"{_CHILD}:require_device", self._tiny, timeout_s=_LIST_S)
        except IsolatedError as error:
            yield _failure("machine", "device", error)
            return
        deadline, shares = time.monotonic(), sum(SECTIONS[name].share for name in sections) or 1
        end, postponed = deadline + seconds, []
        for section in sections:
            deadline += seconds * SECTIONS[section].share / shares
            try:
                names = self._names(section)
            except IsolatedError as error:
                yield _failure(section, "starts", error)
                continue
            for name in names:
                if SECTIONS[section].share and time.monotonic() < deadline:
                    yield from self._run_case(section, name)
                else:
                    postponed.append((section, name))
        for section, name in postponed:
            if time.monotonic() < end:
                yield from self._run_case(section, name)
            else:
                yield Finding(name, "out of time", f"run it with --only {section}", section=section)

    def _names(self, section: str) -> list[str]:
        names = self._child.call(f"{_CHILD}:names", section, self._tiny, timeout_s=_LIST_S)
        return [name for name in names if any(text in name for text in self._patterns)]

    def _run_case(self, section: str, name: str) -> Iterator[Finding]:
        if SECTIONS[section].fresh:
            self._child.close()
        call = f"{_CHILD}:run", section, name, self._tiny
        try:
            for finding in self._child.stream(*call, timeout_s=SECTIONS[section].timeout_s):
                yield replace(finding, name=finding.name or name, section=section)
        except IsolatedError as error:
            yield _failure(section, name, error)


def _failure(section: str, name: str, error: IsolatedError) -> Finding:
    detail = " ".join(": ".join([*error.kinds[:1], str(error)]).split())
    return Finding(name, "failed", detail[:300], section=section)
