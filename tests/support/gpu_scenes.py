"""Parts of a worker by themselves. They run under the emulator."""

import gc
import json
import os
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pynvml
import pytest
import torch

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.gpu_check.sections.engine import _forbid_sync
from shardwell.core.errors import ConfigError
from shardwell.workers.channel import StepChannel
from shardwell.workers.kernel_check import KernelCheck, check
from tests.support.engines import local_engine, prompt_of, request


def failed_kernels(config):
    check.TIMEOUT_S = 8
    return KernelCheck(config, 0, 1).run(lambda *_: None)


def _neighbour_takes(size):
    with open(Path(os.environ["VGPU_DIR"], "ledger"), "r+b") as ledger:
        ledger.seek(-pynvml.ROW.size, os.SEEK_END)
        ledger.write(pynvml.ROW.pack(os.getppid(), 0, size, 0))


def serves_while_a_neighbour_fills_the_card(config):
    """In a container, from the moment that the cache is allocated."""
    pynvml.nvmlDeviceGetComputeRunningProcesses = lambda card: []

    def progress(stage, *_):
        if stage == "warming up":
            _neighbour_takes(2 << 30)

    with LocalEngine(replace(config, gpu_memory_utilization=0.5), progress=progress) as engine:
        _neighbour_takes((2 << 30) + torch.cuda.mem_get_info()[0] - (16 << 20))
        [completion] = engine.generate([request(prompt_of(200), 2)])
    return completion.finish_reason


def cache_sizes(config, hidden_pids):
    """In bytes, alone and beside a neighbour with half of the card; and a refusal."""
    if hidden_pids:
        pynvml.nvmlDeviceGetComputeRunningProcesses = lambda card: []

    def size(config):
        gc.collect()
        torch.cuda.empty_cache()
        with LocalEngine(config) as engine:
            per_token = config.spec.kv_bytes_per_token(config.spec.shards(1)[0], config.dtype)
            return 16 * engine.scheduler.config.num_blocks * per_token

    alone = size(config)
    (card,) = json.loads(Path(os.environ["FAKE_NVML"]).read_text())
    _neighbour_takes(card["total"] // 2)
    beside = size(config)
    with pytest.raises(ConfigError) as refusal:
        size(replace(config, gpu_memory_utilization=0.09))
    return alone, beside, str(refusal.value)


def blocks_and_peaks(config, world_size, alone, crowd, sampling):
    """The cache's size and the most that each rank held, after prompts of these lengths."""
    rounds = [[request(prompt_of(length), 2)] for length in alone]
    rounds.append([request(prompt_of(length), 2, **sampling) for length in crowd])
    with LocalEngine(config, world_size) as engine:
        for requests in rounds:
            assert all(len(each.tokens) == 2 for each in engine.generate(requests))
        ledger = pynvml.read_ledger(Path(os.environ["VGPU_DIR"]))
        pids = (engine.executor.workers[rank].identity.pid for rank in range(world_size))
        peaks = [max(row.peak for row in ledger if row.pid == pid) for pid in pids]
        return engine.scheduler.config.num_blocks, peaks


class _Alternating:
    """A grammar of even and odd ids in turn, so that each mask needs the token before it."""

    error, _odd = None, False

    def mask(self):
        return (b"\xaa" if self._odd else b"\x55") * 32

    def advance(self, token):
        self._odd = token % 2 == 0
        return False


def steps_held_until_the_next_is_queued(folder, steps):
    """The tokens under a grammar, and whether each step was released and did not time out.

    The device starts no step until the host has queued all of it, and the next one's pass too.
    """
    from vgpu import device

    patience_s, gates, released = 20, [], []
    limits = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 2}
    with local_engine(folder, device="cuda", kv_cache_memory_bytes=1 << 20, **limits) as engine:
        _forbid_sync(runner := engine.runner)
        launch = runner.launch

        def held(step, late_masks):
            def after_the_pass():
                gates[-2].set()
                return late_masks()

            gates.append(gate := threading.Event())
            device.submit("a gate", lambda: released.append(gate.wait(patience_s)))
            pending = launch(step, after_the_pass)
            if len(gates) == steps:
                gate.set()
            return pending

        def has_step(channel):  # a busy machine's driver may take more than the usual moment
            return len(gates) < steps and bool(channel._readable.poll(1000 * patience_s))

        runner.launch = held
        with mock.patch.object(StepChannel, "_has_step", has_step):
            completion = engine.submit(request(prompt_of(2), steps), _Alternating())
            engine.generate()
    return completion.tokens, released
