"""Where a rank's matrices lie in a checkpoint, and under which names. Free of torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"

#: What a multimodal checkpoint holds beside its text model, and heads that only draft tokens.
NOT_TEXT = re.compile(
    r"(model\.)?((vision|audio)_tower|vision_model|visual|embed_(vision|audio)"
    r"|(multi_modal|mm)_projector|mtp)\."
)
#: The beginnings of names that differ from Llama's, and Llama's.
_RENAMED = (
    ("language_model.", ""),
    ("model.language_model.", "model."),
    ("backbone.", "model."),
    ("model.mtp.", "mtp."),
    ("model.blocks.", "model.layers."),  # Kimi K2.5, once transformers has saved it again
    ("model.embeddings.", f"{EMBEDDING}."),
    ("model.norm_f.", "model.norm."),
    # A checkpoint of the decoder alone, such as an embedding model's:
    *((bare, f"model.{bare}") for bare in ("embed_tokens.", "layers.", "norm.")),
)


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of one stored ``[out, in]`` matrix."""

    module: str
    shape: tuple[int, int]
    rows: range | Tensor
    columns: range | Tensor
    bias: bool = False


@dataclass(frozen=True)
class ExpertStack:
    """A 3-D tensor with the same matrix of all experts, as some checkpoints have them."""

    name: str
    inputs: int  # of each matrix, on one rank
    num_experts: int
    parts: tuple[str, ...]  # the modules of an expert that share the matrix's rows equally

    def module(self, expert: int, part: str) -> str:
        return f"{self.name.rpartition('.')[0]}.{expert}.{part}"


def text_name(name: str) -> str:
    """What a tensor is called in a checkpoint of the text model alone, with Llama's names."""
    for stored, usual in _RENAMED:
        if name.startswith(stored):
            name = usual + name.removeprefix(stored)
    return name


def stored_names(name: str) -> tuple[str, ...]:
    """What a module of a layer, or the head, may be called in a checkpoint."""
    others = (
        name.replace("model.", stored, 1) for stored in ("model.language_model.", "backbone.", "")
    )
    return name, f"language_model.{name}", *others
