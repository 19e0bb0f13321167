"""Model families and the decoder that they share. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwell.workers.models.decoder import CausalLM
    from shardwell.workers.models.loading import load_model

__all__ = ["CausalLM", "load_model"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from shardwell.workers.models import loading

    return getattr(loading, name)
