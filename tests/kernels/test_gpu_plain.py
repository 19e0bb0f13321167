"""The plain-torch stand-ins for the GPU kernels, and the cases of a worker's kernel check."""

from dataclasses import fields, is_dataclass
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from shardwell.kernels.arguments import Batch
from shardwell.kernels.cache import KvCache
from shardwell.kernels.conformance import cases
from shardwell.kernels.conformance.model import model_checks
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.gpu import REPLACES, Card, GpuKernels, plain
from shardwell.kernels.interface import Kernels
from shardwell.workers.kernel_check.shapes import model_shapes
from shardwell.workers.runner import Runner
from tests.support.checkpoints import FAMILIES, tiny_checkpoint
from tests.support.engines import runner_config
from tests.support.quantized import tiny_quantized
from tests.support.ranks import Ranks, prompt


def plain_kernels(dtype=torch.bfloat16, capability=80):
    kernels = GpuKernels(dtype, "cpu", Card(capability, 2, 163 * 1024))
    kernels.fall_back(REPLACES)
    return kernels


@pytest.mark.parametrize(
    ("dtype", "capability", "elements"),
    [(torch.bfloat16, 90, 1 << 22), (torch.float16, 80, 2000), (torch.float32, 80, 2000)],
)
@pytest.mark.parametrize("name", cases(tiny=True))
def test_they_match_the_reference_in_slices_of_any_size(
    monkeypatch, name, dtype, capability, elements
):
    monkeypatch.setattr(plain, "SLICE_ELEMENTS", elements)
    cases(tiny=True)[name](plain_kernels(dtype, capability))


def test_every_kernel_has_one():
    replaced = {method for methods in REPLACES.values() for method in methods}
    storage = {"pack", "pack_experts"}
    assert Kernels.__abstractmethods__ - replaced == storage


def test_only_those_that_wait_for_the_device_end_graphs():
    ending = "attention", "gated_delta", "mamba", "experts", "graphs"
    for name in *REPLACES, "graphs":
        kernels = GpuKernels(torch.float16, "cpu")
        kernels.fall_back([name])
        assert kernels.capturable == (name not in ending)


def signature(value):
    """An argument, less what changes from call to call and so chooses no variant of a kernel."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, KvCache):
        return value.dtype
    if isinstance(value, Batch):
        return None
    if is_dataclass(value):
        return tuple(signature(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple):  # of experts' biases, the second of which only rank 0 has
        return signature(value[0])
    return bool(value) if isinstance(value, float) else value


def recording(calls):
    """Plain kernels that add their calls to that set, but for those that are torch's anyway."""
    kernels = plain_kernels()

    def record(name, method, *args):
        calls.add((name, *map(signature, args[:1] if name in ("embed", "scaled_add") else args)))
        return method(*args)

    for name in {name for key, names in REPLACES.items() if key != "linear" for name in names}:
        setattr(kernels, name, partial(record, name, getattr(kernels, name)))
    return kernels


def checks_of(config, rank, size):
    return list(model_checks(model_shapes(config, config.spec.shards(size)[rank])))


@pytest.mark.parametrize(
    ("family", "cache"),
    [(family, "auto") for family in FAMILIES]
    + [(family, "fp8") for family in ("deepseek_v3", "gemma4_text", "nemotron_h")],
)
def test_a_models_check_makes_every_call_that_its_pass_makes_and_passes(family, cache):
    made, checked = [set(), set(), set()], set()
    back_ends = map(recording, made)
    limits = {"max_model_len": 48, "max_num_batched_tokens": 44, "kv_cache_dtype": cache}
    ranks = Ranks(tiny_checkpoint(family), 3, lambda: next(back_ends), **limits)
    ranks.logprobs(prompt(3))
    for _, check in checks_of(ranks.config, 1, 3):
        check(Trial(recording(checked)))
    assert len(made[1]) >= 5 and not made[1] - checked


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gpt_oss", "nemotron_h", "olmo3"])
@pytest.mark.parametrize(("length", "budget"), [(2, 1), (256, 128)])
def test_a_sound_back_end_passes_a_check_at_any_limits(family, length, budget):
    limits = {"max_model_len": length, "max_num_batched_tokens": budget}
    for _, check in checks_of(runner_config(tiny_checkpoint(family), **limits), 1, 3):
        check(Trial(plain_kernels()))


def test_every_kernel_is_checked_for_some_model():
    folders = tiny_checkpoint("qwen3_next"), tiny_checkpoint("nemotron_h")
    configs = map(runner_config, (*folders, tiny_quantized("gptq").folder))
    assert {name for config in configs for name, _ in checks_of(config, 0, 1)} == REPLACES.keys()


@pytest.mark.parametrize(("method", "ranks"), [("gptq", 1), ("gptq", 3), ("fp8", 2)])
def test_the_check_has_the_shapes_that_the_loader_packs(method, ranks):
    config, kernels, packed = runner_config(tiny_quantized(method).folder), plain_kernels(), set()
    pack = kernels.pack

    def noting(weight):
        if hasattr(weight, "codes"):
            packed.add((*weight.codes.shape, weight.group_size))
        return pack(weight)

    kernels.pack = noting
    Runner(config, ranks - 1, ranks, lambda *_: None, kernels=kernels)
    matrices = model_shapes(config, config.spec.shards(ranks)[-1]).matrices
    assert {(each.outputs, each.columns, each.layout.group_size) for each in matrices} == packed
