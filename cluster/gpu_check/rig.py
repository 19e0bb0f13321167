"""What every case is given."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from shardwell.cluster.gpu_check.findings import Finding

#: A case raises to fail. It may return a detail, or findings of its own.
Cases = dict[str, Callable[[], str | Finding | Iterator[Finding] | None]]


@dataclass(frozen=True)
class Rig:
    tiny: bool
    folder: Path  # for scratch files

    @property
    def num_gpus(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.num_gpus else "cpu"

    @property
    def dtype(self) -> Literal["bfloat16", "float16", "float32"]:
        """What a deployment would choose. float32 would leave a GPU's tensor cores untried."""
        if not self.num_gpus:
            return "float32"
        return "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"

    @property
    def multiplies_fp8(self) -> bool:
        if not self.num_gpus:
            return False
        from shardwell.kernels.gpu import Card

        return Card.of(torch.device("cuda")).multiplies_fp8(getattr(torch, self.dtype))

    def synchronize(self) -> None:
        if self.num_gpus:
            torch.cuda.synchronize()

    def release(self) -> None:
        """Give back what the last work held. Raises if it poisoned the device."""
        if self.num_gpus and torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1.0)

    def seconds(self, work: Callable[[], object], repeats: int = 1) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / repeats

    def scored(self, name: str, value: float, unit: str, target: float, detail: str) -> Finding:
        if self.tiny:  # the targets are for real sizes
            return Finding(name, "ok", detail, value, unit)
        status: Literal["ok", "below target"] = "ok" if value >= target else "below target"
        return Finding(name, status, detail, value, unit, target)
