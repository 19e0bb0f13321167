"""Every use of torch's private names, so that an upgrade has one file to check.

``tests/core/test_torch_private.py`` says which of them a new torch has broken.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, Store

__all__ = [
    "ALL_GATHER_INTO_TENSOR",
    "AllgatherOptions",
    "Store",
    "cudnn_attention",
    "flash_attention",
    "gloo_options",
    "nccl_options",
    "unowned",
]

#: The method of a process group's back end that gathers into one flat tensor.
ALL_GATHER_INTO_TENSOR = "_allgather_base"


def unowned(x: torch.Tensor) -> torch.Tensor:
    """A tensor at the address of ``x`` that does not keep the allocator from reusing it."""
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), x.device, storage.nbytes()
    )
    return x.new_empty(0).set_(alias, x.storage_offset(), x.shape, x.stride())


def cudnn_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and its ``[batch, heads, queries]`` log-sum-exp, which the public call drops."""
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    result, sums, *_ = attend(q, k, v, None, True, is_causal=causal, scale=scale)
    return result, sums.reshape(q.shape[:3])


def flash_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same by FlashAttention, where every query sees every key."""
    result, sums, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    return result, sums


def gloo_options(device: Any, timeout: timedelta) -> Any:
    """Options for a ``ProcessGroupGloo`` with one thread, on one network device."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [device]
    options._threads = 1
    options._timeout = timeout
    return options


def nccl_options(timeout: timedelta) -> Any:
    """Options for a ``ProcessGroupNCCL``."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return options
