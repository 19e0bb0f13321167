"""Triton and cuBLAS kernels for NVIDIA GPUs.

Tile sizes follow from the card, the candidates that it prefers, the model's shape and the number of
rows rounded up to a power of two, and whatever else changes from step to step is kept out of
Triton's specialisation. A warm-up therefore compiles every variant if it runs

- a pass and its sampling at each power of two of rows, up to the largest step, and
- attention on a decode, on a chunk of 2 tokens alone, and on a chunk of 128.

Gated DeltaNet and Mamba-2 need only a decode and any chunk.

Scratch memory comes from torch's allocator on each call, so a CUDA graph owns what it uses.
"""

from shardwell.kernels.gpu.backend import GpuKernels
from shardwell.kernels.gpu.card import Card
from shardwell.kernels.gpu.plain import REPLACES

__all__ = ["REPLACES", "Card", "GpuKernels"]
