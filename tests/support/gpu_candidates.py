"""The candidates and the quantised matmuls on an emulated H100. They run under the emulator."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from vgpu import device

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.gpu_check.rig import Rig
from shardwell.cluster.gpu_check.sections import candidates
from shardwell.kernels import conformance
from shardwell.kernels.candidates import Candidate
from shardwell.kernels.conformance import matmul
from shardwell.kernels.conformance.attention import Scene, attend
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.gpu import Card, GpuKernels, attention, cudnn
from shardwell.kernels.shapes import HeadLayout
from tests.support.engines import prompt_of, request


@contextmanager
def _counting():
    torch.cuda.synchronize()
    before, counts = device.counts.copy(), Counter()
    yield counts
    torch.cuda.synchronize()
    counts.update(device.counts - before)


def check_case(name):
    """One of the GPU check's. Returns what ran, and the findings."""
    with _counting() as counts:
        findings = list(candidates.cases(Rig(True, Path()))[name]() or ())
    return counts, [finding.name for finding in findings]


def conform_until_off_by(name, factor):
    check, kernels = conformance.cases(tiny=True)[name], GpuKernels(torch.bfloat16)
    check(kernels)
    experts = kernels.experts

    def wrong(x, ids, weights, *rest):  # except in reading out neurons, which has weights of 0
        return experts(x, ids, weights * (factor if weights.all() else 1), *rest)

    kernels.experts = wrong
    with pytest.raises(AssertionError, match="differ"):
        check(kernels)


def conform_wide_fp8_experts(weigh_inputs):
    trial, layout = Trial(GpuKernels(torch.bfloat16)), matmul.Layout("fp8")
    matmul.experts(trial, layout, [2], 3, 64, 96, biased=True, weigh_inputs=weigh_inputs)


def wrong_numbers_end_a_contest():
    defects = {"aten::_scaled_mm_v2": "wrong"}
    with mock.patch.dict(device._DEFECTS, defects), pytest.raises(AssertionError, match="differ"):
        check_case("scaled_mm: times by row")


def lengths_that_cudnn_meets(*lengths):
    card = replace(Card.of(torch.device("cuda")), preferred=frozenset([Candidate("cudnn")]))
    scene = Scene(HeadLayout(2, 1, 16, 2), [(1, 3), *zip(lengths, lengths, strict=True)], scale=0.4)
    library = torch.nn.functional.scaled_dot_product_attention
    with (
        mock.patch.object(attention, "FLASH_TOKENS", 16),
        mock.patch.object(attention.F, "scaled_dot_product_attention", wraps=library) as spy,
        _counting() as counts,
    ):
        attend(Trial(GpuKernels(torch.bfloat16, card=card)), scene)
    assert counts["aten::_scaled_dot_product_cudnn_attention"] == len(lengths)
    return [call.args[0].shape[2] for call in spy.call_args_list if call.args[0].is_cuda]


def spans_of_later_chunks(*chunks):
    """The (queries, keys) that cuDNN meets, and the keys that are left to FlashAttention."""
    preferred = frozenset([Candidate("cudnn_context")])
    card = replace(Card.of(torch.device("cuda")), preferred=preferred)
    scene = Scene(HeadLayout(4, 2, 16, 2), [(1, 3), *chunks], scale=0.9)
    with (
        mock.patch.object(cudnn, "SHORTEST_SPAN", 16),
        mock.patch.object(cudnn, "cudnn_attention", wraps=cudnn.cudnn_attention) as planned,
        mock.patch.object(cudnn, "flash_attention", wraps=cudnn.flash_attention) as rest,
    ):
        attend(Trial(GpuKernels(torch.bfloat16, card=card)), scene)
    pairs = [tuple(x.shape[2] for x in call.args[:2]) for call in planned.call_args_list]
    return pairs, [call.args[1].shape[2] for call in rest.call_args_list]


def launches_of_prompts(config, lengths, winners):
    """What each prompt's one step launches: with no candidate, and then with these."""
    kernels, found = GpuKernels(torch.bfloat16), []
    with LocalEngine(config, kernels=kernels) as engine:
        for preferred in [], winners:
            kernels.prefer(preferred)
            for length in lengths:
                engine.scheduler.pool.uncache_all()
                with _counting() as counts:
                    engine.generate([request(prompt_of(length), 1)])
                found.append(counts)
    return found[: len(lengths)], found[len(lengths) :]
