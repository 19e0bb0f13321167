"""A scheduler on a toy runner, and random lives for it."""

from collections import defaultdict, deque
from unittest import mock

from hypothesis import strategies as st

from shardwell.cluster.engine import cache_manager
from shardwell.cluster.engine.scheduler import FAULTS_TO_ISOLATE, Scheduler
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.engine.sequence import Failure
from shardwell.cluster.engine.speculation import Speculation
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from shardwell.workers.cache import CacheLayout, FullCache, Need, StateCache, WindowCache
from tests.support.toy_runner import ToyRunner, expected_output

VOCAB = 3  # so small that prefixes are shared and guesses come true
SPECULATIONS = [
    Speculation(20, 1, 3),
    Speculation(5, method="mtp"),
    Speculation(5, method="draft_model", balance_tokens=2, draft_share=0.01),
    Speculation(5, method="draft_model"),
]


class Rig:
    def __init__(self, store=None, **config):
        self.scheduler = Scheduler(SchedulerConfig(**{"max_model_len": 4096} | config))
        self.store, self.results, self.steps = store, deque(), []
        self.crash()
        self.tokens, self.ends, self.firsts = defaultdict(list), {}, {}

    def launch(self):
        if step := self.scheduler.schedule():
            assert len(step.tokens) <= self.scheduler.token_budget
            self.steps.append(step)
            self.results.append(self.runner.run(step))

    def commit(self):
        for id, output in self.scheduler.commit(self.results.popleft()) if self.results else ():
            assert id not in self.ends
            if isinstance(output, Failure):
                self.ends[id] = output.kind
                continue
            self.firsts.setdefault(id, output)
            self.tokens[id] += output.tokens
            if output.finish_reason:
                self.ends[id] = output.finish_reason

    def crash(self):
        layout, speculation = self.scheduler.config.cache, self.scheduler.config.speculation
        draft_model = speculation and speculation.method == "draft_model"
        self.runner = ToyRunner(VOCAB, layout, self.store, draft_model)
        self.results.clear()
        assert self.scheduler.restart(store=self.store and self.store.open(layout)) == []

    def finish(self, most=5000):
        for _ in range(most):
            self.launch()
            self.launch()
            if not self.scheduler.sequences and not self.results:
                host = self.scheduler.host
                for pool in self.scheduler.pool, *(host._pools if host else ()):
                    assert pool.available == pool.capacity
                return
            self.commit()
        raise AssertionError("some request never ended")


def request(prompt, max_tokens=8, adapter=None, owner=("", "", 0), **sampling):
    tenant, call, priority = owner
    sharing = {"tenant": tenant, "call": call, "priority": priority}
    return Request(list(prompt), Sampling(**sampling), max_tokens, adapter, **sharing)


requests = st.builds(
    lambda shared, own, max_tokens, adapter, seed, stops, scored, owner: request(
        [0] * shared + own,
        max_tokens,
        adapter,
        owner,
        seed=seed,
        stop_token_ids=stops,
        prompt_logprobs=scored,
    ),
    st.sampled_from([0, 15, 16, 33]),
    st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=20),
    st.sampled_from([0, 1, 2, 17, 40, 100]),
    st.sampled_from([None, None, "a"]),
    st.integers(0, 1),
    st.sampled_from([(), (), (), (2,)]),
    st.sampled_from([None, None, 0]),
    st.tuples(st.sampled_from("aab"), st.sampled_from(["", "x", "x"]), st.sampled_from([0, 0, 1])),
)
configs = st.fixed_dictionaries(
    {
        "num_blocks": st.sampled_from([5, 6, 9, 40]),
        "max_num_seqs": st.sampled_from([1, 3, 8]),
        "max_num_batched_tokens": st.sampled_from([1, 5, 16, 200]),
        "prefix_caching": st.booleans(),
        "unscaled_window": st.sampled_from([0, 0, 32, 41]),
        "speculation": st.sampled_from([None, *SPECULATIONS]),
    }
)
MISHAPS = ["abort", "crash", "fault", "suspect"]
events = st.sampled_from(["launch", "commit"] * 6 + ["add"] * 4 + MISHAPS)


FULL, WINDOW, STATE = FullCache(), WindowCache(20), StateCache(2)
KINDS = [[WINDOW], [WINDOW, FULL, WINDOW], [STATE, FULL, STATE], [FULL, WindowCache(16), STATE]]


def hybrid(kinds, **config):
    config = {"num_blocks": 2000, "max_num_batched_tokens": 64} | config
    return Rig(
        cache=CacheLayout.of([*map(Need, kinds)], config["max_num_batched_tokens"]), **config
    )


def live_through(config, todo, history):
    rig, added, aborted = Rig(**config), 0, set()
    for event in history + ["add"] * len(todo):
        if event == "add" and added < len(todo):
            assert rig.scheduler.add(added, todo[added]) is None
            added += 1
        elif event == "abort" and rig.scheduler.sequences:
            aborted.add(victim := min(rig.scheduler.sequences))
            rig.scheduler.abort(victim)
        elif event == "fault":
            rig.scheduler.blame(rig.scheduler.in_steps())
            rig.crash()
        elif event == "suspect" and added < len(todo):
            assert rig.scheduler.add(added, todo[added], fault_count=FAULTS_TO_ISOLATE) is None
            added += 1
        elif event == "damage":
            rig.store.damage(every=2)
        elif event == "squeeze":
            rig.store.short_of_memory ^= True
        elif event == "reset":
            rig.scheduler.reset_prefix_cache()
        elif event == "run":
            rig.launch(), rig.launch(), rig.commit()
        elif event in ("launch", "commit", "crash"):
            getattr(rig, event)()
    rig.finish()
    for id, asked in enumerate(todo):
        limits = rig.scheduler.config
        expected = expected_output(asked, VOCAB, limits.max_len, limits.unscaled_window)
        if id in aborted:
            assert rig.tokens[id] == expected[: len(rig.tokens[id])]
            continue
        assert rig.tokens[id] == expected
        assert rig.ends[id] in ("stop", "length")
        if asked.sampling.prompt_logprobs is not None:
            assert [-p.logprob for p in rig.firsts[id].prompt_logprobs] == asked.prompt[1:]


def live_with(kinds, config, todo, history):
    """The same with these kinds of cache, and states saved often."""
    if config["speculation"] and config["speculation"].method == "draft_model":
        kinds = [*kinds, FULL]  # its own layers
    cache = CacheLayout.of([*map(Need, kinds)], config["max_num_batched_tokens"])
    blocks = cache.request_blocks(16 * (config["num_blocks"] - 1)) + 1
    intervals = {"PROMPT_INTERVAL": 32, "ANSWER_INTERVAL": 32, "LEAST_SAVING": 16}
    with mock.patch.multiple(cache_manager, **intervals):
        live_through(
            config | {"cache": cache, "num_blocks": blocks, "max_model_len": 160}, todo, history
        )
