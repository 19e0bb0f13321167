"""Llama-3.1-8B's shape, with random weights."""

import json
from typing import Any

from shardwell.cluster.gpu_check.rig import Rig
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import RunnerConfig
from shardwell.workers.spec import read_spec

LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 512,
}
_QUANTIZATIONS = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "fp8": {"quant_method": "fp8"},
}


def llama_config(rig: Rig, weights: str = "dense", **limits: Any) -> RunnerConfig:
    config = LLAMA_8B | (_TINY if rig.tiny else {})
    if weights != "dense":
        config["quantization_config"] = _QUANTIZATIONS[weights]
    (rig.folder / "config.json").write_text(json.dumps(config))
    source, spec = Source(str(rig.folder)), read_spec(rig.folder)
    return RunnerConfig(source, spec, rig.device, rig.dtype, dummy_weights=True, **limits)
