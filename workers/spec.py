"""A model's architecture as plain data, read from its ``config.json``. Free of torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    rotary_dim: int  # features of each head that are rotated
    original_window: int  # positions that the unscaled table covers
    max_positions: int  # positions that the model covers with this scaling
    kind: str = "default"  # default, linear, yarn or llama3


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    vocab_size: int
    tied_embeddings: bool
    checkpoint_dtype: str  # bfloat16, float16 or float32
    rope: RopeSpec
