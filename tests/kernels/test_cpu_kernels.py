"""The CPU kernels against the reference, and the promises that they make beyond it."""

import gc
import pickle
import weakref
from dataclasses import replace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwell.kernels.arguments import AttentionOptions, SamplingRows
from shardwell.kernels.conformance import cases
from shardwell.kernels.conformance.attention import Scene, attend
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.cpu import CpuKernels, units
from shardwell.kernels.cpu.library import load
from shardwell.kernels.cpu.target import FORMATS, Target, host_target
from shardwell.kernels.reference import ReferenceKernels
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout, Routing
from shardwell.kernels.weights import DenseWeight, Fp4Weight, Fp8Weight, IntWeight
from tests.support.batches import filled_cache, span_batch
from tests.support.integer_matmul import INTEGER_CASES, INTEGER_CHECKS, conform, rounded_linear

CASES = cases(tiny=True)
DTYPES = ["bfloat16", "float16", "float32"]
TYPED = [name for name in CASES if any(word in name for word in ("embed", "dense", "attention"))]
KINDS = ["dense", "int4", "int8", "fp4", "fp8"]


def usable(name):
    has_it = host_target().byte_dot or not FORMATS[name].integer
    return has_it and name not in ("e4m3", "bfloat16_pairs")


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """All at once, which on a cold cache uses every core. bfloat16's dots are tested apart."""
    target = host_target()
    load(
        *units.common_units(target),
        units.routing_unit(target),
        units.recurrent_unit(target),
        *(units.matrix_unit(target, name) for name in FORMATS if usable(name)),
        *(units.attention_unit(target, name) for name in (*DTYPES, "e4m3")),
        *(units.latent_unit(target, name) for name in (*DTYPES, "e4m3")),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "bfloat16_dot", False)
        yield


@pytest.fixture(scope="module")
def kernels(compiled):
    return CpuKernels(torch.bfloat16, threads=2)


@pytest.mark.parametrize("name", CASES)
def test_conforms(kernels, name):
    conform(kernels, name)


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_float32_rounds_no_activations(name):
    CASES[name](CpuKernels(torch.float32, threads=2))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", TYPED)
def test_conforms_in_other_types(name, dtype):
    CASES[name](CpuKernels(getattr(torch, dtype)))


@settings(max_examples=120)
@given(
    kind=st.sampled_from(KINDS),
    rows=st.integers(1, 14) | st.integers(190, 200),
    outputs=st.integers(1, 150),
    columns=st.integers(1, 300),
    group=st.sampled_from([16, 32, 48, 64, 160]),
    shuffled=st.booleans(),
    exact=st.booleans(),
)
def test_linear_of_any_shape(kernels, kind, rows, outputs, columns, group, shuffled, exact):
    kernels = CpuKernels(torch.float32) if exact else kernels
    trial = Trial(kernels)
    columns += 0 if kind == "dense" else -columns % group
    weight = Layout(kind, group, shuffled).draw(trial, outputs, columns)
    x, bias = trial.activations(rows, columns), trial.activations(outputs)
    matrix = kernels.pack(weight)
    if FORMATS[matrix.format].integer:
        expected = rounded_linear(x, weight) + bias
    else:
        expected = trial.reference.linear(x, trial.reference.pack(weight), bias)
    actual = kernels.linear(x, matrix, bias)
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_does_not_depend_on_its_batch(kernels, kind):
    trial = Trial(kernels)
    matrix = kernels.pack(Layout(kind, 32).draw(trial, 200, 1056))
    x = trial.activations(300, 1056)
    together = kernels.linear(x, matrix)
    for rows in range(2 if matrix.format == "int4" else 1, 14):
        assert torch.equal(kernels.linear(x[40 : 40 + rows], matrix), together[40 : 40 + rows])


@pytest.mark.parametrize("name", INTEGER_CHECKS)
def test_integer_dot_products(kernels, name):
    if not host_target().byte_dot:
        pytest.skip("this processor multiplies floats")
    INTEGER_CHECKS[name](kernels)


def test_a_packed_matrix_survives_pickling(kernels):
    trial = Trial(kernels)
    matrix, x = kernels.pack(Layout("int8", 32).draw(trial, 40, 64)), trial.activations(3, 64)
    copy = pickle.loads(pickle.dumps(replace(matrix, data=matrix.data.clone())))
    assert torch.equal(kernels.linear(x, copy), kernels.linear(x, matrix))


@pytest.mark.parametrize("group", [32, 64])
def test_int4_stays_packed(kernels, group):
    weight = Layout("int4", group).draw(Trial(kernels), 960, 576)
    assert kernels.pack(weight).nbytes < 0.35 * 2 * 960 * 576


def test_every_fp8_code_is_read_exactly(kernels):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    weight = Fp8Weight(codes, torch.ones(256, 1), 16)
    actual = kernels.linear(torch.eye(16)[:1], kernels.pack(weight))[0]
    torch.testing.assert_close(actual, weight.dequantize()[:, 0], atol=0, rtol=0, equal_nan=True)


def test_every_fp4_code_is_read_exactly_under_every_scale(kernels):
    codes, scales = torch.arange(16).byte().repeat(127, 1), torch.arange(127).byte()[:, None]
    matrix = kernels.pack(Fp4Weight(codes, scales, torch.full((127,), 0.25), 16))
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = scales.view(torch.float8_e4m3fn).float() * torch.cat([numbers, -numbers]) / 4
    assert torch.equal(kernels.linear(torch.eye(16), matrix).T, expected)


def test_pack_takes_any_view_and_keeps_none(kernels):
    whole = torch.randn(40, 90).bfloat16()
    for view in whole[3:, 5:70], whole.T, whole[:, ::2], whole.double():
        matrix = kernels.pack(DenseWeight(view))
        rows = kernels.embed(torch.arange(len(view)).int(), matrix, 0)
        assert torch.equal(rows, view.float())
    storage = weakref.ref(whole.untyped_storage())
    del whole, view
    gc.collect()
    assert storage() is None


def test_captured_experts_of_which_only_some_reorder():
    trial = Trial(kernels := CpuKernels(torch.float32, threads=2))
    gate_up, down = (
        [Layout("int4", 16, shuffled).draw(trial, *shape) for shuffled in (True, False, True)]
        for shape in ((64, 48), (48, 32))
    )
    x, scores = trial.activations(500, 48), torch.zeros(500, 3)

    def captured(k):
        matrices = k.pack_experts(gate_up), k.pack_experts(down)
        return k.capture(lambda: k.experts(x, *k.route(scores, Routing(2)), *matrices))

    actual, expected = captured(kernels), captured(trial.reference)
    for favour in 0, 100:  # even shares, then an idle expert and two full ones
        scores.copy_(trial.activations(500, 3))[:, 0] -= favour
        trial.close(actual(), expected())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_dim", [2, 8, 16, 24, 64, 80, 96, 128])
def test_attention_at_any_head_size(dtype, head_dim):
    trial = Trial(CpuKernels(getattr(torch, dtype), threads=2))
    heads = HeadLayout(9, 2, head_dim, 7, group_offset=2)
    attend(trial, Scene(heads, [(1, 257), (1, 1), (40, 530), (17, 17)], head_norm=True))
    attend(trial, Scene(heads, [(1, 2400)], window=2100, interleaved=True))


@settings(max_examples=40)
@given(
    group=st.integers(1, 8) | st.just(100),
    offset=st.integers(0, 7),
    count=st.integers(1, 16) | st.just(100),
    window=st.sampled_from([0, 1, 5, 16, 300]),
    spans=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 600)), min_size=1, max_size=3),
    extras=st.sets(st.sampled_from(["chunked", "sinks", "soft_cap", "fp8", "shared_pages"])),
)
def test_attention_of_any_layout(group, offset, count, window, spans, extras):
    offset %= group
    heads = HeadLayout(count, (count + offset - 1) // group + 1, 8, group, offset)
    sequences = sorted((new, new + past) for new, past in spans)
    scene = Scene(heads, sequences, window, **dict.fromkeys(extras, True))
    attend(Trial(CpuKernels(torch.float32, threads=3)), scene)


@settings(max_examples=25)
@given(
    count=st.integers(1, 40),
    rank=st.integers(1, 70),
    pairs=st.integers(1, 20),
    spans=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 99)), min_size=1, max_size=3),
    fp8=st.booleans(),
)
def test_latent_attention_of_any_layout(count, rank, pairs, spans, fp8):
    heads = HeadLayout(count, 1, rank + 2 * pairs, count, latent=rank)
    sequences = sorted((new, new + past) for new, past in spans)
    scene = Scene(heads, sequences, query_dim=2 * pairs + 5, fp8=fp8)
    attend(Trial(CpuKernels(torch.float32, threads=3)), scene)


@pytest.mark.parametrize("window", [0, 700])
def test_decoding_equals_prefilling_to_the_bit(kernels, window):
    heads, length = HeadLayout(6, 2, 24, 3), 2400
    query, cache = filled_cache(kernels, heads, length)
    options = AttentionOptions(window)
    whole = kernels.attention(query, cache, span_batch(0, length), heads, options)
    spans = [(0, 1), (255, 256), (256, 257), (250, 263), (2047, 2048), (2399, 2400), (2001, 2300)]
    for begin, end in spans:
        part = kernels.attention(query[begin:end], cache, span_batch(begin, end), heads, options)
        assert torch.equal(part, whole[begin:end])


def test_scores_under_large_biases_lose_less_than_the_cache_has_lost(kernels):
    """As in Qwen2's first layer, a few features of each key and query dwarf the others."""
    heads, length = HeadLayout(1, 1, 128, 1), 200
    qkv = torch.randn(length, 3 * 128, generator=torch.Generator().manual_seed(0))
    qkv[:, [3, 70]] += 70
    qkv[:, [128 + 62, 128 + 127]] += 550
    actual, cached, exact = (
        each.attention(*filled_cache(each, heads, length, qkv), span_batch(0, length), heads)
        for each in (kernels, ReferenceKernels(kernels.dtype), ReferenceKernels(torch.float32))
    )
    assert (actual - cached).norm() < (cached - exact).norm() / 2


def test_attention_at_the_end_of_a_very_long_context(kernels):
    heads, length = HeadLayout(2, 1, 16, 2), 131_072
    results = []
    for back_end in kernels, ReferenceKernels(kernels.dtype):
        query, cache = filled_cache(back_end, heads, length)
        batch = span_batch(length - 5, length)
        results.append(back_end.attention(4 * query[-5:], cache, batch, heads))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 16, 32], ids=["query", "key", "value"])
def test_attention_passes_a_fault_on(kernels, poison, column):
    heads, qkv = HeadLayout(1, 1, 16, 1), torch.ones(600, 48)
    qkv[-1 if column == 0 else 300, column + 5] = poison
    query, cache = filled_cache(kernels, heads, 600, qkv)
    output = kernels.attention(query[-1:], cache, span_batch(599, 600), heads)
    assert kernels.finite_rows(output).tolist() == [0]


def test_a_cache_takes_memory_only_where_it_is_used(kernels):
    """This one has over 2**32 elements, and its last blocks work."""
    before = psutil.Process().memory_info().rss
    scene = Scene(HeadLayout(2, 1, 16, 2), [(1, 40), (20, 20)])
    attend(Trial(kernels), replace(scene, first_block=2**32 // (2 * BLOCK_SIZE * 16)))
    cache = kernels.allocate_cache(2**21, scene.heads)
    assert cache.pages.nbytes == 2**31
    assert psutil.Process().memory_info().rss - before < 2**26


def test_silu_at_the_extremes(kernels):
    gate = torch.tensor([[-3e38, -2e4, -89.0, -87.0, -1e-40, 0.0, 1.0, 89.0, 2e4, torch.nan]])
    gate_up = torch.cat([gate, torch.ones_like(gate)], 1)
    expected = ReferenceKernels().act_and_mul(gate_up)
    actual = kernels.act_and_mul(gate_up)
    torch.testing.assert_close(actual, expected, atol=1e-30, rtol=1e-6, equal_nan=True)


@settings(max_examples=100)
@given(
    width=st.integers(1, 3000),
    spread=st.sampled_from([0.0, 0.01, 3.0, 200.0]),
    coarse=st.booleans(),
    temperature=st.sampled_from([0.0, 1e-30, 0.3, 1.0, 100.0]),
    top_k=st.sampled_from([0, 1, 2, 40, 10**9]),
    top_p=st.sampled_from([0.0, 1e-6, 0.37, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_sample_draws_what_the_reference_draws(
    kernels, width, spread, coarse, temperature, top_k, top_p, min_p
):
    trial = Trial(kernels)
    logits = (trial.normal(8, width + 3) * spread)[:, :width]  # rows that lie apart
    if coarse:
        logits.round_()
    values = (torch.full((8,), value) for value in (temperature, top_p, min_p))
    keys = trial.integers(2**62, 8, dtype=torch.int64) * 4
    rows = SamplingRows(next(values), torch.full((8,), top_k).int(), *values, keys)
    trial.equal(kernels.sample(logits, rows), trial.reference.sample(logits, rows))


def test_misuse_is_named(kernels):
    matrix = kernels.pack(DenseWeight(torch.ones(4, 8)))
    with pytest.raises(ValueError, match="takes 8 inputs, not 9"):
        kernels.linear(torch.ones(1, 9), matrix)
    with pytest.raises(TypeError, match="contiguous float32"):
        kernels.linear(torch.ones(8, 2).T, matrix)
    with pytest.raises(TypeError, match="contiguous int32"):
        kernels.embed(torch.zeros(1, dtype=torch.int64), matrix, 0)
    with pytest.raises(TypeError, match="contiguous"):
        kernels.finite_rows(torch.ones(8, 2).T)
    with pytest.raises(ValueError, match="share one format"):
        codes, one = torch.zeros(4, 16, dtype=torch.uint8), torch.ones(4, 1)
        kernels.pack_experts([DenseWeight(codes.float()), IntWeight(codes, one, one, 4, 16)])
    with pytest.raises(MemoryError, match="refused"):
        kernels.allocate_cache(2**50, HeadLayout(1, 1, 16, 1))
    with pytest.raises(ValueError, match="not float64"):
        CpuKernels(torch.float64)
    with pytest.raises(ValueError, match="at least one thread"):
        CpuKernels(torch.bfloat16, threads=0)
