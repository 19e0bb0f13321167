"""What every section is given."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gpu_checks.findings import Finding, failure
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import Device, RunnerConfig
from shardwell.workers.spec import read_spec


@dataclass(frozen=True)
class Rig:
    tiny: bool
    folder: Path  # for scratch files

    @property
    def device(self) -> Device:
        return "cpu" if self.tiny else "cuda"

    def config(self, model: Path, **fields: Any) -> RunnerConfig:
        return RunnerConfig(Source(str(model)), read_spec(model), self.device, **fields)

    def synchronize(self) -> None:
        if not self.tiny:
            torch.cuda.synchronize()

    def release(self) -> None:
        """Give back what the last check held. Raises if it poisoned the device."""
        if not self.tiny and torch.cuda.is_available():
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def attempt(self, name: str, check: Callable[..., str | None], *arguments: Any) -> Finding:
        """Run a check, which raises to fail and may return a detail."""
        self.release()
        try:
            detail = check(*arguments)
            self.synchronize()
        except Exception as error:
            return failure(name, error)
        return Finding(name, detail=detail or "")

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / repeats
