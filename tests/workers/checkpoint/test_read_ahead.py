"""What ranks read from a cold disk, by the kernel's own count."""

import mmap
import os
import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file

from shardwell.kernels.reference import ReferenceKernels
from shardwell.parallel.group import GroupRef, SoloGroup
from shardwell.workers.checkpoint.formats import int8
from shardwell.workers.checkpoint.read_ahead import Neighbours, ReadAhead, runs
from shardwell.workers.checkpoint.slices import WeightSlice
from shardwell.workers.checkpoint.weights import StoredWeights
from shardwell.workers.loader import load_model
from tests.support.checkpoints import tiny_checkpoint
from tests.support.ranks import runner_config

ROWS, WIDTH, SIZE = 32, 1 << 17, 4  # a rank's part of a row is 64 KiB, so pages hardly matter
PART = WIDTH // SIZE


def bytes_read(work):
    before = psutil.Process().io_counters().read_bytes
    work()
    return psutil.Process().io_counters().read_bytes - before


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(folder, tensors):
    save_file(tensors, path := folder / "model.safetensors")
    evict(path)
    if bytes_read(path.read_bytes) < path.stat().st_size // 2:
        pytest.skip("needs a temporary folder on a disk whose reads the kernel counts")
    return path


def open_as(folder, rank, quant=None):
    return StoredWeights(folder, quant, read_ahead=ReadAhead(folder, rank, SIZE))


@pytest.mark.parametrize("ranks", [[2], [0, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize("quant", [None, int8.SPEC], ids=["dense", "rounded"])
def test_a_host_reads_its_ranks_columns_once_and_no_others(tmp_path, ranks, quant):
    matrix = torch.randn(ROWS, WIDTH).bfloat16()
    path = write(tmp_path, {"down.weight": matrix})
    weights = {rank: open_as(tmp_path, rank, quant) for rank in ranks}

    def load(rank):
        columns = range(rank * PART, (rank + 1) * PART)
        piece = weights[rank].matrix(WeightSlice("down", (ROWS, WIDTH), range(ROWS), columns))
        found = piece.dequantize() if quant else piece.float()
        assert torch.allclose(found, matrix[:, columns.start : columns.stop].float(), atol=0.05)

    load(ranks[0])  # torch's own code may come from the disk too
    evict(path)
    read = bytes_read(lambda: [load(rank) for rank in ranks])
    assert 0.95 < read / (matrix.nbytes * len(ranks) / SIZE) < 1.15


def test_a_transposed_view_gives_the_same_runs_and_small_gaps_are_read_through():
    stored = torch.empty(3, 8 * mmap.PAGESIZE, dtype=torch.uint8)
    base, pitch = stored.data_ptr(), stored.shape[1]
    part = stored[:, 100:200]
    expected = [(base + row * pitch + 100, base + row * pitch + 200) for row in range(3)]
    assert list(runs(part, 0, 0)) == list(runs(part.T, 0, 0)) == expected
    assert list(runs(part, 0, 7 / 8)) == [(expected[0][0], expected[-1][1])]
    assert list(runs(stored[1], 0, 0)) == [(base + pitch, base + 2 * pitch)]
    assert list(runs(stored[:0], 0, 0)) == []


def test_a_rank_counts_only_those_of_its_size_that_are_near_and_still_loading(tmp_path):
    me, behind, ahead = (Neighbours(tmp_path, rank, SIZE) for rank in (1, 0, 2))
    other_size = Neighbours(tmp_path, 3, 8)
    assert me.within(0) == range(3) and other_size.within(0) == range(3, 4)
    me.move_to(1000)
    ahead.move_to(1100)
    assert [me.within(d) for d in (99, 100, 1000)] == [range(1, 2), range(1, 3), range(3)]
    behind.leave()
    assert me.within(1000) == range(1, 3)


def test_the_loader_reads_as_its_rank_and_then_leaves(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    other, seen = Neighbours(folder, 0, 2), []

    def progress(*_):
        seen.append(other.within(1 << 40))

    kernels = ReferenceKernels(torch.float32, "cpu")
    load_model(runner_config(folder), 1, 2, kernels, GroupRef(SoloGroup()), progress)
    assert seen[-1] == range(2) and other.within(1 << 40) == range(1)
