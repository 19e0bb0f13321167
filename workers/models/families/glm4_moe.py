"""GLM-4.5 and later: DeepSeek-V3's experts. The Flash models have its attention too."""

from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.families import deepseek
from shardwell.workers.models.family import Family, RopeScaling
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import Attention, LayerSpec, Norms, QkNorm

_SHARED = {"first_k_dense_replace": 1, "n_shared_experts": 1, "rms_norm_eps": 1e-5}
DEFAULTS = _SHARED | {
    "max_position_embeddings": 131072,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "num_mtp_layers": 1,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
}
LITE_DEFAULTS = (
    _SHARED
    | deepseek.LATENT_DEFAULTS
    | {
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "routed_scaling_factor": 1.8,
    }
)


def layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    qk_norm = QkNorm(Norms.read(config).eps) if config.flag("use_qk_norm") else None
    bias = config.flag("attention_bias")
    attention = Attention.read(
        config, rope_scaling, partial_rope=True, qkv_bias=bias, qk_norm=qk_norm
    )
    return deepseek.expert_layers(config, attention, deepseek.biased_router(config))


GLM4_MOE = Family("Glm4MoeForCausalLM", "glm4_moe", layers, DEFAULTS, mtp=Mtp.after_the_layers)
GLM4_MOE_LITE = Family(
    "Glm4MoeLiteForCausalLM",
    "glm4_moe_lite",
    deepseek.v3_layers,
    LITE_DEFAULTS,
    deepseek.INERT,
    mtp=Mtp.after_the_layers,
)
