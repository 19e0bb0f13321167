"""The driver's side of speculation, on a toy runner and with made-up times."""

import pytest

from shardwell.cluster.engine.lookup import PromptLookup
from shardwell.cluster.engine.speculation import Acceptance, DraftLength, Speculation
from tests.support.scheduler_rig import SPECULATIONS, VOCAB, Rig, request
from tests.support.toy_runner import expected_output

ON_A_CPU = Speculation(8, method="draft_model", balance_tokens=8, draft_share=0.08)


def run(rig, *requests):
    first = len(rig.ends)
    for id, asked in enumerate(requests, first):
        rig.scheduler.add(id, asked)
    rig.steps.clear()
    rig.finish()
    for id, asked in enumerate(requests, first):
        assert rig.tokens[id] == expected_output(asked, VOCAB, 4096)


def caught_up(rig):
    return sum(len(tokens) for step in rig.steps for _, _, tokens in step.catch_up)


@pytest.mark.parametrize("speculation", SPECULATIONS[:2] + SPECULATIONS[3:])
def test_no_step_waits_for_the_one_before(speculation):
    rig = Rig(num_blocks=100, speculation=speculation)
    rig.scheduler.add(0, request([0, 1, 2] * 5, 400))
    rig.launch()
    while len(rig.tokens[0]) < 300:
        rig.launch()
        assert rig.scheduler.in_flight == 2
        rig.commit()
    assert rig.scheduler.counters.accepted_draft_tokens
    assert any(step.drafts and step.provisional for step in rig.steps)


def test_a_busy_replica_neither_drafts_nor_runs_its_draft_model():
    rig = Rig(num_blocks=400, speculation=ON_A_CPU)
    run(rig, *(request([id % 3] * 20, 60, seed=id) for id in range(16)))
    assert not caught_up(rig) and not rig.scheduler.counters.draft_tokens


def test_a_draft_model_catches_up_once_in_short_runs_and_only_if_that_repays():
    rig = Rig(num_blocks=400, speculation=ON_A_CPU)
    run(rig, request([1] * 1000, 8))
    assert not caught_up(rig)
    run(rig, request([1] * 1000, 100))
    assert 1000 <= caught_up(rig) < 1020
    assert max(len(tokens) for step in rig.steps for _, _, tokens in step.catch_up) == 100
    run(rig, request([1] * 1000 + [2], 100))
    assert 0 < caught_up(rig) < 20


def test_drafts_stop_short_of_where_min_tokens_ends():
    rig = Rig(num_blocks=100, speculation=SPECULATIONS[1])
    run(rig, request([1] * 10, 60, min_tokens=30, stop_token_ids=(VOCAB,)))
    unsure = [(s.starts[0], s.counts[0]) for s in rig.steps if s.provisional]
    # A provisional row may start up to five positions earlier.
    assert {start + count < 40 for start, count in unsure} == {True, False}
    assert all(start + count < 40 or start >= 40 for start, count in unsure)


def test_the_length_follows_the_acceptance_rate_and_the_load():
    length = DraftLength(ON_A_CPU)
    by_rate = [length.choose(1, 1, rate) for rate in (0.1, 0.4, 0.7, 0.95)]
    by_load = [length.choose(rows, rows, 0.7) for rows in (16, 4, 2, 1)]
    for lengths in by_rate, by_load:
        assert lengths[0] == 0 and lengths == sorted(set(lengths))


@pytest.mark.parametrize(("cost", "drafting"), [(0.1, range(950, 999)), (2.0, range(1, 50))])
def test_timings_overrule_the_roofline(cost, drafting):
    """``cost`` is each draft's, in plain steps."""
    length, steps = DraftLength(ON_A_CPU), 0
    for _ in range(1000):
        count = length.choose(1, 1, 0.7)
        length.observe(1, [count] * bool(count), 1 + cost * count)
        steps += bool(count)
    assert steps in drafting


def test_a_request_whose_drafts_fail_rests_and_tries_again():
    length, acceptance, steps = DraftLength(ON_A_CPU), Acceptance(), []
    for step in range(400):
        acceptance.fade()
        if count := length.choose(1, 1, acceptance.rate):
            acceptance.record(count, 0)
            steps.append(step)
    assert len(steps) < 100 and steps[-1] > 380


def test_lookup_continues_the_latest_match_and_goes_round_a_loop():
    assert PromptLookup(2, 3).propose([1, 2, 3, 4, 5, 1, 2, 6, 7, 8, 9, 1, 2], 3) == [6, 7, 8]
    assert PromptLookup(2, 3).propose([9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


def test_lookup_ignores_matches_that_straddle_tokens():
    assert PromptLookup(1, 1).propose([256, 0, 7, 1], 4) == []
