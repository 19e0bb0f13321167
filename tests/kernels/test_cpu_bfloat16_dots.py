"""The CPU's dot products of bfloat16, which round activations and attention's weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwell.kernels.arguments import AttentionOptions
from shardwell.kernels.conformance import attention, matmul
from shardwell.kernels.conformance.attention import Scene, attend
from shardwell.kernels.conformance.trial import TOLERANCES, Trial
from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.cpu.target import Target, host_target
from shardwell.kernels.reference import ReferenceKernels
from shardwell.kernels.shapes import HeadLayout
from shardwell.kernels.weights import DenseWeight
from tests.support.batches import filled_cache, span_batch

pytestmark = pytest.mark.skipif(
    "+avx512bf16" not in host_target().features.split(","), reason="needs AVX-512 BF16"
)

CASES = attention.checks(tiny=True) | {
    name: check
    for name, check in matmul.checks(tiny=True).items()
    if any(word in name for word in ("dense", "GELU", "weighed", "by_head"))
}
AS_A_GPU = TOLERANCES[torch.bfloat16] / TOLERANCES[torch.float32]


@pytest.fixture(scope="module")
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "bfloat16_dot", True)  # also where they are not the faster way
        yield CpuKernels(torch.bfloat16, threads=2)


@pytest.mark.parametrize("name", CASES)
def test_conforms(kernels, name):
    CASES[name](Trial(kernels, AS_A_GPU))


@settings(max_examples=60)
@given(
    rows=st.integers(1, 20) | st.integers(190, 200),
    outputs=st.integers(1, 150),
    columns=st.integers(1, 300),
)
def test_linear_loses_only_the_rounding_of_its_inputs(kernels, rows, outputs, columns):
    trial = Trial(kernels)
    weight = (trial.normal(outputs, columns) * columns**-0.5).bfloat16().float()
    x, bias = trial.activations(rows, columns), trial.activations(outputs)
    matrix = kernels.pack(DenseWeight(weight))
    actual = kernels.linear(x, matrix, bias)
    torch.testing.assert_close(actual, x.bfloat16().float() @ weight.T + bias, atol=3e-5, rtol=1e-5)
    assert torch.equal(kernels.linear(x[-1:], matrix, bias), actual[-1:])
    assert torch.equal(kernels.embed(torch.arange(outputs).int(), matrix, 0), weight)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_linear_passes_a_fault_on_in_its_own_row(kernels, poison):
    x = torch.ones(34, 33)
    x.diagonal().fill_(poison)
    out = kernels.linear(x, kernels.pack(DenseWeight(torch.zeros(40, 33))))
    assert out[:33].isnan().all() and out[33].isfinite().all()


@pytest.mark.parametrize("head_dim", [2, 24, 64, 80, 128])
def test_attention_at_any_head_size(kernels, head_dim):
    trial, heads = Trial(kernels, AS_A_GPU), HeadLayout(9, 2, head_dim, 7, group_offset=2)
    attend(trial, Scene(heads, [(1, 257), (1, 1), (40, 530), (17, 17)], head_norm=True))
    attend(trial, Scene(heads, [(1, 2400)], window=2101, interleaved=True))


def test_attention_loses_less_than_the_cache_has_lost(kernels):
    heads, length = HeadLayout(2, 1, 64, 2), 700
    actual, cached, exact = (
        each.attention(*filled_cache(each, heads, length), span_batch(0, length), heads)
        for each in (kernels, ReferenceKernels(kernels.dtype), ReferenceKernels(torch.float32))
    )
    assert 0 < (actual - cached).norm() < (cached - exact).norm()


@pytest.mark.parametrize("window", [0, 700, 3])
def test_decoding_equals_prefilling_to_the_bit(kernels, window):
    heads, length, options = HeadLayout(6, 2, 24, 3), 2400, AttentionOptions(window)
    query, cache = filled_cache(kernels, heads, length)
    whole = kernels.attention(query, cache, span_batch(0, length), heads, options)
    spans = [(0, 1), (255, 256), (256, 257), (250, 263), (2047, 2048), (2398, 2399), (2001, 2300)]
    for begin, end in spans:
        part = kernels.attention(query[begin:end], cache, span_batch(begin, end), heads, options)
        assert torch.equal(part, whole[begin:end])


@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("position", range(296, 304))
def test_a_fault_in_the_cache_spoils_just_the_decodes_that_see_it(kernels, position, column):
    """Though a key that is not seen may share its pair with one that is."""
    heads, qkv = HeadLayout(1, 1, 16, 1), torch.ones(310, 48)
    qkv[position, column + 5] = torch.nan
    query, cache = filled_cache(kernels, heads, 310, qkv)
    batch, options = span_batch(300, 301), AttentionOptions(window=2)
    output = kernels.attention(query[300:301], cache, batch, heads, options)
    assert kernels.finite_rows(output).tolist() == [position not in (299, 300)]
