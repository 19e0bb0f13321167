"""Stands in for NVML in any process that has this folder on its path. See ``support.gpus``."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_GPU_IS_LOST = 15


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def _cards():
    if "FAKE_NVML" not in os.environ:
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def nvmlInit():
    _cards()


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "570.86.15"


def nvmlSystemGetCudaDriverVersion():
    return 12080


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    card = _cards()[index]
    if card["lost"]:
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return card


def nvmlDeviceGetUUID(card):
    return card["uuid"]


def nvmlDeviceGetName(card):
    return card["name"]


def nvmlDeviceGetCudaComputeCapability(card):
    return card["capability"]


def nvmlDeviceGetMemoryInfo(card):
    used = sum(card["processes"].values())
    return SimpleNamespace(total=card["total"], used=used, free=card["total"] - used)


def nvmlDeviceGetComputeRunningProcesses(card):
    return [
        SimpleNamespace(pid=int(pid), usedGpuMemory=used) for pid, used in card["processes"].items()
    ]
