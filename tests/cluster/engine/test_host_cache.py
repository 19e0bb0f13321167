"""The host store's policy, on a toy whose tokens change with any block that is wrong."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwell.cluster.engine.scheduler import FAULTS_TO_FAIL
from shardwell.cluster.engine.speculation import Speculation
from tests.support.scheduler_rig import (
    FULL,
    KINDS,
    MISHAPS,
    STATE,
    VOCAB,
    WINDOW,
    Rig,
    configs,
    hybrid,
    live_with,
    request,
    requests,
)
from tests.support.toy_runner import NAN_TOKEN, ToyStore, expected_output

stores = st.builds(
    ToyStore,
    st.sampled_from([0, 2, 7, 100, 100]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from([1, 1000]),
    st.sampled_from([1, 1000]),
)
TROUBLES = [*MISHAPS, "crash", "damage", "squeeze", "reset"]
events = st.sampled_from(["launch", "commit"] * 2 + ["run"] * 14 + ["add"] * 4 + TROUBLES)


@settings(max_examples=400)
@given(
    configs,
    stores,
    st.sampled_from([[FULL], *KINDS]),
    st.lists(requests, min_size=1, max_size=7),
    st.lists(events, min_size=30, max_size=90),
)
def test_no_token_changes_and_nothing_leaks_whatever_befalls_it(
    config, store, kinds, todo, history
):
    live_with(kinds, config | {"store": store}, todo, history)


def prompt(length, seed=0):
    return [seed + 10, *(index % VOCAB for index in range(length - 1))]


def run_until(rig, condition):
    while not condition():
        rig.launch(), rig.launch(), rig.commit()


def computed(rig, since=0):
    return sum(len(step.tokens) for step in rig.steps[since:])


def answer(rig, id, asked):
    """How many tokens it had to compute."""
    since = len(rig.steps)
    rig.scheduler.add(id, asked)
    rig.finish()
    assert rig.tokens[id] == expected_output(asked, VOCAB, 4096)
    return computed(rig, since)


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    ("kinds", "tail"), [([FULL], 32), ([WINDOW, FULL], 32), ([STATE, FULL], 256)]
)
def test_a_recovery_prefills_only_the_tail(kinds, tail, prefix_caching):
    rig = hybrid(kinds, store=ToyStore(500), prefix_caching=prefix_caching)
    asked = [request(prompt(700, id), 120) for id in range(2)]
    for id, each in enumerate(asked):
        rig.scheduler.add(id, each)
    run_until(rig, lambda: len(rig.tokens[1]) == 100)
    left, since = sum(120 - len(rig.tokens[id]) for id in range(2)), len(rig.steps)
    rig.crash()
    rig.finish()
    assert computed(rig, since) <= left + 2 * tail
    assert [rig.tokens[id] for id in range(2)] == [expected_output(a, VOCAB, 4096) for a in asked]


def test_a_prefill_goes_on_from_its_last_chunk_and_claims_no_cached_tokens():
    rig = Rig(ToyStore(500), num_blocks=200, max_num_batched_tokens=128)
    rig.scheduler.add(0, request(prompt(1280), 1))
    for _ in range(8):
        rig.launch(), rig.launch(), rig.commit()
    rig.launch()
    rig.crash()
    rig.finish()
    assert computed(rig) == 1280 + 128
    assert rig.firsts[0].cached_tokens == 0


def test_progress_in_a_prefill_clears_suspicion():
    rig = Rig(ToyStore(500), num_blocks=200, max_num_batched_tokens=64)
    rig.scheduler.add(0, request(prompt(3000), 1))
    seq = rig.scheduler.sequences[0]
    for _ in range(2 * FAULTS_TO_FAIL):
        goal = seq.num_cached_blocks + 12
        run_until(rig, lambda: seq.num_cached_blocks >= goal)  # noqa: B023
        rig.launch()
        rig.scheduler.blame(rig.scheduler.in_steps())
        assert seq.fault_count == 1
        rig.crash()


@pytest.mark.parametrize("store", [None, ToyStore(500)], ids=["without", "with"])
def test_a_prefill_that_always_faults_at_one_place_stays_a_suspect(store):
    rig = Rig(store, num_blocks=200, max_num_batched_tokens=64)
    rig.scheduler.add(0, request(prompt(3000), 1))
    seq = rig.scheduler.sequences[0]
    for count in range(1, FAULTS_TO_FAIL + 1):
        rig.launch()
        while seq.computed < 1000:
            rig.commit(), rig.launch()
        rig.scheduler.blame(rig.scheduler.in_steps())
        assert seq.fault_count == count
        rig.crash()


def test_conversations_that_take_turns_come_back_from_it():
    rig = Rig(ToyStore(500), num_blocks=30)
    assert [answer(rig, id, request(prompt(321, id), 1)) for id in range(4)] == [321] * 4
    assert [answer(rig, 4 + id, request(prompt(330, id), 1)) for id in range(4)] == [10] * 4
    assert rig.firsts[4].cached_tokens == 320
    assert rig.scheduler.counters.host_store_hits > 3 * 320


def test_without_prefix_caching_no_request_gets_anothers_entries():
    rig = Rig(ToyStore(500), num_blocks=30, prefix_caching=False)
    assert [answer(rig, id, request(prompt(100), 1)) for id in range(2)] == [100, 100]


def test_a_preempted_request_comes_back_from_it():
    rig = Rig(ToyStore(500), num_blocks=24)
    for id in range(2):
        rig.scheduler.add(id, request(prompt(160, id), 200))
    rig.finish()
    assert rig.scheduler.counters.preemptions == 1
    assert computed(rig) <= 2 * 360 + 16


def test_requests_that_share_a_prefix_load_it_once():
    rig = Rig(ToyStore(500, load_blocks=4), num_blocks=40)
    answer(rig, 0, request(prompt(400), 1))
    rig.crash()
    for id in range(1, 9):
        rig.scheduler.add(id, request([*prompt(400), id], 2))
    rig.finish()
    assert rig.scheduler.counters.host_store_hits == 400


def test_a_full_store_keeps_the_start_of_a_running_request():
    rig = Rig(ToyStore(10), num_blocks=99, max_num_batched_tokens=32)
    answer(rig, 0, request(prompt(800), 1))
    rig.crash()
    assert answer(rig, 1, request(prompt(800), 1)) == 800 - 160


def test_it_stops_growing_while_the_host_is_short_of_memory():
    rig = Rig(store := ToyStore(500), num_blocks=99)
    store.short_of_memory = True
    answer(rig, 0, request(prompt(161), 1))
    answer(rig, 1, request(prompt(161, 1), 1))
    rig.crash()
    assert len(store.entries) == 10
    assert answer(rig, 2, request(prompt(161, 1), 1)) == 1


def test_damage_costs_one_prefill_and_is_mended_by_it():
    rig = Rig(store := ToyStore(500), num_blocks=99)
    costs = []
    for id in range(3):
        costs.append(answer(rig, id, request(prompt(321), 1)))
        if id == 0:
            store.damage()
        rig.crash()
    assert costs == [321, 321, 1]
    assert rig.scheduler.counters.host_store_damaged == 1


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("settled", [True, False])
def test_what_led_to_a_nan_is_not_served_even_after_a_fault(lag, settled):
    rig = Rig(ToyStore(500, lag), num_blocks=99, max_num_batched_tokens=32)
    rig.scheduler.add(0, request([*prompt(200), NAN_TOKEN], 1))
    run_until(rig, lambda: rig.ends)
    if settled:
        rig.finish()
    rig.crash()
    assert rig.ends[0] == "non_finite"
    assert answer(rig, 1, request(prompt(200), 1)) == 200


def test_after_a_device_error_the_last_saves_are_not_trusted():
    rig = Rig(ToyStore(500), num_blocks=99, max_num_batched_tokens=32)
    rig.scheduler.add(0, request(prompt(320), 1))
    for _ in range(6):
        rig.launch(), rig.commit()
    rig.scheduler.distrust_recent_saves()
    rig.crash()
    assert rig.scheduler.load().host_store_tokens == 3 * 32


def test_a_reset_of_the_prefix_cache_empties_it_for_later_groups_too():
    rig = Rig(store := ToyStore(500), num_blocks=99)
    answer(rig, 0, request(prompt(321), 1))
    rig.scheduler.reset_prefix_cache()
    rig.finish()
    assert not store.entries


def test_so_does_one_between_two_groups():
    rig = Rig(ToyStore(500), num_blocks=99)
    answer(rig, 0, request(prompt(161), 1))
    rig.scheduler.restart()
    rig.scheduler.reset_prefix_cache()
    rig.crash()
    assert answer(rig, 1, request(prompt(161), 1)) == 161


@pytest.mark.parametrize("arrival", range(2, 14))
def test_a_load_spares_the_state_of_a_request_that_drafts(arrival):
    rig = hybrid([STATE, FULL], store=ToyStore(500), speculation=Speculation(20, 1, 3))
    stored, drafting = request(prompt(257, 1), 1), request(prompt(30, 2), 100)
    answer(rig, 0, stored)
    rig.crash()
    rig.scheduler.add(1, drafting)
    for _ in range(arrival):
        rig.launch(), rig.launch(), rig.commit()
    answer(rig, 2, stored)
    assert rig.tokens[1] == expected_output(drafting, VOCAB, 4096)


def test_and_a_checkpoint_that_is_evicted_as_it_is_used():
    rig = hybrid([STATE, FULL], store=ToyStore(500), num_blocks=31)
    stored, cached = request(prompt(257, 1), 1), request(prompt(129, 2), 4)
    answer(rig, 0, stored)
    rig.crash()
    answer(rig, 1, request(cached.prompt, 1))
    rig.scheduler.add(2, cached)
    answer(rig, 3, stored)
    assert rig.tokens[2] == rig.tokens[1] + expected_output(cached, VOCAB, 4096)[1:]


def test_a_prefix_hit_loses_none_of_the_saves_that_slow_writers_have_left_queued():
    rig = Rig(ToyStore(500, lag=3, save_blocks=16), num_blocks=400, max_num_batched_tokens=128)
    rig.scheduler.add(0, request(prompt(3201), 2))
    run_until(rig, lambda: rig.tokens[0])
    answer(rig, 1, request(prompt(3201), 2))
    rig.crash()
    assert answer(rig, 2, request(prompt(3201), 1)) == 1


def test_it_grows_again_once_the_host_has_memory():
    rig = Rig(store := ToyStore(500), num_blocks=99)
    store.short_of_memory = True
    rig.scheduler.reset_prefix_cache()
    rig.finish()
    store.short_of_memory = False
    answer(rig, 0, request(prompt(161), 1))
    assert len(store.entries) == 10
