"""DeepSeek V2, V3 and R1, and Kimi K2: latent attention, and experts chosen by group."""

from dataclasses import replace

from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.family import Family, RopeScaling, layer_types
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import (
    AnyAttention,
    ExpertRouter,
    Experts,
    LatentAttention,
    LayerSpec,
    Mlp,
    Norms,
)

#: Latent attention has a key and a value for each head, of sizes that other keys give.
INERT = ("num_key_value_heads", "head_dim", "qk_head_dim")
LATENT_DEFAULTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
V2_DEFAULTS = LATENT_DEFAULTS | {"n_routed_experts": 64, "n_shared_experts": 2}
V3_DEFAULTS = LATENT_DEFAULTS | {
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "num_mtp_layers": 1,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 4096,
    "n_group": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}


def biased_router(config: JsonConfig, module: str = "mlp.gate") -> ExpertRouter:
    """V3's, which many later families have taken over."""
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    return ExpertRouter.read(
        config,
        config.count("n_routed_experts"),
        renormalize=config.flag("norm_topk_prob", True),
        sigmoid=True,
        scale=config.number("routed_scaling_factor", 1),
        grouped=True,
        module=module,
        float32=True,
        choice_bias=f"{module}.e_score_correction_bias",
    )


def expert_layers(
    config: JsonConfig, attention: AnyAttention, router: ExpertRouter
) -> list[LayerSpec]:
    """The first few are dense, and the others have shared experts beside the routed ones."""
    config.only("moe_layer_freq", 1)
    config.forbid("mlp_bias")
    expert, shared = Mlp.read(config, "moe_intermediate_size", module="mlp.experts"), None
    if count := config.count("n_shared_experts", 0, least=0):
        shared = replace(expert, width=count * expert.width, module="mlp.shared_experts")
    ffns: dict[str, Mlp | Experts] = {
        "dense": Mlp.read(config),
        "sparse": Experts(expert.hidden_size, expert, router, shared),
    }
    kinds, first = list(ffns), config.count("first_k_dense_replace", 0, least=0)
    listed = layer_types(config, kinds, lambda index: kinds[index >= first], "mlp_layer_types")
    return [LayerSpec(attention, ffns[kind], Norms.read(config)) for kind in listed]


def v2_layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    config.only("scoring_func", "softmax")
    config.only("topk_method", "greedy", "group_limited_greedy")
    config.forbid("norm_topk_prob")  # on which transformers and DeepSeek's own code disagree
    router = ExpertRouter.read(
        config,
        config.count("n_routed_experts"),
        renormalize=False,
        scale=config.number("routed_scaling_factor", 1),
        grouped=config.get("topk_method") == "group_limited_greedy",
        float32=True,
    )
    return expert_layers(config, LatentAttention.read(config, rope_scaling), router)


def v3_layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    return expert_layers(config, LatentAttention.read(config, rope_scaling), biased_router(config))


DEEPSEEK_V2 = Family(
    "DeepseekV2ForCausalLM",
    "deepseek_v2",
    v2_layers,
    V2_DEFAULTS,
    (*INERT, "n_group", "topk_group"),
)
DEEPSEEK_V3 = Family(
    "DeepseekV3ForCausalLM",
    "deepseek_v3",
    v3_layers,
    V3_DEFAULTS,
    INERT,
    multimodal=("KimiK25ForConditionalGeneration", "kimi_k25"),
    mtp=Mtp.after_the_layers,
)
