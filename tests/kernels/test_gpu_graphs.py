"""Buckets, and the rules of capture against a stand-in for ``torch.cuda``."""

import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from shardwell.kernels.gpu import GpuKernels, graphs


class Graph:
    def __init__(self):
        self.replays = 0

    def pool(self):
        return self.memory

    def replay(self):
        self.replays += 1


@pytest.fixture
def recorder(monkeypatch):
    @contextmanager
    def recording(graph, pool, stream, capture_error_mode):
        assert capture_error_mode == "thread_local"
        graph.memory = pool or object()
        yield

    cuda = mock.MagicMock(CUDAGraph=Graph, graph=recording)
    cuda.stream.return_value.__exit__.return_value = False
    monkeypatch.setattr(graphs, "torch", mock.Mock(cuda=cuda))
    return graphs.Recorder()


def test_buckets_are_few_and_waste_little():
    kernels = GpuKernels(torch.float16, "cpu")
    sizes = {rows: kernels.bucket(rows) for rows in range(1, graphs.LARGEST_BUCKET + 1)}
    assert all(rows <= size < rows + max(rows // 2, 8) for rows, size in sizes.items())
    assert all(sizes[size] == size for size in sizes.values())
    assert len(set(sizes.values())) < 32
    assert kernels.bucket(graphs.LARGEST_BUCKET + 1) is None


def test_without_a_card_a_pass_runs_as_it_is():
    run = mock.Mock()
    assert GpuKernels(torch.float16, "cpu").capture(run) is run


def test_a_replay_returns_the_captured_output_after_one_rehearsal(recorder):
    run = mock.Mock(side_effect=["rehearsed", "captured"])
    replay = recorder.capture(run)
    assert [replay(), replay()] == ["captured", "captured"]
    assert replay.graph.replays == 2


def test_graphs_share_a_pool_but_never_a_dead_one(recorder):
    replays = [recorder.capture(list), recorder.capture(list)]
    pool = replays[0].graph.pool()
    assert replays[1].graph.pool() is pool
    replays.clear()
    assert recorder.capture(list).graph.pool() is not pool


def test_the_collector_pauses_for_a_capture_even_one_that_fails(recorder):
    assert recorder.capture(gc.isenabled)() is False
    with pytest.raises(MemoryError):
        recorder.capture(mock.Mock(side_effect=[None, MemoryError]))
    assert gc.isenabled()
