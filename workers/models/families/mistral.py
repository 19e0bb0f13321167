"""Mistral: Llama with a sliding window."""

from shardwell.workers.checkpoint.fields import Fields
from shardwell.workers.models.family import Anatomy, Family


def anatomy(config: Fields) -> Anatomy:
    if len(set(map(str, config.items("layer_types")))) > 1:
        config.unsupported("layer_types", "Mistral's layers must all be of one type.")
    return Anatomy(window=config.count("sliding_window", 0, least=0))


MISTRAL = Family(
    "MistralForCausalLM",
    "mistral",
    anatomy,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
