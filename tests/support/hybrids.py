"""One tour of all that the cache manager does to windows and states, held to transformers."""

import itertools
import os
import signal
from unittest import mock

from shardwell.cluster.engine import cache_manager
from shardwell.cluster.engine.drafting import DraftScheduler
from shardwell.cluster.engine.speculation import Speculation
from shardwell.cluster.gpu_check.sections.engine import _forbid_sync
from tests.support.drafts import drafting
from tests.support.engines import (
    assert_matches,
    hf_logits,
    hf_model,
    local_engine,
    prompt_of,
    request,
)

HYBRIDS = ["gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"]
#: Families that use the cache in yet other ways: shared pages, sinks, a latent, Mamba and chunks.
OTHER_CACHES = ["gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h", "llama4_text"]
#: For the emulator, whose interpreter runs a kernel's programs one by one.
_LIMITS = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 13}


def hf_greedy(model, asked):
    tokens = list(asked.prompt)
    for _ in range(asked.max_tokens):
        tokens.append(int(hf_logits(model, tokens)[-1].argmax()))
    return tokens


def tour_on_gpus(folder, size):
    """For a process under the emulator."""
    fields = {"device": "cuda", "kv_cache_memory_bytes": 4 << 20, **_LIMITS}
    fields |= {"host_store_bytes": 1 << 28, "watchdog": {"max_restarts": 1}}
    with local_engine(folder, size, **fields) as engine:
        _forbid_sync(engine.runner)
        Tour(engine, folder, length=18, tokens=3).run()
        assert engine.scheduler.counters.host_store_hits == 16  # in the recovery
        return engine.runner.num_replays


def answers(cases, **fields):
    """For each (folder, ``kv_cache_dtype``): two requests' logprobs, and the passes replayed."""
    requests, found = [request(prompt_of(length), 4, logprobs=0) for length in (15, 3)], []
    for folder, kv_cache_dtype in cases:
        cache = {"kv_cache_dtype": kv_cache_dtype, "kv_cache_memory_bytes": 4 << 20}
        with local_engine(folder, **_LIMITS, **cache, **fields) as engine:
            before, completions = engine.runner.num_replays, engine.generate(requests)
            logprobs = [entry.logprob for each in completions for entry in each.logprobs]
            found.append((logprobs, engine.runner.num_replays - before))
    return found


def answers_on_gpus(cases):
    """For a process under the emulator."""
    return answers(cases, device="cuda")


class Tour:
    """``length`` is that of its longer prompt, which should pass a block and any window."""

    def __init__(self, engine, folder, length=37, tokens=14):
        self.engine, self.model = engine, hf_model(folder)
        self.prompt, self.tokens = prompt_of(length), tokens

    def run(self, *chunk_sizes):
        self.chunks(*chunk_sizes)
        self.prefix_hit()
        self.preemption()
        self.speculation()
        self.recovery()

    def check(self, requests, completions=None):
        completions = completions or self.engine.generate(requests)
        for asked, completion in zip(requests, completions, strict=True):
            assert_matches(self.model, asked, completion)
        return completions

    def pair(self):
        return [
            request(self.prompt, self.tokens, logprobs=2, prompt_logprobs=0),
            request(prompt_of(len(self.prompt) // 3), self.tokens, logprobs=2),
        ]

    def chunks(self, *sizes):
        for size in sizes:
            self.engine.reset(max_num_batched_tokens=size)
            self.check(self.pair())

    def prefix_hit(self):
        # Else a state is saved only after a longer prompt, which an interpreter has no time for.
        with mock.patch.object(cache_manager, "LEAST_SAVING", 16):
            self.engine.reset()
            self.check([request(self.prompt, 1)])
            [hit] = self.check([request([*self.prompt, 5], 2, logprobs=2)])
        assert hit.cached_tokens == (len(self.prompt) - 1) // 16 * 16

    def preemption(self):
        """Two requests of a block each, in a cache that cannot give both a second."""
        blocks = self.engine.scheduler.config.cache.request_blocks
        self.engine.reset(num_blocks=2 * blocks(16) + 1)
        self.check([request(prompt_of(15, seed), 4, logprobs=2) for seed in (0, 1)])
        assert self.engine.scheduler.counters.preemptions

    def speculation(self):
        """Guesses that are right for one token, for all three, and for none, in turn."""
        asked, right = request(self.prompt, self.tokens + 4), itertools.cycle([1, 3, 0])
        answer = hf_greedy(self.model, asked)

        def look_up(drafter, seq, unverified):
            first = len(seq.tokens)
            if seq.computed > first:  # a step is in flight
                pairs = zip(unverified, answer[first:], strict=False)
                first += 1 + len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
            count, guesses = next(right), [*answer[first:], 0, 0, 0][:3]
            return guesses[:count] + [token ^ 1 for token in guesses[count:]]

        self.engine.reset(speculation=Speculation())
        with mock.patch.object(DraftScheduler, "_look_up", look_up), drafting(3):
            self.check([asked])
        counters = self.engine.scheduler.counters
        assert 0 < counters.accepted_draft_tokens < counters.draft_tokens

    @mock.patch.object(cache_manager, "LEAST_SAVING", 16)
    def recovery(self):
        """A rank is killed, or with one rank the group is formed again."""
        engine, requests = self.engine, self.pair()
        engine.reset()
        completions = [engine.submit(asked) for asked in requests]
        while len(completions[0].tokens) < 2:
            engine.step()
        if rank := len(engine.executor.workers) - 1:
            os.kill(engine.executor.workers[rank].identity.pid, signal.SIGKILL)
        else:
            engine.regroup()
        engine.generate()
        assert engine.executor.generation == 1
        self.check(requests, completions)
