"""Shapes that all back ends share. Free of torch, so that the scheduler and the plans can too."""

import math
from dataclasses import dataclass
from typing import Literal

#: Tokens in one KV block.
BLOCK_SIZE = 16

#: The block that padding rows write to. No request is ever given it.
PADDING_BLOCK = 0

#: A layer's adapters are padded to a rank that is a multiple of this.
LORA_RANK_ALIGNMENT = 16

#: From this many rows, a GPU unpacks a quantised matrix once for cuBLAS, and not for every tile.
UNPACKED_ROWS = 2048

#: Added to the squared length of Gated DeltaNet's queries and keys when they are normalised.
L2_NORM_EPS = 1e-6

#: ``relu2`` is the square of ReLU, and has no gate. ``clamped_swiglu`` is gpt-oss's:
#: ``g * sigmoid(SWIGLU_SLOPE * g) * (up + 1)``, with g at most ``SWIGLU_LIMIT`` and up within it.
Activation = Literal["silu", "gelu_tanh", "relu2", "clamped_swiglu"]
SWIGLU_SLOPE = 1.702
SWIGLU_LIMIT = 7.0

#: The largest float8_e4m3fn.
FP8_MAX = 448.0

#: ``gelu_tanh(x)`` is ``x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x**3))``.
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


@dataclass(frozen=True)
class HeadLayout:
    """One rank's attention heads.

    A rank may start or end in the middle of a group of query heads, so its KV heads need not all
    serve the same number of them: see ``kv_head``.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    group_size: int  # query heads for each KV head in the whole model
    group_offset: int = 0  # heads of this rank's first group that earlier ranks hold
    # For a latent cache, which stores one key for all heads and no values: how many leading
    # features of the key serve as the value.
    latent: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def block_elements(self) -> int:
        """What one layer caches for ``BLOCK_SIZE`` tokens."""
        return (1 if self.latent else 2) * BLOCK_SIZE * self.num_kv_heads * self.head_dim

    def kv_head(self, head: int) -> int:
        """The local KV head that local query head ``head`` reads."""
        return (head + self.group_offset) // self.group_size


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose and weigh experts."""

    top_k: int
    renormalize: bool = True  # whether the chosen experts' weights are scaled to sum to 1
    sigmoid: bool = False  # of each logit gives the weights, and not the softmax of all
    scale: float = 1.0  # of the weights, after that
    groups: int = 1  # equal runs of experts,
    top_groups: int = 1  # from the best few of which all are chosen


@dataclass(frozen=True)
class StateLayout:
    """One rank's Gated DeltaNet or Mamba-2 heads, and how a sequence's state lies in cache blocks.

    Mamba-2's C, B and x take the places of q, k and v, and its groups those of key heads.

    The state is one run of float32: the recurrent state, ``[value heads, key size, value_dim]``,
    then the convolution's last inputs, ``[conv_width - 1, channels]``. Each block holds as many
    whole rows of ``value_dim`` floats as fit, so that no row of the recurrent state is split.
    """

    heads: HeadLayout  # num_heads: value heads; num_kv_heads: key heads; head_dim: key size
    value_dim: int
    conv_width: int

    @property
    def key_width(self) -> int:
        return self.heads.num_kv_heads * self.heads.head_dim

    @property
    def value_width(self) -> int:
        return self.heads.num_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The features that the convolution takes: q, k and v."""
        return 2 * self.key_width + self.value_width

    @property
    def recurrent_floats(self) -> int:
        return self.heads.head_dim * self.value_width

    @property
    def floats(self) -> int:
        return self.recurrent_floats + (self.conv_width - 1) * self.channels

    def floats_per_block(self, block_bytes: int) -> int:
        rows = block_bytes // (4 * self.value_dim)
        if not rows:
            raise ValueError(
                f"A block of {block_bytes} bytes cannot hold a row of {self.value_dim} floats."
            )
        return rows * self.value_dim

    def num_blocks(self, block_bytes: int) -> int:
        """How many blocks one sequence's state takes."""
        return -(-self.floats // self.floats_per_block(block_bytes))
