"""What the other findings were found on."""

from collections.abc import Iterator
from importlib.metadata import version

import torch

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig
from shardwell.workers.runner.backends import require_triton


def run(rig: Rig) -> Iterator[Finding]:
    if rig.tiny:
        yield Finding("device", detail=f"CPU, torch {torch.__version__}")
    elif not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        advice = "Use --tiny to try this script on the CPU."
        yield Finding("device", "failed", f"torch {torch.__version__} {cause}. {advice}")
    else:
        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            detail = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB"
            yield Finding(f"GPU {index}", detail=detail)
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        libraries = f"CUDA {torch.version.cuda}, Triton {version('triton')}, NCCL {nccl}"
        yield Finding("software", detail=f"torch {torch.__version__}, {libraries}")
        yield rig.attempt("Triton starts", require_triton)
