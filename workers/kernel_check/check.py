"""Compares each kernel with the reference, in a child process because a bad one may fault."""

import hashlib
import logging
import os
import time
from pathlib import Path

import torch
import triton

from shardwell.core import nvml
from shardwell.core.errors import ConfigError
from shardwell.core.isolation import IsolatedError, IsolatedProcess
from shardwell.kernels import gpu
from shardwell.kernels.conformance.model import model_checks
from shardwell.kernels.conformance.trial import Check
from shardwell.workers.config import Progress, RunnerConfig
from shardwell.workers.device import UnusableGpuError
from shardwell.workers.kernel_check import records
from shardwell.workers.kernel_check.shapes import draft_shapes, model_shapes
from shardwell.workers.kernel_check.tuning import memory_share, time_candidates
from shardwell.workers.runner.backends import says_out_of_memory

log = logging.getLogger(__name__)

#: For one comparison, compiling aside. On a card it takes a second or so.
TIMEOUT_S = 60.0


class KernelCheck:
    """For one rank, on the only GPU that this process sees. It takes none of its memory."""

    def __init__(self, config: RunnerConfig, rank: int, world_size: int) -> None:
        self._config = config
        self._shapes = model_shapes(config, config.spec.shards(world_size)[rank])
        self._draft_shapes = draft_shapes(config, rank, world_size)
        self._complete = False
        self.winners: list[str] = []  # the candidates that are faster here, once it has run
        card = torch.cuda.get_device_properties(0)
        sources = sorted(Path(gpu.__file__).parent.glob("*.py"))
        code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
        self._subject = (
            f"{card.name} (sm_{card.major}{card.minor}, {card.multi_processor_count} SMs), "
            f"driver {nvml.driver_version()}, torch {torch.__version__}, "
            f"Triton {triton.__version__}, kernels {code}, {config.dtype}, "
            f"{world_size} rank(s), {self._shapes}, drafting with {self._draft_shapes}"
        )

    @property
    def record(self) -> Path:
        return records.path_of(self._subject)

    def run(self, progress: Progress) -> dict[str, str]:
        """The kernels to do without, and why."""
        if os.environ.get("SHARDWELL_CHECK_KERNELS") == "0":
            return {}
        if record := records.read(self._subject):
            failures, outcomes = record.failures, record.candidates
        else:
            start = time.monotonic()
            with IsolatedProcess() as child:
                failures = self._compare_all(child, progress)
                outcomes = time_candidates(
                    child, self._config, self._shapes, self._draft_shapes, failures, progress
                )
            records.write(self._subject, failures, outcomes)
            log.info("Checked the kernels in %.1f s", time.monotonic() - start)
        self.winners = [name for name, outcome in outcomes.items() if outcome.won]
        self._complete = True
        return {name: f"{why} (recorded in {self.record})" for name, why in failures.items()}

    def capture_failed(self, why: str) -> None:
        if self._complete:
            records.write(self._subject, {"graphs": why}, {})

    def _compare_all(self, child: IsolatedProcess, progress: Progress) -> dict[str, str]:
        failures: dict[str, str] = {}
        shapes = filter(None, (self._shapes, self._draft_shapes))
        checks = [check for each in shapes for check in model_checks(each)]
        for done, (kernel, check) in enumerate(checks):
            progress("checking kernels", done, len(checks))
            if kernel not in failures and (why := self._judge(child, kernel, check)):
                log.warning("The %s kernel %s", kernel, why)
                failures[kernel] = why
        return failures

    def _judge(self, child: IsolatedProcess, kernel: str, check: Check) -> str | None:
        """A verdict stands for every card of this kind, so it must not be this card's fault."""
        if (error := self._compare(child, kernel, check)) is None:
            return None
        if plain_error := self._compare(child, None, check):
            raise UnusableGpuError(
                f"On this GPU even plain torch, in place of the {kernel} kernel, "
                f"{_describe(plain_error)}. The card may be failing: see `dmesg`."
            )
        wrong = "AssertionError" in error.kinds  # which counts even if it is only now and then
        return _describe(error) if wrong or self._compare(child, kernel, check) else None

    def _compare(
        self, child: IsolatedProcess, kernel: str | None, check: Check
    ) -> IsolatedError | None:
        config, share = self._config, memory_share(self._config)
        function = "shardwell.workers.kernel_check.trials:run"
        try:
            child.call(function, check, kernel, config.dtype, share, timeout_s=TIMEOUT_S)
        except IsolatedError as error:
            # These say nothing about a kernel, and must not be remembered against it.
            if "ConfigError" in error.kinds:
                raise ConfigError(str(error)) from None
            if {"MemoryError", "OSError"} & {*error.kinds} or says_out_of_memory(str(error)):
                raise ConfigError(
                    f"The kernels could not be checked: {error}\nMend that, or set "
                    "SHARDWELL_CHECK_KERNELS=0 to do without the check."
                ) from None
            return error
        return None


def _describe(error: IsolatedError) -> str:
    lines = str(error).splitlines()
    if "TritonError" in error.kinds:  # its message quotes the source, and ends with the cause
        return f"does not compile: {lines[-1]}"
    if "AssertionError" in error.kinds:
        return f"gives wrong results: {lines[0]}"
    return f"faults: {lines[0]}"
