import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from shardwell.core.errors import CheckpointError
from shardwell.kernels.reference import ReferenceKernels
from shardwell.kernels.weights import GROUP_ALIGNMENT, DenseWeight, Fp4Weight, Fp8Weight, IntWeight
from shardwell.workers.checkpoint.formats import FORMATS
from shardwell.workers.checkpoint.matrices import Quantized, stack, to_weight, to_weights
from shardwell.workers.checkpoint.quantization import QuantSpec
from shardwell.workers.checkpoint.reader import MatrixReader
from shardwell.workers.checkpoint.slices import WeightSlice
from shardwell.workers.checkpoint.store import TensorStore
from shardwell.workers.models.parts import Experts
from shardwell.workers.spec import read_spec
from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantized import tiny_quantized
from tests.support.ranks import (
    Ranks,
    assert_same_logprobs,
    prompt,
    reference_logprobs,
    reference_model,
)

FIXTURES = sorted(p.parent for p in Path(__file__).parent.glob("fixtures/*/config.json"))
CASES = {
    "5 groups": ("gptq", "llama", {}),
    "8 bits": ("gptq", "qwen2", {"bits": 8, "symmetric": True}),
    "act-order": ("gptq", "qwen2", {"act_order": True}),
    "act-order, fused": ("gptq", "phi3", {"act_order": True}),
    "act-order, experts": ("gptq", "mixtral", {"act_order": True}),
    "act-order, short last group": ("gptq", "qwen3_moe", {"act_order": True, "group_size": 64}),
    "groups wider than a shard": ("gptq", "llama", {"group_size": 128}),
    "groups of 8": ("gptq", "llama", {"group_size": 8}),
    "groups of 24": ("gptq", "llama", {"group_size": 24}),
    "one group": ("gptq", "llama", {"group_size": -1}),
    "awq": ("awq", "glm4", {}),
    "awq, experts": ("awq", "qwen3_moe", {}),
    "w4a16": ("compressed-tensors", "qwen3", {"symmetric": True, "act_order": True}),
    "w8a16": ("compressed-tensors", "mistral", {"bits": 8}),
    "fp8": ("fp8", "phi3", {"group_size": 48}),
    "fp8, experts": ("fp8", "qwen3_moe", {"group_size": 64}),
    "fbgemm": ("fbgemm-fp8", "phi3", {}),
    "nvfp4 and fp8": ("modelopt", "phi3", {}),
    "nvfp4, experts": ("modelopt", "qwen3_moe", {}),
    "mxfp4, experts": ("mxfp4", "mixtral", {}),
}


class Recording(ReferenceKernels):
    def __init__(self):
        super().__init__()
        self.packed = []

    def pack(self, weight):
        self.packed.append(weight)
        return super().pack(weight)


def check_at_each_size(pair):
    expected = reference_logprobs(reference_model(pair.dequantized), prompt())
    for size in (1, 2, 3):
        ranks = Ranks(pair.folder, size, Recording)
        assert_same_logprobs(ranks.logprobs(prompt()), expected)
    return ranks


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_matches_what_the_makers_pack_and_dequantise(folder):
    expected = load_file(folder / "expected.safetensors")
    for size in (1, 2, 3):
        actual = Ranks(folder, size).logprobs(expected["tokens"].tolist())
        torch.testing.assert_close(actual, expected["logprobs"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_matches_its_dequantised_weights_and_stays_packed(case):
    method, family, options = CASES[case]
    ranks = check_at_each_size(tiny_quantized(method, tiny_checkpoint(family), **options))
    routers = sum(isinstance(layer.ffn, Experts) for layer in ranks.config.spec.layers)
    for model in ranks.models:
        dense = [weight for weight in model.kernels.packed if isinstance(weight, DenseWeight)]
        assert len(dense) == 2 + routers  # the embedding and the head


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "fp8", "modelopt"])
def test_modules_left_unquantised_load_as_they_are(method):
    skip = ("down_proj", "0.self_attn.k_proj", "experts.1.w2")
    for family in ("mixtral", "llama"):
        ranks = check_at_each_size(tiny_quantized(method, tiny_checkpoint(family), skip=skip))
    assert not ranks.config.spec.quantization.covers("model.layers.1.mlp.down_proj")
    assert ranks.config.spec.quantization.covers("model.layers.1.mlp.gate_proj")


def read_matrix(folder, quant, cut):
    reader = MatrixReader(TensorStore([folder / "model.safetensors"]), cut, quant)
    return FORMATS[quant.method].read(reader)


@pytest.mark.parametrize("method", sorted(set(FORMATS) - {"int8"}))
@pytest.mark.parametrize("rows", [range(3, 90, 2), torch.tensor([70, 1, 2, 41])], ids=str)
def test_any_rows_of_columns_that_cut_through_groups_and_bytes(method, rows):
    pair, module = tiny_quantized(method), "model.layers.0.mlp.down_proj"
    expected = load_file(pair.dequantized / "model.safetensors")[f"{module}.weight"]
    quant, x = read_spec(pair.folder).quantization.scheme(module), torch.eye(100)
    piece = read_matrix(pair.folder, quant, WeightSlice(module, (96, 160), rows, range(25, 125)))
    kernels = ReferenceKernels()
    for actual in piece.dequantize(), kernels.linear(x, kernels.pack(to_weight(stack([piece])))).T:
        torch.testing.assert_close(actual, expected[torch.tensor(list(rows)), 25:125])


def test_mxfp4_scales_are_exact_over_18_powers_of_two_wherever_those_lie(tmp_path):
    powers = torch.tensor(
        [[120, 103, 110], [30, 47, 40], [240, 230, 223], [90, 200, 80], [99, 81, 99]]
    )
    blocks = torch.full((5, 3, 16), 0xF1, dtype=torch.uint8)  # 0.5 and -6
    blocks[3, 1] = 0x80  # zeros, whose scale means nothing
    tensors = {"m.weight_blocks": blocks, "m.weight_scales": powers.to(torch.uint8)}
    save_file(tensors, tmp_path / "model.safetensors")
    cut = WeightSlice("m", (5, 96), range(5), range(96))
    weight = to_weight(read_matrix(tmp_path, QuantSpec("mxfp4", 4, 32, floating=True), cut))
    expected = torch.tensor([0.5, -6] * 16) * 2.0 ** (powers[..., None] - 127).double()
    expected[3, 1] = expected[4, 1] = 0  # the latter is 2**-18 of its neighbours
    assert isinstance(weight, Fp4Weight)
    assert torch.equal(weight.dequantize().double(), expected.flatten(1))


def test_experts_in_different_formats_become_dense():
    pair, pieces = tiny_quantized("modelopt"), []
    for module in ("model.layers.0.mlp.up_proj", "model.layers.0.self_attn.o_proj"):
        expected = load_file(pair.dequantized / "model.safetensors")[f"{module}.weight"]
        cut = WeightSlice(module, tuple(expected.shape), range(8), range(96))
        pieces.append(read_matrix(pair.folder, read_spec(pair.folder).quantization, cut))
    weights = to_weights(pieces)
    assert [type(weight) for weight in weights] == [DenseWeight] * 2
    torch.testing.assert_close(weights[1].values, expected[:8])


def test_fused_matrices_with_different_act_orders():
    check_at_each_size(tiny_quantized(act_order="separate"))


def test_act_order_down_projection_needs_no_gather():
    models = Ranks(tiny_quantized(act_order=True).folder, 2, Recording).models
    downs = [model.kernels.packed[-1] for model in models]
    assert [(down.input_order, down.group_size) for down in downs] == [(None, 32)] * 2
    assert sorted(down.codes.shape for down in downs) == [(96, 64), (96, 96)]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("method", "layout", "error"), [("int8", IntWeight, 0.05), ("fp8", Fp8Weight, 0.15)]
)
def test_rounding_is_close_to_the_original_and_the_same_at_every_tp_size(
    family, method, layout, error
):
    folder = tiny_checkpoint(family)
    solo = Ranks(folder, 1, Recording, quantization=method)
    logprobs = solo.logprobs(prompt())
    assert 1e-4 < (logprobs - Ranks(folder).logprobs(prompt())).abs().median() < error
    assert isinstance(solo.models[0].kernels.packed[-1], layout)
    for size in (2, 3):
        assert_same_logprobs(Ranks(folder, size, quantization=method).logprobs(prompt()), logprobs)


@pytest.mark.parametrize(
    ("method", "suffix", "change", "message"),
    [
        ("gptq", "g_idx", lambda tensor: tensor + 1, "names groups outside"),
        ("gptq", "scales", lambda tensor: tensor[1:], "has shape"),
        ("gptq", "qweight", lambda tensor: tensor.float(), "is float32"),
        ("modelopt", "weight", lambda tensor: tensor.repeat(1, 2), "has shape"),
        ("modelopt", "weight_scale", lambda tensor: tensor.float(), "is float32"),
        ("modelopt", "weight_scale", lambda t: (-t.float()).to(t.dtype), "has a negative scale"),
        ("modelopt", "weight_scale_2", lambda tensor: tensor.repeat(3), "has shape"),
        ("mxfp4", "weight_scales", lambda tensor: tensor | 0xFF, "has a NaN"),
    ],
)
def test_a_damaged_quantised_tensor_is_named(tmp_path, method, suffix, change, message):
    folder = shutil.copytree(tiny_quantized(method).folder, tmp_path / "model")
    tensors = load_file(tiny_quantized(method).folder / "model.safetensors")
    name = f"model.layers.1.mlp.up_proj.{suffix}"
    save_file(tensors | {name: change(tensors[name])}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{name} {message}"):
        Ranks(folder)


@settings(max_examples=60)
@given(st.integers(1, 200), st.integers(1, 6), st.booleans(), st.booleans(), st.integers(0, 99))
def test_any_grouping_of_columns_becomes_one_uniform_layout(width, count, ordered, floating, seed):
    torch.manual_seed(seed)

    def piece():
        groups = torch.randint(count, (width,))
        zeros = None if floating else torch.randint(16, (3, count)).short()
        codes = torch.randint(16, (3, width), dtype=torch.uint8)
        return Quantized(
            codes, torch.rand(3, count), zeros, groups.sort()[0] if ordered else groups, 4
        )

    pieces, x, kernels = [piece(), piece()], torch.randn(2, width), ReferenceKernels()
    weights = to_weights(pieces)
    assert len({(w.codes.shape, w.group_size, w.input_order is None) for w in weights}) == 1
    for source, weight in zip(pieces, weights, strict=True):
        assert weight.group_size % GROUP_ALIGNMENT == 0
        actual = kernels.linear(x, kernels.pack(weight))
        torch.testing.assert_close(actual, x @ source.dequantize().T, atol=1e-3, rtol=1e-4)
        if weight.input_order is not None:  # padding brings no other group's input into a group
            groups = source.groups[weight.input_order.long()].view(-1, weight.group_size)
            assert (groups == groups[:, :1]).all()
