"""Each layout, experts and LoRA through the Numba and Triton kernels, as whole models."""

from functools import partial

import pytest
import torch

from shardwell.kernels.cpu import CpuKernels
from shardwell.workers.checkpoint.source import locate_adapter
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gpu_process import triton_process
from tests.support.quantized import tiny_quantized
from tests.support.ranks import Ranks, assert_same_logprobs, prompt

#: A family, its format, that format's options, and whether to add an adapter.
CASES = {
    "gptq act-order with LoRA": ("qwen2", "gptq", {"act_order": True}, True),
    "act-order experts": ("qwen3_moe", "gptq", {"act_order": True, "group_size": 64}, False),
    "fp8 with LoRA": ("phi3", "fp8", {"group_size": 48}, True),
    "w8a16": ("glm4", "compressed-tensors", {"bits": 8, "group_size": -1}, False),
    "dense experts": ("mixtral", None, {}, False),
    "awq": ("mistral", "awq", {}, False),
    "fp8 experts": ("mixtral", "fp8", {}, False),
    "int8 while loading": ("llama", "int8", {}, True),
}


def materials(case, **overrides):
    family, method, options, adapted = CASES[case]
    base = tiny_checkpoint(family, **overrides)
    folder = base if method in (None, "int8") else tiny_quantized(method, base, **options).folder
    return folder, "int8" if method == "int8" else None, tiny_adapter(base) if adapted else None


def check(kernels, size, folder, quantization, adapter):
    def logprobs(*back_end):
        ranks = Ranks(folder, size, *back_end, quantization=quantization)
        if adapter:
            ranks.set_adapters([locate_adapter("a", str(adapter), ranks.config.spec)])
        return ranks.logprobs(prompt(14), prompt(2, seed=1), adapter_ids=[0 if adapter else -1, -1])

    assert_same_logprobs(logprobs(kernels), logprobs())


def check_in_the_interpreter(*arguments):
    from shardwell.kernels.gpu import GpuKernels

    check(partial(GpuKernels, torch.float32, "cpu"), 2, *arguments)


@pytest.fixture(scope="module")
def call():
    pytest.importorskip("triton")
    with triton_process("tests.workers.models.test_back_ends", interpret=True) as call:
        yield call


@pytest.mark.parametrize("case", CASES)
def test_numba(case):
    for size in (1, 2, 3):
        check(partial(CpuKernels, torch.float32), size, *materials(case))


@pytest.mark.parametrize("case", list(CASES)[:5])
def test_triton(call, case):
    call("check_in_the_interpreter", *materials(case, num_hidden_layers=1))


@pytest.mark.parametrize("method", ["gptq", "fp8"])
@pytest.mark.parametrize("act_order", [False, True])
def test_the_memory_estimate_is_what_gets_packed(method, act_order):
    class Counting(CpuKernels):
        packed = 0

        def pack(self, weight):
            matrix = super().pack(weight)
            self.packed += matrix.data.nbytes
            return matrix

    base = tiny_checkpoint(hidden_size=384, head_dim=64, intermediate_size=640, vocab_size=128)
    folder = tiny_quantized(method, base, group_size=128, act_order=act_order).folder
    ranks = Ranks(folder, 2, partial(Counting, torch.float32))
    for model in ranks.models:
        estimate = ranks.config.spec.weight_bytes(model.shard, "float32")
        assert estimate == pytest.approx(model.kernels.packed, rel=0.03)
