"""Qwen3.5 and 3.6: three Gated DeltaNet layers to each one of gated attention."""

from collections.abc import Sequence

from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.families import qwen2_moe, qwen3
from shardwell.workers.models.family import Family, RopeScaling, layer_types
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import Experts, GatedDeltaNet, LayerSpec, Mlp, Norms
from shardwell.workers.models.rope_spec import for_text, text_rope

DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
MOE_DEFAULTS = {**DEFAULTS, "num_experts_per_tok": 8, "shared_expert_intermediate_size": 512}
#: Only an MTP head's first layer drafts, with the model's embedding, and states are always float32.
INERT = ("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")


def hybrid_layers(
    config: JsonConfig,
    rope_scaling: RopeScaling,
    ffns: Sequence[Mlp | Experts],
    by_key_head: bool = False,
) -> list[LayerSpec]:
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "swish", "silu")  # of Gated DeltaNet
    norms = Norms.read(config, unit_offset=True)
    attention = qwen3.attention(
        text_rope(config),
        for_text(rope_scaling or {}),
        partial_rope=True,
        unit_offset=True,
        output_gate=True,
    )
    delta_net = GatedDeltaNet(
        norms.size,
        num_key_heads=config.count("linear_num_key_heads", 16),
        num_value_heads=config.count("linear_num_value_heads", 32),
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        conv_width=config.count("linear_conv_kernel_dim", 4, least=2),
        norm_eps=norms.eps,
        by_key_head=by_key_head,
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
    kinds, period = (
        ["full_attention", "linear_attention"],
        config.count("full_attention_interval", 4),
    )
    listed = layer_types(config, kinds, lambda index: kinds[(index + 1) % period > 0])
    return [
        LayerSpec(attention if kind == "full_attention" else delta_net, ffn, norms)
        for kind, ffn in zip(listed, ffns, strict=True)
    ]


def _layers(config: JsonConfig, rope_scaling: RopeScaling, ffn: Mlp | Experts) -> list[LayerSpec]:
    config.forbid("mlp_only_layers")
    return hybrid_layers(config, rope_scaling, [ffn] * config.count("num_hidden_layers"))


def dense_layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    return _layers(config, rope_scaling, Mlp.read(config))


def expert_layers(config: JsonConfig, rope_scaling: RopeScaling) -> list[LayerSpec]:
    return _layers(config, rope_scaling, qwen2_moe.experts(config, renormalize=True))


QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    dense_layers,
    DEFAULTS,
    INERT,
    ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    mtp=Mtp.apart,
)
QWEN3_5_MOE = Family(
    "Qwen3_5MoeForCausalLM",
    "qwen3_5_moe_text",
    expert_layers,
    MOE_DEFAULTS,
    (*INERT, "intermediate_size"),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
    mtp=Mtp.apart,
)
