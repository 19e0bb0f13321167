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
from shardwell.kernels.candidates import Candidate
from shardwell.kernels.conformance.attention import Scene, attend
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.gpu import Card, GpuKernels, attention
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
