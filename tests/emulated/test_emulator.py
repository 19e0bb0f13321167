"""The emulator punishes what a card does, and single pieces of the GPU path hold up on it."""

import re

import pytest

from shardwell.core.isolation import IsolatedProcess
from tests.support.emulated import machine
from tests.support.served import shardwell


@pytest.fixture(scope="module")
def child():
    with IsolatedProcess(machine()[1]) as child:
        yield child


@pytest.mark.parametrize(
    "name",
    [
        "a_group_closes_promptly_after_a_network_error",
        "a_replay_reads_addresses_and_keeps_scalars",
        "the_host_runs_ahead",
        "arguments_are_checked_by_torch",
        "memory_is_dirty_and_finite",
        "freed_memory_poisons_the_context",
        "graphs_share_a_pool_but_never_a_dead_one",
        "pieces_reuse_their_memory_and_die_together",
        "a_step_keeps_its_pinned_memory_until_it_is_read",
        "a_wait_in_a_capture_is_a_capture_error",  # last, because torch does not recover from it
    ],
)
def test_that(child, name):
    child.call(f"tests.support.gpu_mistakes:{name}", timeout_s=60)


def test_doctor_times_nccl_and_names_a_lost_card(monkeypatch):
    gpus, env = machine(2)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = shardwell("doctor", "--local")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "torch is built for 13" in done.stdout
    assert re.search(r"2 GPUs on one host, by NCCL: [\d,]+ µs", done.stdout)
    gpus.lose(1)
    done = shardwell("doctor", "--local", "--quick")
    assert done.returncode == 1 and "1 of 2 GPUs do not answer" in done.stdout
