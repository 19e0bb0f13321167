"""A runner's life cycle, its refusal of faulty steps, and the size of its cache."""

import math
import shutil

import pytest
import torch
from msgspec import structs
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.protocol import TokenFilter
from shardwell.core.errors import ConfigError
from shardwell.core.protocol import LAST_SAMPLED, NewRequest, Sampling, Step
from shardwell.kernels.reference import ReferenceKernels
from shardwell.parallel.group import GroupError, SoloGroup
from shardwell.workers.memory import GIB
from shardwell.workers.runner import Runner, StepError, host_memory, is_out_of_memory
from shardwell.workers.runner.dummy_run import DummyRun
from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import (
    assert_matches,
    hf_logits,
    hf_model,
    local_engine,
    prompt_of,
    request,
    runner_config,
)


class BucketedKernels(ReferenceKernels):
    """Pads like a GPU. As there, a replay sees only the tensors that it was captured with."""

    def __init__(self):
        super().__init__()
        self.passes = self.captures = 0

    def bucket(self, rows):
        return 4 if rows <= 4 else None

    def capture(self, run):
        self.captures += 1
        return run

    def embed(self, *arguments):
        self.passes += 1
        return super().embed(*arguments)


@pytest.fixture
def kernels():
    return BucketedKernels()


@pytest.fixture
def runner(kernels):
    config = runner_config(tiny_checkpoint(), max_model_len=40, max_num_batched_tokens=48)
    runner = Runner(config, 0, 1, lambda *_: None, kernels=kernels)
    runner.join(SoloGroup())
    runner.allocate_kv(8)
    return runner


def admit(slot=0, history=(), adapter=None, **sampling):
    return [NewRequest(slot, Sampling(**sampling), 3, list(history), adapter)]


FIRST = Step(0, [0], [0], [3], [5, 6, 7], admit(), [(0, 0, [1])])
FAULTS = {
    "token beyond the vocabulary": {"tokens": [5, 301, 7]},
    "negative token": {"tokens": [5, -2, 7]},
    "token beyond 64 bits": {"tokens": [5, 2**70, 7]},
    "LAST_SAMPLED inside a row": {"tokens": [5, LAST_SAMPLED, 7]},
    "LAST_SAMPLED before any draw": {"tokens": [LAST_SAMPLED, 6, 7]},
    "too few tokens": {"tokens": [5, 6]},
    "ragged columns": {"starts": [0, 0]},
    "empty row": {"counts": [0], "tokens": []},
    "over the budget": {"counts": [49], "tokens": [5] * 49},
    "negative start": {"starts": [-1]},
    "start that overflows": {"starts": [2**63 - 2]},
    "past max_model_len": {"starts": [38], "new_blocks": [(0, 0, [1, 2, 3])]},
    "past its blocks": {"starts": [14]},
    "empty slot": {"slots": [1]},
    "negative slot": {"slots": [-1]},
    "padding slot": {"slots": [8], "new_requests": admit(8)},
    "slot twice": {"slots": [0, 0], "starts": [0, 2], "counts": [2, 1]},
    "release out of range": {"released": [99]},
    "block beyond the cache": {"new_blocks": [(0, 0, [8])]},
    "padding block": {"new_blocks": [(0, 0, [0])]},
    "table overflow": {"new_blocks": [(0, 0, [1, 2, 3, 4])]},
    "cache group": {"new_blocks": [(0, 1, [1])]},
    "copy beyond the cache": {"saves": [(1, 8)]},
    "late masks from nowhere": {"late_masks": [0]},
    "unknown adapter": {"new_requests": admit(adapter="absent")},
    "bias id": {"new_requests": admit(logit_bias={301: 1.0})},
    "NaN temperature": {"new_requests": admit(temperature=math.nan)},
    "history id": {"new_requests": admit(history=[5, 6, 301], presence_penalty=1.0)},
    "target id": {"targets": {0: [6, 301]}},
    "too many targets": {"targets": {0: [6, 7, 8]}},
    "too many drafts": {"drafts": {0: 3}},
    "drafts with logprobs": {"drafts": {0: 1}, "new_requests": admit(logprobs=0)},
    "mask for no row": {"masks": {1: b"\xff"}},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_step_reaches_no_kernel(runner, kernels, fault):
    with pytest.raises(StepError):
        runner.launch(replace(FIRST, **FAULTS[fault]))
    assert kernels.passes == 0
    assert len(runner.launch(FIRST).result().tokens) == 1


def test_two_steps_in_flight_pass_the_token_on_the_device(runner):
    first, second = runner.launch(FIRST), runner.launch(Step(1, [0], [3], [1], [LAST_SAMPLED]))
    assert first.ready()
    [token] = first.result().tokens
    assert second.result() == runner.launch(Step(1, [0], [3], [1], [token])).result()


def test_a_chunk_that_draws_nothing_only_fills_the_last_layers_cache(runner, kernels, monkeypatch):
    whole = runner.launch(FIRST).result().tokens
    calls, attention = [], kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda *args: calls.append(1) or attention(*args))
    inner = Step(1, [1], [0], [2], [5, 6], admit(1), [(1, 0, [2])], unsampled=[0])
    runner.launch(inner).result()
    assert len(calls) == runner._config.spec.num_layers - 1
    assert runner.launch(Step(2, [1], [2], [1], [7])).result().tokens == whole


def test_a_step_may_only_release(runner):
    runner.launch(FIRST)
    assert runner.launch(Step(1, [], [], [], [], released=[0])).result().id == 1
    with pytest.raises(StepError, match="empty"):
        runner.launch(Step(2, [0], [3], [1], [5]))


def test_a_new_group_starts_with_empty_slots(runner):
    runner.launch(FIRST)
    runner.leave()
    with pytest.raises(GroupError):
        runner.launch(FIRST)
    runner.join(SoloGroup())
    with pytest.raises(StepError, match="empty"):
        runner.launch(Step(1, [0], [3], [1], [5]))


@pytest.mark.parametrize("eager", [False, True])
def test_padded_passes_and_warm_ups_harm_no_request(kernels, eager):
    config = runner_config(tiny_checkpoint(), enforce_eager=eager)
    requests = [request(prompt_of(n), 3 * n, logprobs=1) for n in range(1, 7)]
    with LocalEngine(config, kernels=kernels) as engine:
        completions = [engine.submit(asked) for asked in requests]
        while engine.step():
            engine.runner.warm_up()
    assert kernels.captures == (0 if eager else 1)
    for asked, completion in zip(requests, completions, strict=True):
        assert_matches(hf_model(tiny_checkpoint()), asked, completion)


def test_captures_go_with_the_cache_that_they_hold(runner, kernels):
    for blocks, captures in [(8, 1), (8, 1), (9, 2)]:
        runner.allocate_kv(blocks)
        runner.warm_up()
        assert kernels.captures == captures


@pytest.mark.parametrize(("length", "budget", "rows"), [(1, 1, 1), (40, 130, 8), (256, 8, 8)])
def test_a_gpus_rehearsal_fits_any_limits(length, budget, rows):
    limits = {"max_model_len": length, "max_num_batched_tokens": budget, "max_num_seqs": rows}
    config = runner_config(tiny_checkpoint(), **limits)
    steps = list(DummyRun(config, rows, rows, 5).varied())
    assert max(len(step.tokens) for step in steps) == budget
    assert all(ScheduledBatch(step).ends.max() <= length for step in steps)
    with LocalEngine(config) as engine:
        engine.runner._run_dummy_steps("testing", steps)


def test_non_finite_logits_are_caught_though_the_activations_are_finite(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][295, 0] = torch.inf
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for known, fails in [(None, True), (290, False)]:
        with local_engine(folder, num_token_ids=known) as engine:
            for temperature in (0, 1):
                [completion] = engine.generate([request([5, 6], temperature=temperature)])
                assert bool(completion.failure) == fails


def test_an_id_that_an_adapter_added_is_drawn_only_for_its_requests():
    folder, prompt = tiny_checkpoint(), [5, 6]
    best = int(hf_logits(hf_model(folder), prompt)[-1].argmax())
    own = {"added_token_ids": (best, 299)}
    with local_engine(folder, num_token_ids=295, unused_token_ids=(best,)) as engine:
        [greedy] = engine.generate([request(prompt, 1, **own)])
        base, scored, lured = engine.generate(
            [
                request(prompt, 1, logprobs=1),
                request(prompt, 1, logprobs=1, **own),
                request(prompt, 1, logit_bias={298: 100, 299: 90}, **own),
            ]
        )
        filtered = structs.replace(request(prompt, 1, **own), token_filter=TokenFilter((299,)))
        [masked] = engine.generate([filtered])
    assert greedy.tokens == scored.tokens == scored.logprobs[0].top_ids == [best]
    assert base.tokens == base.logprobs[0].top_ids != [best]
    assert lured.tokens == masked.tokens == [299]


def test_kv_cache_memory_bytes_sets_the_size():
    block = 16 * 2 * 2 * 32 * 4  # tokens, layers, K and V, features, bytes
    with local_engine(tiny_checkpoint(), kv_cache_memory_bytes=10 * block + 1) as engine:
        assert engine.scheduler.config.num_blocks == 10
    with pytest.raises(ConfigError, match="kv_cache_memory_bytes"):
        local_engine(tiny_checkpoint(), kv_cache_memory_bytes=block)


@pytest.mark.parametrize(
    ("seqs", "ranks", "available", "expected"),
    [(2, 1, 64, 200), (256, 1, 64, 4096), (256, 2, 64, 2048), (256, 1, 4, 1024), (256, 1, 0, 100)],
)
def test_a_cpus_default_cache(seqs, ranks, available, expected):
    config = runner_config(tiny_checkpoint(), max_model_len=1600, max_num_seqs=seqs)
    assert host_memory.cpu_blocks(config, 1 << 20, ranks, available * GIB) == expected + 1


def test_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(refused.value)
    assert is_out_of_memory(torch.OutOfMemoryError("CUDA"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
