"""What the choice of tiles needs to know about a GPU, and the arithmetic of tiles."""

from dataclasses import dataclass
from functools import cached_property

import torch

from shardwell.kernels.candidates import Candidate, Method


@dataclass(frozen=True)
class Card:
    capability: int  # 86 for sm_86
    processors: int  # streaming multiprocessors
    shared_memory: int  # the most bytes that one program may use
    preferred: frozenset[Candidate] = frozenset()

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return INTERPRETER
        found = torch.cuda.get_device_properties(device)
        return cls(
            10 * found.major + found.minor,
            found.multi_processor_count,
            found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        )

    @property
    def roomy(self) -> bool:
        """Whether it has a data-centre card's shared memory, rather than about 100 KiB."""
        return self.shared_memory >= 160 * 1024

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether ``tl.dot`` does. Triton has none for Turing, and we keep float32 out of TF32."""
        return self.capability >= 80 and dtype != torch.float32

    def multiplies_fp8(self, dtype: torch.dtype) -> bool:
        """Whether FP8 weights go to FP8 tensor cores. float32 asks for exact activations."""
        return self.capability >= 89 and dtype != torch.float32

    @cached_property
    def scales_blocks(self) -> bool:
        """Whether cuBLAS takes FP8 scales for each 128 columns, as it does from 12.9 on Hopper."""
        cuda = torch.version.cuda  # a build without it only stands in for one
        return self.capability == 90 and (not cuda or tuple(map(int, cuda.split("."))) >= (12, 9))

    def offers(self, method: Method, dtype: torch.dtype) -> bool:
        if method == "scaled_mm":
            return self.multiplies_fp8(dtype)
        if method == "grouped_mm":  # elsewhere torch reads the groups' sizes on the host
            return self.capability // 10 in (9, 10) and dtype == torch.bfloat16
        if method == "dependent_launch":
            return self.capability >= 90
        return self.uses_tensor_cores(dtype)

    def prefers(self, method: Method, rows: int = 1) -> bool:
        return any(c.method == method and c.least <= rows <= c.most for c in self.preferred)

    @cached_property
    def launches_early(self) -> bool:
        """See ``dependent``."""
        return self.prefers("dependent_launch")

    def resident_programs(self, warps: int, registers: int, shared: int) -> int:
        """How many programs a multiprocessor has the registers and shared memory for.

        ``registers`` counts those of one thread, and ``shared`` the bytes of one program.
        """
        # Each quarter of a multiprocessor has 16,384 registers, and gives them out by 256 a warp.
        by_registers = 4 * (16_384 // (ceil_div(32 * registers, 256) * 256)) // warps
        # From Ampere on, CUDA takes 1 KiB for each program, which ``shared_memory`` leaves out.
        reserved = 1024 if self.capability >= 80 else 0
        by_shared = (self.shared_memory + reserved) // max(shared + reserved, 1)
        return min(by_registers, by_shared)


#: Triton's interpreter runs programs one by one. This many still makes small problems split.
INTERPRETER = Card(capability=80, processors=2, shared_memory=163 * 1024)


# Triton's own versions of these two cost microseconds on the host.
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least ``n``."""
    return 1 << max(n - 1, 0).bit_length()
