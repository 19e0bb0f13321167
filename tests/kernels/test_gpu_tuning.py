"""Which candidates a first start chooses and remembers, with a stand-in for its child process."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from shardwell.cluster.engine import notices
from shardwell.cluster.gpu_check.llama import llama_config
from shardwell.cluster.gpu_check.rig import Rig
from shardwell.core.isolation import IsolatedError
from shardwell.kernels.candidates import CANDIDATES
from shardwell.kernels.conformance.contests import Times, entrants
from shardwell.kernels.gpu import Card, GpuKernels
from shardwell.workers.kernel_check import records, trials, tuning
from shardwell.workers.kernel_check.records import Outcome
from shardwell.workers.kernel_check.shapes import model_shapes
from tests.support.checkpoints import scratch_folder

H100 = Card(90, 132, 227 * 1024)


def outcomes(monkeypatch, contest, card=H100):
    """``contest(method)`` gives the candidate's time, where the usual kernel takes 1."""
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 2048}
    config = llama_config(Rig(True, scratch_folder("tuning")), "fp8", **limits)
    config = replace(config, dtype="bfloat16")
    monkeypatch.setattr(Card, "of", lambda device: card)

    def call(function, shapes, method, *_, timeout_s):
        seconds = contest(method)
        return {name: Times(rows, 1, seconds) for name, rows in entrants(shapes, method).items()}

    shapes = model_shapes(config, config.spec.shards(1)[0])
    child = SimpleNamespace(call=call)
    return tuning.time_candidates(child, config, shapes, None, (), lambda *_: None)


def test_a_candidate_wins_only_if_it_works_and_is_clearly_faster(monkeypatch):
    def contest(method):
        if method == "scaled_mm":
            raise IsolatedError("CUDA out of memory.\nAdvice", ("OutOfMemoryError",))
        return {"cudnn": 0.6, "pipelined_decode": 0.999}.get(method, 1.2)

    found = outcomes(monkeypatch, contest)
    assert [name for name, outcome in found.items() if outcome.won] == ["cudnn, from 2048 rows"]
    assert found["scaled_mm, 1 to 32 rows"].detail == "it failed: CUDA out of memory."
    assert found.keys() == {name for name in CANDIDATES if "grouped_mm" not in name}


def test_only_what_the_card_offers_is_tried(monkeypatch):
    found = outcomes(monkeypatch, lambda method: 0.5, Card(86, 72, 99 * 1024))
    methods = {CANDIDATES[name].method for name in found}
    assert methods == {"cudnn", "cudnn_context", "pipelined_decode"}


def test_those_that_find_no_time_lose(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def contest(method):
        clock.now += tuning.BUDGET_S
        return 0.5

    found = outcomes(monkeypatch, contest)
    assert {CANDIDATES[name].method for name in found if found[name].won} == {"scaled_mm"}
    assert "no time" in found["dependent_launch"].detail


def test_a_candidate_must_work_for_the_draft_too_but_is_timed_for_the_model(monkeypatch):
    def hold(trial, shapes, method):
        assert shapes != "a draft that it fails for", "elements differ"
        return shapes

    monkeypatch.setattr(trials, "_kernels", lambda *_: GpuKernels(torch.bfloat16, "meta", H100))
    monkeypatch.setattr(trials.contests, "hold", hold)
    assert trials.contest("the model", "cudnn", "a draft", [], "bfloat16", 1.0) == "the model"
    with pytest.raises(AssertionError, match="differ"):
        trials.contest("the model", "cudnn", "a draft that it fails for", [], "bfloat16", 1.0)


def test_a_rank_drops_a_winner_that_lost_on_another_and_nobody_is_warned():
    kernels = GpuKernels(torch.bfloat16, "meta", H100)
    kernels.prefer(["scaled_mm, 33 to 256 rows", "dependent_launch"])
    kernels.fall_back(["dependent_launch", "pipelined_decode"])
    card = kernels._card
    assert [rows for rows in (32, 33, 256, 257) if card.prefers("scaled_mm", rows)] == [33, 256]
    assert not card.launches_early and kernels.capturable
    assert list(notices.of_kernels(dict.fromkeys(CANDIDATES, "it did not win"))) == []


def test_a_record_keeps_every_failure_and_loss(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    won, lost = Outcome(True, "faster"), Outcome(False, "slower")
    records.write("a card", {"rope": "faults"}, {"a": won, "b": lost, "c": won})
    records.write("a card", {}, {"a": lost, "b": won})
    record = records.read("a card")
    assert record.failures == {"rope": "faults"}
    assert record.candidates == {"a": lost, "b": lost, "c": won}
    assert records.read("another") is None


def test_a_record_is_read_only_if_it_is_whole_and_of_this_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    records.write("a card", {}, {})
    path = records.path_of("a card")
    for content in path.read_text().replace('"version": 2', '"version": 1'), '{"version": 2':
        path.write_text(content)
        assert records.read("a card") is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # no folder can be made there
    records.write("a card", {}, {})
    assert records.read("a card") is None
