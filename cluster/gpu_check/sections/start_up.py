"""The check that a worker makes of its kernels at a model's first start, and its time."""

import os
import time
from unittest import mock

from shardwell.cluster.gpu_check.findings import Finding
from shardwell.cluster.gpu_check.llama import llama_config
from shardwell.cluster.gpu_check.rig import Cases, Rig

_START_UP_S = 30


def cases(rig: Rig) -> Cases:
    return {"a worker's own check, at an int4 8B model's shapes": lambda: _start_up_check(rig)}


def _start_up_check(rig: Rig) -> Finding:
    """The second of two runs, which has nothing left to compile."""
    if rig.device == "cpu":
        return Finding(status="skipped", detail="It needs a GPU.")
    from shardwell.workers.kernel_check import KernelCheck

    length, budget = (32, 8) if rig.tiny else (131072, 8192)
    config = llama_config(rig, "int4", max_model_len=length, max_num_batched_tokens=budget)
    for attempt in range(1 if rig.tiny else 2):
        own = {"XDG_CACHE_HOME": str(rig.folder / str(attempt)), "SHARDWELL_CHECK_KERNELS": "1"}
        with mock.patch.dict(os.environ, own):
            start = time.perf_counter()
            failures = KernelCheck(config, 0, 1).run(lambda *_: None)
            seconds = time.perf_counter() - start
        assert not failures, failures
    if rig.tiny:
        return Finding(value=seconds, unit="s")
    return Finding(
        "", "below target" if seconds > _START_UP_S else "ok", "", seconds, "s", _START_UP_S
    )
