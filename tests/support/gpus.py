"""GPUs that exist only to NVML, which is enough for Ray and for placement."""

import json
import os
import uuid
from pathlib import Path

from shardwell.core import machine, nvml
from tests.support.fake_nvml import pynvml

GIB = 2**30


def gpu_uuid(index, host=""):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{host}/{index}')}"


class FakeGpus:
    """One host's cards, in a file that every process reads afresh, so tests can change them."""

    capability = 8, 6

    def __init__(self, folder, count, memory_gib=48, host=""):
        self._path = Path(folder) / f"gpus-{host}.json"
        self.uuids = [gpu_uuid(index, host) for index in range(count)]
        self._memory = int(memory_gib * GIB)
        self.reset()

    @property
    def env(self):
        """What a process, and so any Ray that it starts, needs in order to see them."""
        path = [str(Path(pynvml.__file__).parent), os.environ.get("PYTHONPATH")]
        return {"FAKE_NVML": str(self._path), "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def install(self, monkeypatch):
        """Show them to this process and to those that it starts from now on."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for module in machine, nvml:
            monkeypatch.setattr(module, "pynvml", pynvml)
        return self

    def reset(self):
        idle = {"name": "Fake A40", "total": self._memory, "lost": False}
        idle["capability"] = self.capability
        self._cards = [{**idle, "uuid": each, "processes": {}, "delay_s": 0} for each in self.uuids]
        self._save()

    def occupy(self, index, pid, gib):
        self._cards[index]["processes"][pid] = int(gib * GIB)
        self._save()

    def lose(self, index):
        """The card falls off the bus."""
        self._cards[index]["lost"] = True
        self._save()

    def slow_down(self, seconds):
        """NVML takes this long to start, as it does while the driver deals with a fault."""
        self._cards[0]["delay_s"] = seconds
        self._save()

    def _save(self):
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._cards))
        draft.replace(self._path)
