"""Threads, captured passes and the memory behind them."""

import gc
import threading
import time

import pytest
import torch

from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.weights import DenseWeight


class Stack:
    """Residual MLP blocks, with as many intermediates as a real pass has."""

    def __init__(self, kernels, depth=12, width=96):
        generator = torch.Generator().manual_seed(0)
        self.kernels = kernels
        self.table, self.up, self.down = (
            kernels.pack(DenseWeight(torch.randn(rows, columns, generator=generator) / 8))
            for rows, columns in ((50, width), (2048, width), (width, 1024))
        )
        self.depth, self.width = depth, width

    def __call__(self, ids):
        k, gain = self.kernels, torch.ones(self.width)  # only the recording keeps this alive
        residual = k.embed(ids, self.table, 0)
        x = k.rms_norm(residual, gain, 1e-5)
        for _ in range(self.depth):
            update = k.linear(k.act_and_mul(k.linear(x, self.up)), self.down)
            x = k.add_rms_norm(update, residual, gain, 1e-5)
        return x[1:], k.finite_rows(x)


def token_ids(rows, seed=0):
    return torch.randint(50, (rows,), generator=torch.Generator().manual_seed(seed)).int()


def test_replays_follow_their_inputs_and_share_an_arena():
    stack = Stack(CpuKernels(torch.bfloat16, threads=2))
    inputs = [token_ids(rows) for rows in (2, 33, 7, 34)]
    replays = [stack.kernels.capture(lambda ids=ids: stack(ids)) for ids in inputs]
    gc.collect()
    for seed in range(3):
        for ids, replay in zip(inputs, replays, strict=True):
            ids.copy_(token_ids(len(ids), seed))
            actual = replay()
            expected = stack(ids)  # an eager pass leaves a replay's result alone
            assert all(map(torch.equal, actual, expected))


def test_a_deferred_pass_gives_what_an_eager_one_does_and_keeps_it():
    stack = Stack(CpuKernels(torch.bfloat16, threads=2))
    inputs = [token_ids(70, seed) for seed in range(3)]
    results = [stack.kernels.run_pass(lambda ids=ids: stack(ids)) for ids in inputs]
    stack.kernels.capture(lambda: stack(token_ids(70, 9)))()
    for ids, actual in zip(inputs, results, strict=True):
        assert all(map(torch.equal, actual, stack(ids)))


def test_a_deferred_pass_keeps_no_huge_buffer():
    launcher = CpuKernels(torch.bfloat16)._launcher
    launcher.defer(lambda: len(launcher.empty(1 << 25)))
    assert not launcher._pool.buffers


def test_many_captures_take_the_memory_of_a_few_intermediates():
    stack = Stack(CpuKernels(torch.bfloat16))
    replays = [stack.kernels.capture(lambda n=n: stack(token_ids(n))) for n in range(1, 65)]
    largest = 64 * 2048 * 4
    assert sum(buffer.nbytes for buffer in stack.kernels._launcher._arena) < 4 * largest
    assert torch.equal(replays[20]()[0], stack(token_ids(21))[0])


def test_a_replay_outlives_its_kernels_and_weights():
    stack, ids = Stack(CpuKernels(torch.bfloat16, threads=2)), token_ids(5)
    expected = stack(ids)[0]
    replay = stack.kernels.capture(lambda: stack(ids))  # noqa: F821
    del stack
    gc.collect()
    assert torch.equal(replay()[0], expected)


def test_a_failed_capture_leaves_eager_calls_working():
    kernels = CpuKernels(torch.bfloat16)
    with pytest.raises(ZeroDivisionError):
        kernels.capture(lambda: 1 / 0)
    assert kernels.finite_rows(torch.tensor([[1.0], [torch.inf]])).tolist() == [1, 0]


def test_large_results_are_never_lent_twice():
    kernels = CpuKernels(torch.bfloat16)
    x = torch.rand(300, 2048)
    view = kernels.act_and_mul(x)[7]
    expected = view.clone()
    kernels.act_and_mul(x + 1)
    assert torch.equal(view, expected)


@pytest.mark.parametrize("threads", [2, 5])
def test_results_do_not_depend_on_the_threads(threads):
    alone, team = (Stack(CpuKernels(torch.bfloat16, count)) for count in (1, threads))
    for rows in 2, 3, 70:
        expected = alone(token_ids(rows))[0]
        for pause in 0, 0, 0.005:  # the last finds the helpers asleep
            time.sleep(pause)
            assert torch.equal(team(token_ids(rows))[0], expected)


def test_callers_in_several_threads_take_turns():
    stack = Stack(CpuKernels(torch.bfloat16, threads=2))
    results = {}
    callers = [
        threading.Thread(target=lambda n=n: results.update({n: stack(token_ids(n))[0]}))
        for n in (9, 20, 31)
    ]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert all(torch.equal(results[n], stack(token_ids(n))[0]) for n in (9, 20, 31))


def test_helpers_sleep_when_idle_and_end_with_their_kernels():
    before = set(threading.enumerate())
    stack = Stack(CpuKernels(torch.bfloat16, threads=3))
    helpers = set(threading.enumerate()) - before
    stack(token_ids(40))
    time.sleep(0.05)
    clocks = [time.pthread_getcpuclockid(helper.ident) for helper in helpers]
    used = sum(map(time.clock_gettime, clocks))
    time.sleep(0.2)
    assert len(helpers) == 2
    assert sum(map(time.clock_gettime, clocks)) - used < 0.01
    del stack
    gc.collect()
    assert not any(helper.is_alive() for helper in helpers)
