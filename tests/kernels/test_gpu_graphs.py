"""The sizes of graphs. Capturing them is tested in ``tests/emulated``."""

import gc
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from shardwell.kernels.gpu import GpuKernels, graphs


def test_buckets_are_few_and_waste_little():
    kernels = GpuKernels(torch.float16, "cpu")
    sizes = {rows: kernels.bucket(rows) for rows in range(1, graphs.LARGEST_BUCKET + 1)}
    assert all(rows <= size < rows + max(rows // 2, 8) for rows, size in sizes.items())
    assert all(sizes[size] == size for size in sizes.values())
    assert len(set(sizes.values())) < 32
    assert kernels.bucket(graphs.LARGEST_BUCKET + 1) is None


def test_piecewise_buckets_are_fewer_and_pad_by_less_than_a_tile():
    sizes = {tokens: graphs.piecewise_bucket(tokens) for tokens in range(2, 513)}
    assert all(tokens <= size < tokens + 64 for tokens, size in sizes.items())
    assert all(sizes[size] == size for size in sizes.values())
    assert len(set(sizes.values())) == 10 and graphs.piecewise_bucket(513) is None


def test_without_a_card_a_pass_runs_as_it_is():
    run = mock.Mock()
    assert GpuKernels(torch.float16, "cpu").capture(run) is run


def test_the_collector_pauses_for_a_capture_even_one_that_fails():
    with pytest.raises(MemoryError), graphs._collector_paused():
        assert not gc.isenabled()
        raise MemoryError
    assert gc.isenabled()
