"""Mistakes that a card punishes, and single pieces of the GPU path. They run under the emulator."""

import gc
import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vgpu import device, lib

from shardwell.kernels.gpu import graphs
from shardwell.kernels.interface import CaptureError
from shardwell.parallel.rendezvous import StoreHost, form_group


def _capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, work()


def a_replay_reads_addresses_and_keeps_scalars():
    x, scale = torch.ones(4, device="cuda"), 2
    graph, y = _capture(lambda: x * scale)
    x, scale = x.fill_(5), 3
    graph.replay()
    assert y.tolist() == [10] * 4


def the_host_runs_ahead():
    x, go = torch.full((4,), 7.0, device="cuda"), threading.Event()
    device.submit("a slow kernel", go.wait)
    host = x.to("cpu", non_blocking=True)
    assert host.tolist() != [7] * 4
    go.set()
    torch.cuda.synchronize()
    assert host.tolist() == [7] * 4


def arguments_are_checked_by_torch():
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="not implemented"):
        x.long() @ x.long()


def memory_is_dirty_and_finite():
    assert torch.empty(4 << 20, device="cuda").isnan().all()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")


def freed_memory_poisons_the_context():
    x = torch.ones(8 << 20, device="cuda")
    graph, _ = _capture(x[:4].neg)
    del x
    torch.cuda.empty_cache()
    graph.replay()
    for later in torch.cuda.synchronize, lambda: torch.ones(1, device="cuda"):
        with pytest.raises(RuntimeError, match="illegal memory access"):
            later()
    lib.vgpu_poison(0)


def graphs_share_a_pool_but_never_a_dead_one():
    recorder, x = graphs.Recorder(), torch.ones(4, device="cuda")
    replays = [recorder.capture(x.neg), recorder.capture(x.exp)]
    pool = replays[0].graph.pool()
    assert replays[1].graph.pool() == pool
    x.fill_(3)
    assert replays[0]().tolist() == [-3] * 4
    assert recorder.capture(gc.isenabled)() is False
    replays.clear()
    assert recorder.capture(x.neg).graph.pool() != pool


def pieces_reuse_their_memory_and_die_together():
    recorder, x = graphs.Recorder(), torch.ones(4, 1 << 18, device="cuda")

    def add_tokens(batch, out, y):
        torch.add(y, len(y), out=out)

    def forward(batches):
        y = x
        for _ in range(16):
            recorder.mix(add_tokens, batches[1], out := torch.empty_like(y), y * 1)
            y = out * 1
        return y

    def batches(decodes, chunk):
        return [SimpleNamespace(num_decodes=decodes, chunks=((chunk, chunk),)) for _ in range(2)]

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    replay = recorder.capture_piecewise(forward, batches(0, 0))
    assert torch.cuda.memory_reserved() - before < 8 * x.nbytes  # and not two for each layer
    assert replay(batches(1, 2))[:3].unique().tolist() == [1 + 16 * 3]
    assert replay(batches(0, 4)).unique().tolist() == [1 + 16 * 4]
    del replay  # NCCL's abort would wait for any that is left
    assert not recorder._live


def a_step_keeps_its_pinned_memory_until_it_is_read():
    from shardwell.workers.runner.transfer import Transfers

    transfers, go = Transfers(torch.device("cuda")), threading.Event()
    device.submit("a slow kernel", go.wait)
    steps = []
    for value, size in (1, 10), (2, 1 << 19), (3, 10):  # the second outgrows its first buffer
        result = transfers.download(transfers.upload(torch.full((size,), value).numpy()))
        steps.append((result, transfers.end_step()))
    go.set()
    torch.cuda.synchronize()
    assert [result.unique().tolist() for result, _ in steps] == [[1], [2], [3]]
    transfers.recycle(steps[0][1])
    transfers.end_step()
    assert transfers.end_step() is steps[0][1]


def a_group_closes_promptly_after_a_network_error():
    """torch's watchdog would sleep a minute for each failed collective, and import its compiler."""
    with closing(StoreHost("127.0.0.1")) as store:
        options = {"timeout_s": 60, "cancelled": threading.Event(), "transport": "nccl"}
        group = form_group(store.endpoint, 0, 1, address="127.0.0.1", device="cuda", **options)
    go, fault = threading.Event(), Path(os.environ["VGPU_DIR"], f"network-{os.getpid()}")
    x = torch.ones(4, device="cuda")
    device.submit("a slow kernel", go.wait)
    for _ in range(2 * (2 * 80 + 2)):  # two steps of a 70B model
        group.all_reduce(x)
    fault.touch()
    while group._backend.get_error().name == "SUCCESS":  # until the watchdog has seen it
        time.sleep(0.05)
    time.sleep(0.5)
    go.set()
    group.close()
    fault.unlink()
    assert "shardwell-nccl-abort" not in [thread.name for thread in threading.enumerate()]
    assert "torch._inductor" not in sys.modules


def a_wait_in_a_capture_is_a_capture_error():
    x = torch.ones(4, device="cuda")
    with pytest.raises(CaptureError, match="not permitted when stream is capturing"):
        graphs.Recorder().capture(lambda: x.sum().item())
