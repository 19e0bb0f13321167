"""Qwen3-Next: Qwen3.5 with experts, whose Gated DeltaNet is stored by key head."""

from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.families import qwen2_moe, qwen3_5
from shardwell.workers.models.family import Family, RopeScaling
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import LayerSpec


def layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    ffns = qwen2_moe.ffns(config, qwen2_moe.experts(config, config.flag("norm_topk_prob", True)))
    return qwen3_5.hybrid_layers(config, rope_scaling, ffns, by_key_head=True)


QWEN3_NEXT = Family(
    "Qwen3NextForCausalLM",
    "qwen3_next",
    layers,
    {**qwen3_5.MOE_DEFAULTS, "num_experts_per_tok": 10},
    qwen3_5.INERT,
    mtp=Mtp.apart,
)
