"""Quantised checkpoints with the modules, tensor names and settings that published ones have.

gpt-oss's MXFP4 is among the fixtures of test_formats.py.
"""

import functools
import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.reference import ReferenceKernels
from shardwell.workers.checkpoint.matrices import Quantized
from shardwell.workers.checkpoint.slices import HEAD
from shardwell.workers.model_files import open_weights
from shardwell.workers.models.parts import AnyAttention
from tests.support.checkpoints import MULTIMODAL, scratch_folder, tiny_checkpoint
from tests.support.quantized import pack_block_fp8, pack_fp8, pack_int4, pack_nvfp4
from tests.support.ranks import Ranks, prompt, reference_logprobs, reference_model, runner_config

CACHE_SCALES = (0.25, 0.5)
ONE = torch.tensor(1.0)
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
LLAMA4_ATTENTION = [
    f"language_model.model.layers.{layer}.self_attn.{x}_proj" for layer in (0, 1) for x in "qkvo"
]


def block_fp8(weight):
    return pack_block_fp8(weight, 32)


def row_fp8(weight):
    return pack_fp8(weight, weight.abs().amax(1, keepdim=True))


def tensor_fp8(weight):
    tensors, values = pack_fp8(weight, weight.abs().max())
    return tensors | {"input_scale": ONE}, values


def mistral_fp8(weight):
    tensors, values = pack_fp8(weight, weight.abs().max())
    scales = {"weight_scale_inv": tensors.pop("weight_scale"), "activation_scale": ONE}
    return tensors | scales, values


def nvfp4(weight):
    tensors, values = pack_nvfp4(weight)
    return tensors | {"input_scale": ONE}, values


def compressed(layout, ignore, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"format": layout, "config_groups": groups, "ignore": ignore}
    return {"quant_method": "compressed-tensors", **settings}


def modelopt(algorithm, *excluded):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
    return {"quantization": settings}


def fbgemm_stack(name, stack):
    """Of ``[experts, in, out]``. The two stacks' scales lie along different dimensions."""
    tensors, values = row_fp8(stack.mT.flatten(0, 1))
    experts, inputs, outputs = stack.shape
    scales = tensors["weight_scale"].view(experts, outputs, 1)
    stored = {
        "": tensors["weight"].view(experts, outputs, inputs).mT,
        "_scale": scales if name.endswith("down_proj") else scales.mT,
    }
    return stored, values.view(experts, outputs, inputs).mT


def nvfp4_stack(name, stack):
    """ModelOpt packs all experts as one matrix, and turns codes and scales back to [in, out]."""
    tensors, values = nvfp4(stack.mT.flatten(0, 1))

    def turned(tensor):
        return tensor.unflatten(0, (len(stack), -1)).mT if tensor.ndim else tensor

    stored = {f"_{key}".replace("_weight", "", key == "weight"): t for key, t in tensors.items()}
    return {suffix: turned(tensor) for suffix, tensor in stored.items()}, turned(values)


class Layout(NamedTuple):
    family: str
    packers: dict[str, Callable]  # for the modules whose names have that pattern
    settings: dict  # ModelOpt's go into hf_quant_config.json
    prefix: str = "model."  # of the layers' names; the others are of multimodal checkpoints
    pack_stack: Callable | None = None  # without which each expert gets tensors of its own


OUTSIDE, INSIDE = "language_model.model.", "model.language_model."
LAYOUTS = {
    "DeepSeek-V3": Layout("deepseek_v3", {"_proj": block_fp8}, BLOCK_FP8),
    "DeepSeek-V3.1-NVFP4": Layout(
        "deepseek_v3",
        {"mlp.*_proj|o_proj": nvfp4},
        modelopt("NVFP4", "lm_head", "*.kv_a_proj_with_mqa", "*.kv_b_proj", "*.q_*_proj"),
    ),
    "Kimi-K2.5": Layout(
        "deepseek_v3",
        {r"\.experts\.": partial(pack_int4, group_size=16)},
        compressed(
            "pack-quantized",
            ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj.*"],
            type="int",
            num_bits=4,
            strategy="group",
            group_size=16,
        ),
        OUTSIDE,
    ),
    "MiniMax-M2": Layout("minimax_m2", {r"_proj|\.w\d": block_fp8}, BLOCK_FP8),
    "Qwen3-Next-FP8": Layout("qwen3_next", {"_proj(_qkvz)?$": block_fp8}, BLOCK_FP8),
    "Devstral-2": Layout("ministral3", {"_proj": mistral_fp8}, {"quant_method": "fp8"}),
    "Llama-4-FP8": Layout(
        "llama4_text",
        {"feed_forward.*_proj": row_fp8},
        compressed(
            "float-quantized",
            ["language_model.lm_head", *LLAMA4_ATTENTION],
            type="float",
            num_bits=8,
            strategy="channel",
        ),
        OUTSIDE,
    ),
    "Llama 4 by fbgemm": Layout(
        "llama4_text", {"_proj": row_fp8}, {"quant_method": "fbgemm_fp8"}, OUTSIDE, fbgemm_stack
    ),
    "Llama-4-NVFP4": Layout(
        "llama4_text", {"_proj": nvfp4}, modelopt("NVFP4"), OUTSIDE, nvfp4_stack
    ),
    "Gemma-4-NVFP4": Layout(
        "gemma4_text",
        {r"\.experts\.": nvfp4},
        modelopt(
            "NVFP4", "lm_head", *(f"{INSIDE}*.{part}*" for part in ("mlp", "router", "self_attn"))
        ),
        INSIDE,
    ),
    "Qwen3.6-NVFP4": Layout(
        "qwen3_5_moe_text",
        {"mlp.*_proj|lm_head": nvfp4, "_proj(_qkv|_z)?$": tensor_fp8},
        modelopt("MIXED_PRECISION", "mtp*"),
        INSIDE,
    ),
    "Nemotron-3.5-NVFP4": Layout(
        "nemotron_h",
        {"experts|lm_head": nvfp4, "(in|out)_proj": tensor_fp8},
        modelopt("MIXED_PRECISION", "backbone.embeddings", "mtp*"),
    ),
}


def matrices(name, tensor, transposed):
    """The modules that a tensor holds the weights of, each with a view of them."""
    if tensor.ndim == 2 and name.endswith(".weight"):
        yield name.removesuffix(".weight"), tensor
    elif tensor.ndim == 3 and ".experts." in name:
        experts, _, fused = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        for index, matrix in enumerate(tensor.mT if transposed else tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{experts}.{index}.{part}", rows


def quantize(layout, plain):
    """The checkpoint's tensors, and each quantised module's packer. ``plain`` gets rounded."""
    stored, packers = {}, {}
    for key, tensor in plain.items():
        name = re.sub(r"^model\.", layout.prefix, key)
        name = f"language_model.{name}" if layout.prefix == OUTSIDE and HEAD in name else name
        own = {}
        if layout.pack_stack and tensor.ndim == 3:
            packed, plain[key] = layout.pack_stack(name, tensor)
            own = {name + suffix: each for suffix, each in packed.items()}
        for module, weight in () if own else matrices(name, tensor, "llama4" in layout.family):
            found = (pack for pattern, pack in layout.packers.items() if re.search(pattern, module))
            if pack := next(found, None):
                (packed, values), packers[module] = pack(weight.contiguous()), pack
                weight.copy_(values)
                own |= {f"{module}.{suffix}": each for suffix, each in packed.items()}
        stored |= own or {name: tensor}
    return stored, packers


def cache_scales(stored):
    """ModelOpt puts them under k_proj and v_proj, also where there are no such modules."""
    attentions = {found[1] for name in stored if (found := re.match(r"(.*)\.o_proj\.", name))}
    return {
        f"{attention}.{x}_proj.{x}_scale": torch.tensor(scale)
        for attention in attentions
        for x, scale in zip("kv", CACHE_SCALES, strict=True)
    }


def write(folder, tensors, config):
    copies = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def checkpoint(case):
    """Its folder, and that of the text model with the dequantised weights."""
    layout, folder = LAYOUTS[case], scratch_folder("quantized")
    base = tiny_checkpoint(layout.family)
    plain = {name: each.clone() for name, each in load_file(base / "model.safetensors").items()}
    text = json.loads((base / "config.json").read_text())
    stored, packers = quantize(layout, plain)
    config = dict(text)
    if layout.prefix != "model.":
        config = {"model_type": MULTIMODAL[layout.family][0], "text_config": text}
    if settings := layout.settings.get("quantization"):
        stored |= cache_scales(stored)
        if settings["quant_algo"] == "MIXED_PRECISION":
            algorithms = {nvfp4: "W4A16_NVFP4", tensor_fp8: "FP8"}
            layers = {name: {"quant_algo": algorithms[pack]} for name, pack in packers.items()}
            settings = settings | {"quantized_layers": layers}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        config["quantization_config"] = layout.settings
    return write(folder, stored, config), write(scratch_folder("dequantized"), plain, text)


@pytest.mark.parametrize("case", LAYOUTS)
def test_it_matches_transformers_on_its_dequantised_weights(case):
    folder, dequantized = checkpoint(case)
    expected = reference_logprobs(reference_model(dequantized), prompt())
    for kernels in ReferenceKernels, partial(CpuKernels, torch.float32):
        for size in (1, 2, 3):
            found = Ranks(folder, size, kernels).logprobs(prompt())
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", LAYOUTS)
def test_the_plan_knows_from_the_config_how_each_module_is_stored(case):
    config = runner_config(checkpoint(case)[0])
    spec, weights = config.spec, open_weights(config.source, config.spec, lambda *_: None)
    (shard,), quant = spec.shards(1), spec.quantization
    cuts = [cut for projection in spec.projections(shard) for cut in projection.slices]
    planned, stored = {}, {}
    for cut in [*cuts, spec.vocabulary(shard, HEAD)]:
        if quant.covers(cut.module):
            planned[cut.module] = quant.scheme(cut.module).bits
        if isinstance(matrix := weights.matrix(cut), Quantized):
            stored[cut.module] = matrix.bits
    assert stored and planned == stored


@pytest.mark.parametrize("case", [case for case in LAYOUTS if case.endswith("NVFP4")])
def test_an_fp8_cache_finds_the_stored_scales(case):
    ranks = Ranks(checkpoint(case)[0], kv_cache_dtype="fp8")
    caches = zip(ranks.config.spec.layers, ranks.models[0].layer_caches, strict=True)
    found = {cache.scales for layer, cache in caches if isinstance(layer.mixer, AnyAttention)}
    # A latent vector is both key and value, under the keys' scale.
    assert found == {(CACHE_SCALES[0],) * 2 if case.startswith("DeepSeek") else CACHE_SCALES}
