from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwell.cluster.engine.scheduler import FAULTS_TO_ISOLATE, Scheduler
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from tests.support.scheduler_rig import (
    FULL,
    KINDS,
    STATE,
    VOCAB,
    WINDOW,
    Rig,
    configs,
    events,
    hybrid,
    live_through,
    live_with,
    request,
    requests,
)
from tests.support.toy_runner import NAN_TOKEN, expected_output


@settings(max_examples=250)
@given(configs, st.lists(requests, min_size=1, max_size=7), st.lists(events, max_size=90))
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(config, todo, history):
    live_through(config, todo, history)


@settings(max_examples=400)
@given(
    configs,
    st.sampled_from(KINDS),
    st.lists(requests, min_size=1, max_size=7),
    st.lists(events, max_size=90),
)
def test_so_it_does_with_windows_and_states(config, kinds, todo, history):
    live_with(kinds, config, todo, history)


def hits(rig, *prompts, max_tokens=2):
    """The cached tokens of each prompt, sent one after another."""
    for prompt in prompts:
        id, asked = len(rig.ends), request(prompt, max_tokens)
        rig.scheduler.add(id, asked)
        rig.finish()
        assert rig.tokens[id] == expected_output(asked, VOCAB, 4096)
    return [first.cached_tokens for first in rig.firsts.values()][-len(prompts) :]


def test_a_window_frees_what_it_has_passed():
    rig, most = hybrid([WINDOW, FULL, WINDOW]), 0
    rig.scheduler.add(0, request([1] * 1600, 50))
    while rig.scheduler.sequences:
        rig.launch()
        rig.launch()
        most = max(most, rig.scheduler.load().kv_blocks_used)
        rig.commit()
    assert most <= rig.scheduler.config.cache.request_blocks(1650) == 104 + 2 * 11
    assert len(rig.steps) == 25 + 49
    assert hits(rig, [1] * 1601, [1] * 800 + [2]) == [1600, 800]


def test_a_state_is_saved_where_later_requests_resume():
    rig, shared = hybrid([STATE, FULL]), [1] * 200
    assert hits(rig, *(shared + [own] * 100 for own in (0, 2))) == [0, 0]
    assert hits(rig, shared + [0] * 100, shared + [0, 2] * 50) == [288, 192]
    assert hits(rig, [2] * 100, max_tokens=500) == [0]
    assert hits(rig, [2] * 100 + rig.tokens[4] + [0]) == [512]


def test_a_mask_follows_its_step_so_that_a_grammar_does_not_end_the_overlap():
    rig, grammar = Rig(num_blocks=99), mock.Mock(error=None)
    grammar.advance.return_value = False
    grammar.mask.side_effect = lambda: bytes([grammar.advance.call_count])
    rig.scheduler.add(0, request([1], 100), grammar=grammar)
    rig.launch()
    for position in range(1, 100):
        rig.launch()
        assert rig.scheduler.in_flight == 2 and rig.steps[-1].late_masks == [0]
        rig.commit()
        assert rig.scheduler.late_masks().masks == {0: bytes([position])}


def test_each_token_is_sent_once():
    rig = Rig(num_blocks=99, max_num_batched_tokens=32)
    rig.scheduler.add(0, request([1] * 100, 20))
    rig.finish()
    assert sum(len(step.tokens) for step in rig.steps) == 119
    assert sum(len(blocks) for step in rig.steps for *_, blocks in step.new_blocks) == 8


def test_prefix_is_reused_but_not_across_adapters():
    rig = Rig(num_blocks=99)
    for id, adapter in enumerate([None, None, "a", "a"]):
        rig.scheduler.add(id, request([1] * 48, adapter=adapter))
        rig.finish()
    assert [rig.firsts[id].cached_tokens for id in range(4)] == [0, 32, 0, 32]


def admissions(rig):
    return sum(len(step.new_requests) for step in rig.steps)


def test_a_huge_prompt_evicts_nobody_blocks_nobody_and_still_runs():
    rig = Rig(num_blocks=257)
    for id in range(8):
        rig.scheduler.add(id, request([id % 3] * 40, 100, owner=("a", "", 0)))
    rig.launch()
    rig.scheduler.add(8, request([1] * 3990, 2, owner=("b", "", 0)))
    for id in range(9, 2000):  # a third key never lets up
        rig.scheduler.add(id, request([2] * 40, 3, owner=("c", "", 0)))
        rig.launch()
        rig.commit()
        assert id < 14 or 9 in rig.ends
        if 8 in rig.ends:
            break
    assert 8 in rig.ends and rig.scheduler.counters.preemptions == 0


def test_a_short_prompt_passes_another_keys_long_one_that_waits_its_turn():
    rig = Rig(num_blocks=400, max_num_batched_tokens=32)
    for id, length in enumerate([2000, 33, 4]):
        rig.scheduler.add(id, request([1] * length, 1, owner=("abc"[id], "", 0)))
    rig.launch()
    rig.commit()
    assert set(rig.ends) == {2}


def test_a_prefix_is_shared_only_under_one_salt():
    rig = Rig(num_blocks=99)
    for id, salt in enumerate(["", "a", "b", "a", ""]):
        rig.scheduler.add(id, Request([1] * 48, Sampling(), 1, cache_salt=salt))
        rig.finish()
    assert [rig.firsts[id].cached_tokens for id in range(5)] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"num_blocks": 25}], ids=str)
@pytest.mark.parametrize(
    ("crowd", "newcomer"),
    [(("a", "", -9), ("b", "", 9)), (("a", "batch", 0), ("a", "single", 0))],
    ids=["another key", "another call"],
)
def test_a_newcomer_does_not_wait_behind_a_crowd(crowd, newcomer, limit):
    rig = Rig(**{"num_blocks": 999, "prefix_caching": False} | limit)
    asked = [request([id % 3] * 33, 14, owner=crowd) for id in range(60)]
    for id, each in enumerate(asked):
        rig.scheduler.add(id, each)
    rig.launch()
    rig.scheduler.add(60, request([2] * 33, 1, owner=newcomer))
    for _ in range(4):
        rig.launch()
        rig.commit()
    assert set(rig.ends) == {60}
    rig.finish()
    assert admissions(rig) == 61 + 1
    assert all(rig.tokens[id] == expected_output(each, VOCAB, 99) for id, each in enumerate(asked))


def test_two_busy_keys_end_up_with_half_of_the_slots_each():
    rig = Rig(num_blocks=999, max_num_seqs=8)
    for id in range(40):
        rig.scheduler.add(id, request([1], 99, owner=("ab"[id // 20], "", 0)))
        rig.launch()
        rig.commit()
    running = [seq.request.tenant for seq in rig.scheduler.sequences.values() if seq.slot >= 0]
    assert sorted(running) == [*"aaaabbbb"] and admissions(rig) == 8 + 4


def test_priority_orders_a_keys_own_queue_and_the_wait_is_reported():
    rig = Rig(num_blocks=99, max_num_seqs=1)
    rig.scheduler = Scheduler(rig.scheduler.config, clock=lambda: len(rig.steps))
    for id, priority in enumerate([0, 5, -1, 0]):
        rig.scheduler.add(id, request([1], 2, owner=("", "", priority)))
    rig.finish()
    waits = {id: first.queue_s for id, first in rig.firsts.items()}
    assert waits == {2: 0, 0: 2, 3: 4, 1: 6}


def test_streams_and_short_prompts_go_on_beside_a_long_prefill():
    rig = Rig(num_blocks=400, max_num_batched_tokens=32)
    rig.scheduler.add(0, request([1], 20))
    rig.scheduler.add(1, request([2] * 2000))
    rig.scheduler.add(2, request([0] * 10, 5))
    for _ in range(20):
        rig.launch()
        rig.commit()
    assert set(rig.ends) == {0, 2}
    (prefill,) = rig.scheduler.load().prefills
    assert 500 < prefill.done < prefill.total == 2000


def test_long_prompts_in_a_small_cache_do_not_preempt_each_other_for_ever():
    rig = Rig(num_blocks=21, max_num_batched_tokens=64, prefix_caching=False)
    for id in range(10):
        rig.scheduler.add(id, request([id % 3] * 158, 30))
    rig.finish()
    assert len(rig.ends) == 10
    assert sum(len(step.tokens) for step in rig.steps) < 2 * 10 * 188


def test_blocks_of_a_non_finite_request_are_not_cached():
    rig = Rig(num_blocks=99, max_num_batched_tokens=16)
    rig.scheduler.add(0, request([1] * 40 + [NAN_TOKEN] + [1] * 40))
    rig.scheduler.add(1, neighbour := request([2] * 5))
    rig.finish()
    rig.scheduler.add(2, request([1] * 40))
    rig.finish()
    assert rig.ends[0] == "non_finite" and rig.tokens[0] == []
    assert rig.tokens[1] == expected_output(neighbour, VOCAB, 99)
    assert rig.firsts[2].cached_tokens == 0


def test_suspects_run_alone_until_they_are_cleared():
    rig = Rig(num_blocks=99)
    for id in range(3):
        rig.scheduler.add(id, request([id], 30))
    for _ in range(FAULTS_TO_ISOLATE):
        rig.launch()
        rig.launch()
        suspects = rig.scheduler.in_steps()
        assert len(suspects) == 3
        rig.scheduler.blame(suspects)
        rig.crash()
    rig.steps.clear()
    rig.finish()
    assert [len(step.slots) for step in rig.steps[:13]] == [1] * 12 + [3]


def test_a_suspect_from_another_replica_holds_up_the_queue_for_a_few_steps_only():
    rig = Rig(num_blocks=99)
    rig.scheduler.add(0, request([0], 300))
    rig.launch()
    rig.scheduler.add(1, request([1], 30), fault_count=FAULTS_TO_ISOLATE)
    rig.scheduler.add(2, request([2], 30))
    rig.finish()
    assert [len(step.slots) for step in rig.steps[:6]] == [1] * 5 + [3]


def test_a_request_that_no_longer_fits_after_a_shrink_fails_alone():
    rig = Rig(num_blocks=99)
    rig.scheduler.add(0, request([1] * 100))
    rig.scheduler.add(1, request([1] * 10))
    ((id, failure),) = rig.scheduler.restart(SchedulerConfig(num_blocks=5, max_model_len=4096))
    assert id == 0 and "101" in failure.message and "64" in failure.message
    rig.finish()
    assert rig.ends == {1: "length"}
