"""Collectives over shared memory. Ranks are threads here, which works only without the GIL."""

import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.cpu.exchange import Exchange, ExchangeAborted
from shardwell.kernels.cpu.target import SLOT_BYTES

COUNTS = [0, 1, 577, SLOT_BYTES // 4, SLOT_BYTES + 3]


def ends(size):
    buffer = mmap.mmap(-1, Exchange.nbytes(size))
    return [Exchange(buffer, rank, size) for rank in range(size)]


def on_all(exchanges, work):
    def guarded(exchange):
        try:
            work(exchange)
        except BaseException:
            exchange.abort()
            raise

    with ThreadPoolExecutor(len(exchanges)) as pool:
        errors = [task.exception() for task in [pool.submit(guarded, end) for end in exchanges]]
    for error in sorted(filter(None, errors), key=lambda e: isinstance(e, ExchangeAborted)):
        raise error


def contributions(size, count, seed=0):
    return torch.randn(size, count, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collectives_of_any_size(size):
    def work(exchange):
        for count in COUNTS:
            parts = contributions(size, count)
            mine = parts[exchange.rank].clone()
            assert torch.equal(exchange.all_gather(mine), parts)
            exchange.all_reduce(mine)
            assert torch.equal(mine, sum(parts))  # to the bit: the order is the ranks'
            mine = parts[exchange.rank].clone()
            exchange.broadcast(mine)
            assert torch.equal(mine, parts[0])

    on_all(ends(size), work)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bfloat16])
def test_other_types(dtype):
    def work(exchange):
        x = torch.tensor([[1, 2, 3]], dtype=dtype) * (exchange.rank + 1)
        assert exchange.all_gather(x).tolist() == [[[1, 2, 3]], [[2, 4, 6]]]
        exchange.all_reduce(x)
        assert x.tolist() == [[3, 6, 9]]

    on_all(ends(2), work)


def test_a_replay_of_many_rounds_never_reads_a_stale_slot():
    def work(exchange):
        parts = contributions(3, 300 * 64).view(3, 300, 64)
        mine = torch.empty(300, 64)

        def run():
            for row in mine:
                exchange.all_reduce(row)
            return exchange.all_gather(mine)

        replay = CpuKernels(torch.bfloat16).capture(run)
        for scale in 1, 2:
            mine.copy_(parts[exchange.rank] * scale)
            assert torch.equal(replay(), sum(parts * scale).expand(3, -1, -1))

    on_all(ends(3), work)


@pytest.mark.parametrize("captured", [False, True])
def test_a_long_wait_sleeps_until_it_is_aborted(captured):
    waiting, absent = ends(2)
    kernels, x = CpuKernels(torch.bfloat16), torch.ones(1, 4)

    def run():
        waiting.all_reduce(x)
        return kernels.add_rms_norm(x, x, x[0], 1e-5)

    def wait(call):
        start = time.thread_time()
        with pytest.raises(ExchangeAborted):
            call()
        return time.thread_time() - start

    with ThreadPoolExecutor(1) as pool:
        used = pool.submit(wait, kernels.capture(run) if captured else run)
        time.sleep(0.5)
        assert not used.done()
        absent.abort()
        assert used.result(timeout=30) < 0.1
    assert x.tolist() == [[1, 1, 1, 1]]  # nothing ran after the collective
    for exchange in waiting, absent:
        with pytest.raises(ExchangeAborted):
            exchange.broadcast(x)


PEER = """
import mmap, sys, torch
from shardwell.kernels.cpu.exchange import Exchange
exchange = Exchange(mmap.mmap(int(sys.argv[1]), 0), 1, 2)
exchange.all_reduce(torch.full((100_000,), 2.0))
exchange.abort()
assert "numba" not in sys.modules
"""


def test_a_peer_in_another_process(tmp_path):
    with open(tmp_path / "shared", "w+b") as file:
        os.truncate(file.fileno(), Exchange.nbytes(2))
        exchange = Exchange(mmap.mmap(file.fileno(), 0), 0, 2)
        command = [sys.executable, "-c", PEER, str(file.fileno())]
        peer = subprocess.Popen(command, pass_fds=[file.fileno()])
    with peer, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: peer.wait() and exchange.abort())
        x = torch.ones(100_000)
        exchange.all_reduce(x)
        assert torch.equal(x, torch.full_like(x, 3.0))
        with pytest.raises(ExchangeAborted):
            exchange.all_reduce(x)
    assert peer.returncode == 0


def test_misuse_is_named():
    with pytest.raises(ValueError, match="but the buffer has 100"):
        Exchange(bytearray(100), 0, 2)
    with pytest.raises(ValueError, match="not one of 2 ranks"):
        Exchange(bytearray(Exchange.nbytes(2)), 2, 2)
    with pytest.raises(TypeError, match="captured all-reduce takes float32"):
        CpuKernels(torch.bfloat16).capture(lambda: ends(1)[0].all_reduce(torch.ones(1).int()))
