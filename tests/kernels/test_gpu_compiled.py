"""The GPU kernels as real models launch them, compiled for cards that are not here.

Every call runs on meta tensors, so one that read a value on the host would raise.
``scripts/compile_kernels.py`` compiles the combinations that are left out here.
"""

import re

import pytest

from shardwell.kernels.shapes import HeadLayout
from tests.support.gpu_process import triton_process

pytest.importorskip("triton")

EARLY = ["dependent_launch"]  # only an H100 has it, and tests that agree on it share their binaries
GROUPED = "grouped_mm, from 513 rows"
CONTEXT = "cudnn_context, from 2048 rows"
HOPPER_ONLY = {"_quantize", "_sort", "_spread", "_collect", "_blend"}  # of the cards here


@pytest.fixture(scope="module")
def call():
    with triton_process("tests.support.gpu_compiler", interpret=False) as call:
        yield call


def other_families(call, card, dtype):
    used = call("build", card, dtype, "DeepSeek-V3 at TP=8", "dense", "one_decode")
    used += call("build", card, dtype, "gpt-oss-120b", "mxfp4", "small_mlp")
    used += call("build", card, dtype, "Nemotron-3-Super", "nvfp4", "small_mlp")
    return used + call("build", card, dtype, "Nemotron-3-Super", "dense", "mamba_parts")


@pytest.mark.parametrize(
    ("card", "dtype", "model", "form", "expert_form"),
    [
        ("H100", "bfloat16", "Llama-3.1-8B", "fp8", "int4-act-order"),
        ("A10", "bfloat16", "Qwen2.5-32B at TP=3", "int4", "int4-act-order"),
        ("A100", "float16", "SmolLM2-135M", "int8", "int4-act-order"),
    ],
)
def test_every_kernel_fits_the_card(call, card, dtype, model, form, expert_form):
    used = call("build", card, dtype, model, form, "tour", EARLY)
    used += call("build", card, dtype, "Qwen3-30B-A3B", expert_form, "small_mlp", EARLY)
    used += call("build", card, dtype, "Gemma-3-4B", "dense", "small_mlp")
    used += call("build", card, dtype, "Qwen3.5-9B", "dense", "hybrid_parts")
    used += other_families(call, card, dtype)
    elsewhere = HOPPER_ONLY
    if card == "H100":
        used += call("build", card, dtype, "Qwen3-30B-A3B", "dense", "tall_tiles", [GROUPED])
        used += call("build", card, dtype, model, form, "long_context", [CONTEXT])
        elsewhere = {"_dequantize"}  # which its FP8 never needs
    assert {kernel.name for kernel in used} == call("launched_kernels") - elsewhere
    assert call("faults", card, dtype, used) == []


@pytest.mark.parametrize(
    ("card", "model"),
    [  # each on the card that it comes closest to filling
        ("A100", "Gemma-2-9B"),
        ("H100", "Gemma-3-4B"),
        ("A10", "Qwen3.5-9B, FP8 cache"),
        ("A10", "Gemma-4-31B"),
        ("H100", "DeepSeek-V3 at TP=8, FP8 cache"),
        ("A100", "gpt-oss-120b, FP8 cache"),
    ],
)
def test_attention_of_other_kinds_fits_the_card(call, card, model):
    used = call("build", card, "bfloat16", model, "dense", "attention_kinds")
    assert {"split_attention", "tiled_attention"} <= {kernel.name for kernel in used}
    assert call("faults", card, "bfloat16", used) == []


@pytest.mark.parametrize("form", ["int8", "mxfp4"])  # which come closest to filling it
def test_the_tallest_tiles_fit_an_a10(call, form):
    used = call("build", "A10", "bfloat16", "Llama-3.1-8B", form, "tall_tiles")
    assert call("faults", "A10", "bfloat16", used) == []


@pytest.mark.parametrize("model", ["SmolLM2-135M", "Llama-3.1-8B", "Head size 256"])
def test_attention_fits_a_t4(call, model):
    used = call("build", "T4", "float16", model, "dense", "attention_kinds")
    assert {"split_attention", "tiled_attention"} <= {kernel.name for kernel in used}
    assert call("faults", "T4", "float16", used) == []


def test_every_kernel_fits_a_t4s_shared_memory(call):
    """Its matmuls spill registers, which is slow but correct."""
    used = call("build", "T4", "float16", "Llama-3.1-8B", "int4", "tour")
    used += call("build", "T4", "float16", "Llama-3.1-8B", "int4", "tall_tiles")
    used += call("build", "T4", "float16", "Qwen3-30B-A3B", "dense", "tall_tiles")
    used += call("build", "T4", "float16", "Qwen3-30B-A3B", "int4-act-order", "small_mlp")
    used += call("build", "T4", "float16", "Gemma-3-4B", "dense", "small_mlp")
    used += call("build", "T4", "float16", "Qwen3.5-9B", "dense", "hybrid_parts")
    used += other_families(call, "T4", "float16")
    assert {kernel.name for kernel in used} == call("launched_kernels") - HOPPER_ONLY
    assert [kernel for kernel in used if kernel.shared > 64 * 1024] == []


@pytest.mark.parametrize(
    ("card", "processors", "registers", "resident"),
    [
        ("H100", 132, 128, 4),
        ("H100", 132, 129, 3),  # registers come in eights
        ("H100", 132, 255, 2),
        ("H100", 132, 32, 4),  # more would fit, but their scratch memory is not planned for
        ("A10", 72, 32, 2),  # shared memory runs out first
    ],
)
def test_split_attention_fills_the_card_once(call, card, processors, registers, resident):
    _, *settled = call("split_programs", card, registers)
    # Each of the 8 KV heads has an equal share of the card, and one program for the row itself.
    assert settled == [8 * (resident * processors // 8 + 1)] * 2


@pytest.mark.parametrize("sequences", [256, 1024])
@pytest.mark.parametrize(
    "heads",
    [
        HeadLayout(32, 8, 128, 4),
        HeadLayout(128, 1, 64, 128),
        HeadLayout(32, 4, 512, 8),
        HeadLayout(16, 1, 576, 128, latent=512),
        HeadLayout(128, 1, 576, 128, latent=512),
        HeadLayout(43, 1, 288, 128, latent=256),
    ],
    ids=str,
)
def test_the_memory_plan_covers_split_attention_closely(call, heads, sequences):
    held, planned = call("split_scratch", heads, sequences)
    assert held <= planned <= 2.5 * held


@pytest.mark.parametrize(
    ("card", "form", "calls", "instruction"),
    [
        ("H100", "fp8", "tour", r"wgmma\S+k32\.f32\.e4m3\.e4m3"),
        ("L40S", "fp8-by-row", "tall_tiles", r"mma\S+k32\S+\.f32\.e4m3\.e4m3"),
    ],
    ids=["H100", "L40S"],
)
def test_fp8_goes_to_fp8_tensor_cores_where_there_are_any(call, card, form, calls, instruction):
    used = call("build", card, "bfloat16", "Llama-3.1-8B", form, calls, EARLY)
    matmuls = [kernel for kernel in used if kernel.name == "_matmul"]
    assert matmuls and all(re.search(instruction, kernel.ptx) for kernel in matmuls)
    assert call("faults", card, "bfloat16", used) == []


@pytest.mark.parametrize(("candidates", "buffers"), [([], 1), (["pipelined_decode"], 2)])
def test_a_pipelined_decode_has_two_buffers_for_keys_and_for_values(call, candidates, buffers):
    used = call(
        "build", "H100", "bfloat16", "Llama-3.1-8B", "dense", "one_decode", candidates + EARLY
    )
    [split] = [kernel for kernel in used if kernel.name == "split_attention"]
    assert (
        re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d)x64x128xbf16", split.ir)
        == [str(buffers)] * 2
    )
    assert call("faults", "H100", "bfloat16", used) == []


def test_a_kernel_that_starts_early_waits_before_it_touches_memory(call):
    used = call("build", "H100", "bfloat16", "Llama-3.1-8B", "fp8", "tour", EARLY)
    used += call("build", "H100", "bfloat16", "Qwen3-30B-A3B", "int4-act-order", "small_mlp", EARLY)
    early = [kernel for kernel in used if kernel.early]
    assert len({kernel.name for kernel in early}) == 10
    for kernel in early:
        before, _, after = kernel.ptx.partition("griddepcontrol.wait")
        assert not re.search(r"\b(ld|st|atom|red|cp)\.\S*global|\b(bra|ret)\b", before), kernel.name
        # The assembler may move a load that it is told nobody writes to.
        assert "launch_dependents" in after and ".nc" not in after, kernel.name


def test_float32_is_not_rounded_to_tf32(call):
    used = call("build", "A10", "float32", "SmolLM2-135M", "int4", "matmuls")
    assert {"_matmul", "_shrink", "_expand", "split_attention"} <= {kernel.name for kernel in used}
    assert call("faults", "A10", "float32", used) == []


@pytest.mark.parametrize(
    ("model", "form", "decodes", "chunks", "most"),
    [
        ("Llama-3.1-8B", "dense", 1, [], 10),
        ("Llama-3.1-8B", "dense", 256, [], 10),
        ("Llama-3.1-8B", "dense", 100, [(128, 128)] * 50, 11),
        ("Llama-3.1-8B", "int4", 1, [], 14),
        ("Qwen3-30B-A3B", "dense", 32, [], 13),
    ],
)
def test_a_layer_takes_few_launches(call, model, form, decodes, chunks, most):
    names = call("layer_launches", model, form, decodes, chunks)
    assert 10 <= len(names) <= most, names


@pytest.mark.parametrize(
    ("card", "model", "form"),
    [
        ("H100", "Llama-3.1-8B", "int4"),
        ("A10", "Qwen2.5-32B at TP=3", "int8"),
        ("A100", "Qwen3-30B-A3B", "dense"),
        ("H100", "Qwen3.5-9B", "dense"),
        ("H100", "DeepSeek-V3 at TP=8, FP8 cache", "fp8"),
        ("A100", "gpt-oss-120b", "mxfp4"),
        ("H100", "Nemotron-3-Super", "nvfp4"),
    ],
)
def test_nothing_compiles_after_the_warm_up(call, card, model, form):
    assert call("variants_missed_by_warm_up", card, model, form) == []


@pytest.mark.parametrize(("model", "form"), [("Llama-3.1-8B", "fp8"), ("Qwen3-30B-A3B", "dense")])
def test_nor_does_it_where_candidates_win_at_some_sizes(call, model, form):
    winners = ["scaled_mm, 33 to 256 rows", "grouped_mm, 65 to 512 rows", "pipelined_decode"]
    assert call("variants_missed_by_warm_up", "H100", model, form, winners) == []
