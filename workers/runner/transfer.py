"""Copies between host and device that never make the host wait.

Staging comes from torch's pool of pinned memory, which reuses a block only after the device has
finished with it. So the next step can be staged while this one's copies are still queued.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """``array`` on the device. On a CPU the two share memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """``tensor`` on the host, to be read only once the device has caught up."""
    return tensor.to("cpu", non_blocking=True) if tensor.is_cuda else tensor
