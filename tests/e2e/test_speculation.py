"""Draft models and MTP heads: the drafts are theirs, and the answers are the model's."""

import os
import signal

import pytest

from shardwell.cluster.engine.followers import Followers
from shardwell.core.errors import CheckpointError
from shardwell.workers.checkpoint_check import check_checkpoint
from shardwell.workers.spec import read_spec
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import (
    Head,
    SmallModel,
    assert_drafts_match,
    drafting,
    recorded_drafts,
    speculation,
)
from tests.support.engines import local_engine, prompt_of, request, runner_config, tokens_of

HEADS = ["deepseek_v3", "glm4_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]


@pytest.fixture(scope="module")
def followers():
    with Followers(1) as pool:
        yield pool


def mixture(tokens=14):
    """At this temperature the noise often decides, so that even a random model's drafts hold."""
    return [
        request(prompt_of(21), tokens, seed=1, temperature=3),
        request(prompt_of(2), tokens, seed=2),
        request(prompt_of(40), tokens, seed=3, temperature=3, top_k=200),
        request(prompt_of(9), tokens, seed=4, temperature=1, logprobs=0),
    ]


def drafter(kind):
    if kind in HEADS:
        head = Head(kind)
        return head.folder, head
    return tiny_checkpoint(kind), SmallModel()


@pytest.mark.parametrize("kind", [*HEADS, "llama", "gemma3_text", "nemotron_h"])
def test_drafts_are_what_transformers_gives_and_change_no_token(kind):
    (folder, oracle), requests = drafter(kind), mixture()
    limits = {"max_num_batched_tokens": 16, "max_num_seqs": 3}
    with local_engine(folder, draft=oracle.draft, **limits) as engine:
        plain = tokens_of(engine, requests)
        with drafting(3, 2, 0, 1, 3), recorded_drafts() as records:
            assert tokens_of(engine, requests, speculation=speculation(engine)) == plain
        counters = engine.scheduler.counters
    assert 0 < counters.accepted_draft_tokens < counters.draft_tokens
    pairs = zip(requests, plain, strict=True)
    assert_drafts_match(oracle, records, {r.sampling.seed: r.prompt + out for r, out in pairs})


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_accepts_all_of_its_own_drafts(size, followers):
    """Also after a prefix hit, a preemption and a change of RoPE table."""
    folder = tiny_checkpoint()
    requests = [
        request(prompt_of(35), 30),
        request(prompt_of(35), 30, seed=1, temperature=0.9, top_p=0.9),
        request(prompt_of(1), 30, seed=2, temperature=1.2),
    ]
    with local_engine(folder, size, followers, draft=SmallModel(folder).draft) as engine:
        plain = tokens_of(engine, requests)
        with drafting(3):
            engine.reset(speculation=speculation(engine), num_blocks=9)
            for _ in range(2):
                completions = engine.generate(requests)
                assert [each.tokens for each in completions] == plain
        counters = engine.scheduler.counters
    assert counters.preemptions and counters.prefix_cache_hits
    assert counters.accepted_draft_tokens == counters.draft_tokens > 100


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mistral"])
def test_a_recovery_changes_no_token_and_drafts_go_on(kind, followers):
    (folder, oracle), requests = drafter(kind), mixture(40)
    fields = {"draft": oracle.draft, "host_store_bytes": 1 << 26, "watchdog": {"max_restarts": 1}}
    with local_engine(folder) as engine:
        plain = tokens_of(engine, requests)
    with local_engine(folder, 2, followers, **fields) as engine, drafting(3):
        engine.reset(speculation=speculation(engine))
        completions = [engine.submit(asked) for asked in requests]
        while len(completions[0].tokens) < 14:
            engine.step()
        accepted = engine.scheduler.counters.accepted_draft_tokens
        os.kill(engine.executor.workers[1].identity.pid, signal.SIGKILL)
        engine.generate()
        assert engine.executor.generation == 1
        assert [each.tokens for each in completions] == plain
        assert engine.scheduler.counters.accepted_draft_tokens > accepted > 0


def test_a_checkpoint_is_checked_with_its_head():
    head, without = Head("glm4_moe"), tiny_checkpoint("glm4_moe")
    check_checkpoint(runner_config(head.folder, draft=head.draft), lambda *_: None)
    check_checkpoint(runner_config(head.folder), lambda *_: None)
    with pytest.raises(CheckpointError, match="has no MTP head"):
        check_checkpoint(runner_config(without, draft=read_spec(without).mtp), lambda *_: None)
