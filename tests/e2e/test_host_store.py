"""The host store under real runners: what comes back from it must equal transformers."""

import os
import signal
from unittest import mock

import pytest

from shardwell.cluster.engine import host_stores
from shardwell.cluster.engine.followers import Followers
from shardwell.workers.checkpoint.source import fingerprint
from shardwell.workers.host_store.files import SegmentHolder
from shardwell.workers.runner import runner
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import assert_matches, hf_model, local_engine, prompt_of, request

STORE = {"host_store_bytes": 1 << 30, "watchdog": {"max_restarts": 9}}


@pytest.fixture(scope="module")
def followers():
    with Followers(2) as processes:
        yield processes


@pytest.fixture
def holder():
    """One for all of a test's engines, as a host's outlives its drivers."""
    with mock.patch.object(host_stores, "SegmentHolder", return_value=SegmentHolder()) as made:
        yield made.return_value


def files(holder, word):
    return [segment for name, segment in holder._held[0].items() if word in name]


def checked(engine, folder, asked):
    [completion] = engine.generate([asked])
    assert_matches(hf_model(folder), asked, completion)
    return completion


@pytest.mark.parametrize(
    ("family", "reference"),
    [
        *((f, False) for f in ("llama", "gemma4_text", "deepseek_v3", "nemotron_h")),
        ("qwen3_5_text", True),
    ],
)
def test_any_shard_plan_reads_what_another_wrote(family, reference, holder, followers):
    """Each engine loads the whole prompt so far, and adds to it."""
    folder, hits = tiny_checkpoint(family), []
    for size, length in (3, 70), (2, 150), (1, 230), (3, 232):
        with local_engine(folder, size, followers, reference_kernels=reference, **STORE) as engine:
            asked = request(prompt_of(250)[:length], 3, logprobs=2)
            hits.append(checked(engine, folder, asked).cached_tokens)
            assert not engine.scheduler.counters.host_store_damaged
    assert hits == [0, 64, 144, 224]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_killed_rank_costs_only_the_tail(family, followers):
    folder = tiny_checkpoint(family)
    asked = [request(prompt_of(200, seed), 12, logprobs=2) for seed in range(2)]
    with local_engine(folder, 2, followers, **STORE) as engine:
        completions = [engine.submit(each) for each in asked]
        while len(completions[1].tokens) < 4:
            engine.step()
        os.kill(engine.executor.workers[1].identity.pid, signal.SIGKILL)
        engine.generate()
        assert len(engine.incidents) == 1
        assert engine.scheduler.counters.host_store_hits == 2 * 192
    for each, completion in zip(asked, completions, strict=True):
        assert_matches(hf_model(folder), each, completion)


def flip_a_bit(segment):
    for file in segment[1:]:
        middle = file.size // 2
        os.pwrite(file.descriptor, bytes([os.pread(file.descriptor, 1, middle)[0] ^ 1]), middle)


def swap_entries(segment):
    """As a copy that was cut short leaves them: whole headers over other entries' data."""
    segment[1], segment[2] = segment[2], segment[1]


def cut_short(segment):
    for file in segment[1:]:
        file.resize(file.size // 2)


def scramble(segment):
    for file in segment:
        os.pwrite(file.descriptor, os.urandom(file.size), 0)


@pytest.mark.parametrize("damage", [flip_a_bit, swap_entries, cut_short, scramble])
def test_damage_is_found_and_all_is_computed_or_read_again(damage, holder):
    folder, asked = tiny_checkpoint("llama"), request(prompt_of(200), 3, logprobs=2)
    with local_engine(folder, **STORE) as engine:
        checked(engine, folder, asked)
    [cache], [weights] = files(holder, "cache"), files(holder, "shard")
    damage(cache)
    damage(weights if damage is swap_entries else weights[:2])
    with (
        mock.patch.object(runner, "load_model", wraps=runner.load_model) as load,
        local_engine(folder, **STORE) as engine,
    ):
        assert checked(engine, folder, asked).cached_tokens < 192
        engine.regroup()
        assert checked(engine, folder, asked).cached_tokens == 192
        assert not engine.incidents
    assert load.call_count == 1


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_a_successor_takes_the_weights_from_it_and_reads_no_file(family, holder):
    folder, asked = tiny_checkpoint(family), request(prompt_of(9), 3, logprobs=2)
    with local_engine(folder, **STORE) as engine:
        [first] = engine.generate([asked])
    with mock.patch.object(runner, "load_model") as load, local_engine(folder, **STORE) as engine:
        assert engine.generate([asked]) == [first]
    assert not load.called


def test_weights_that_an_older_release_packed_are_not_taken(holder):
    folder = tiny_checkpoint("llama")
    with mock.patch("shardwell.workers.host_store.weights._VERSION", 0):
        local_engine(folder, **STORE).close()
    with mock.patch.object(runner, "load_model", wraps=runner.load_model) as load:
        local_engine(folder, **STORE).close()
    assert load.call_count == 1


def test_another_cache_type_finds_nothing_and_frees_what_was_there(holder):
    folder, asked = tiny_checkpoint("llama"), request(prompt_of(100), 1)
    for cache_dtype in "auto", "fp8":
        with local_engine(folder, kv_cache_dtype=cache_dtype, **STORE) as engine:
            assert engine.generate([asked])[0].cached_tokens == 0
        assert len(holder._held[0]) == 2


def test_nor_do_other_weights(holder):
    """As after an update, whose driver gives another fingerprint to the same holder."""
    asked, start = request(prompt_of(100), 2, logprobs=1), host_stores.HostStores.__init__
    for seed in 1, 2:
        folder = tiny_checkpoint("llama", seed=seed)

        def named(stores, config, weights):
            start(stores, config, fingerprint(config.source))

        with (
            mock.patch.object(host_stores.HostStores, "__init__", named),
            local_engine(folder, **STORE) as engine,
        ):
            assert checked(engine, folder, asked).cached_tokens == 0


def test_it_stays_within_its_size(holder):
    folder, size = tiny_checkpoint("llama"), 1 << 17
    with local_engine(folder, host_store_bytes=size) as engine:
        for seed in range(4):
            checked(engine, folder, request(prompt_of(200, seed), 2, logprobs=1))
    assert not files(holder, "shard")
    assert size // 2 < sum(file.size for file in files(holder, "cache")[0][1:]) <= size


def test_a_host_that_cannot_have_one_serves_without_and_says_so():
    folder = tiny_checkpoint("llama")
    with (
        mock.patch.object(os, "memfd_create", side_effect=PermissionError("no memfd here")),
        local_engine(folder, **STORE) as engine,
    ):
        checked(engine, folder, request(prompt_of(40), 2, logprobs=1))
        assert (
            "no host store" in engine.core.notices[0] and "no memfd here" in engine.core.notices[0]
        )
