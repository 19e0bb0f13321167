"""Quantised matmuls and the candidates on an emulated H100, through torch's own checks."""

import json

import pytest

from shardwell.cluster.gpu_check.llama import LLAMA_8B
from shardwell.core.isolation import IsolatedProcess
from shardwell.kernels.candidates import CANDIDATES
from tests.support.emulated import machine
from tests.support.engines import runner_config

SCALED_MM, GROUPED_MM = "aten::_scaled_mm_v2", "aten::_grouped_mm"
QWEN3_30B = LLAMA_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 8,  # of 128, which change no count
    "num_experts_per_tok": 8,
}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LENGTHS = 1, 264, 2047, 2048


def emulated_h100(**options):
    with IsolatedProcess(machine(1, capability=90, **options)[1]) as child:
        yield lambda name, *args: child.call(
            f"tests.support.gpu_candidates:{name}", *args, timeout_s=200
        )


@pytest.fixture(scope="module")
def call():
    yield from emulated_h100()


@pytest.fixture(scope="module")
def dry():
    yield from emulated_h100(memory_gib=80, dry=True)


@pytest.mark.parametrize(
    ("case", "operator"),
    [
        *((f"scaled_mm: linear, fp8 by {how}", SCALED_MM) for how in ("row", "group", "block")),
        ("scaled_mm: linear, fp8 apart", SCALED_MM),
        ("grouped_mm: experts, GELU", GROUPED_MM),
    ],
)
def test_torchs_kernels_take_our_tensors_and_match_the_reference(call, case, operator):
    assert call("check_case", case)[0][operator]


@pytest.mark.parametrize("case", ["experts, fp8", "experts, fp8 by row"])
def test_fp8_experts_meet_the_usual_tolerance_which_a_small_error_does_not(call, case):
    call("conform_until_off_by", case, 1.08)


@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_so_do_those_with_biases_and_more_neurons_than_features(call, weigh_inputs):
    call("conform_wide_fp8_experts", weigh_inputs)


def test_cudnn_meets_few_lengths_and_its_padding_changes_nothing(call):
    assert call("lengths_that_cudnn_meets", 17, 20, 33) == [20, 20, 40]


def test_later_chunks_meet_their_context_in_spans_of_few_lengths(call):
    planned, rest = call("spans_of_later_chunks", (17, 17 + 85), (2, 2 + 16), (3, 3 + 1))
    assert planned == [(20, 20), (20, 32), (20, 32), (20, 16), (2, 2), (2, 16), (3, 3)]
    assert rest == [5, 1]


def test_a_contest_replays_both_sides_and_ends_at_wrong_numbers(call):
    counts, findings = call("check_case", "scaled_mm: times by row")
    assert findings == ["scaled_mm, 1 to 32 rows by row"]
    assert counts[SCALED_MM] and counts["_matmul"] and counts["replayed"]
    call("wrong_numbers_end_a_contest")


def launches(dry, folder, model, quantization):
    """Of one layer."""
    one_layer = {"num_hidden_layers": 1, "vocab_size": 512, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(model | one_layer))
    limits = {"max_model_len": 2049, "max_num_batched_tokens": 2048, "max_num_seqs": 1}
    options = {"device": "cuda", "dtype": "bfloat16", "dummy_weights": True, "enforce_eager": True}
    config = runner_config(folder, kv_cache_memory_bytes=32 << 20, **options, **limits)
    return dry("launches_of_prompts", config, LENGTHS, list(CANDIDATES))


def column(steps, name):
    return [counts[name] for counts in steps]


@pytest.mark.parametrize(("model", "linear"), [(LLAMA_8B, 4), (QWEN3_30B, 2)], ids=["8B", "30B"])
def test_no_int4_matrix_is_unpacked_below_2048_rows_nor_an_expert_ever(
    dry, tmp_path, model, linear
):
    for steps in launches(dry, tmp_path, model, INT4):
        assert column(steps, "_dequantize") == [0, 0, 0, linear]
        assert column(steps, "_matmul") == [4, 4, 4, 4 - linear]


@pytest.mark.parametrize(("model", "linear"), [(LLAMA_8B, 4), (QWEN3_30B, 2)], ids=["8B", "30B"])
def test_fp8_is_multiplied_as_it_is_at_any_size(dry, tmp_path, model, linear):
    ours, torchs = launches(dry, tmp_path, model, FP8)
    assert column(ours + torchs, "_dequantize") == [0] * 8
    assert column(ours + torchs, "_quantize") == [4] * 8
    assert column(ours + torchs, SCALED_MM) == [0] * 4 + [linear] * 4
    assert column(ours + torchs, "_matmul") == [4] * 4 + [4 - linear] * 4
