"""Continuous batching under one token budget.

There is no prefill or decode phase: in each step, every running request's ``computed`` count
catches up with its tokens as far as the budget allows. ``schedule`` may run one step ahead of
``commit``. Nothing that a step produces counts until it is committed, so after a fault
``restart`` only has to forget the blocks, and requests take what the host store has of them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from shardwell.cluster.engine.cache_manager import CacheManager, StateCheckpoint
from shardwell.cluster.engine.commits import RowCommitter
from shardwell.cluster.engine.drafting import Drafts, DraftScheduler
from shardwell.cluster.engine.fair_queue import FairQueue
from shardwell.cluster.engine.host_cache import Distrust, HostCache, StoreContents
from shardwell.cluster.engine.scheduler_config import SchedulerConfig
from shardwell.cluster.engine.sequence import Failure, Grammar, Sequence
from shardwell.cluster.protocol import Delta, Request
from shardwell.cluster.status import Counters, Load, Stage
from shardwell.core.protocol import LAST_SAMPLED, LateMasks, Step, StepResult
from shardwell.kernels.shapes import BLOCK_SIZE

#: A request that was in this many failed steps runs alone.
FAULTS_TO_ISOLATE = 2
FAULTS_TO_FAIL = 4
#: How far past its last fault an answer must get to lose its fault count. A prefill only has to
#: get through the chunks that were in flight.
TOKENS_TO_CLEAR = 4

NON_FINITE = (
    "The model produced NaN or infinity for this request, so no token was sampled. The likely "
    "cause is a float16 overflow (set dtype: bfloat16) or a damaged or badly quantised checkpoint "
    "or adapter (download it again, or try the unquantised one)."
)

Output = tuple[int, Delta | Failure]


@dataclass
class _Flight:
    step: Step
    sequences: list[Sequence] = field(default_factory=list)  # by row
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    loading: list[Sequence] = field(default_factory=list)  # admitted in it, with no row yet
    drafts: Drafts | None = None  # None unless the drafter was asked


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """The clock only measures queue times. No decision depends on it."""
        self.config = config
        self._clock = clock
        self.token_budget = config.max_num_batched_tokens
        self.counters = Counters()
        self.sequences: dict[int, Sequence] = {}
        self._waiting = FairQueue()
        self._running: list[Sequence] = []  # oldest first
        self._steps = 0
        self._distrust = Distrust()
        self._forget_workers(None)

    def _forget_workers(self, store: StoreContents | None) -> None:
        config, self.host = self.config, None
        if store and config.can_skip_tokens:
            self.host, self._distrust = HostCache(store, self._distrust), Distrust()
        self._cache = CacheManager(
            config.cache,
            config.num_blocks,
            config.reuses_prefixes,
            self.host,
            config.max_num_batched_tokens,
            self.counters,
        )
        self.pool = self._cache.pool
        self._committer = RowCommitter(self._cache, self.counters, config.reuses_prefixes)
        self._drafter = config.speculation and DraftScheduler(config.speculation, self._cache)
        self._flights: deque[_Flight] = deque()
        self._free_slots = list(reversed(range(self.config.max_num_seqs)))
        self._released: list[int] = []
        self._lockstep = False  # the next step cannot be planned before this one's result
        self._refused: dict[int, int] = {}  # requests that did not fit, and ``pool.releases`` then
        self._fair_at = -1  # the queue's version when nobody was over their share

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def add(
        self,
        id: int,
        request: Request,
        output: Iterable[int] = (),
        grammar: Grammar | None = None,
        fault_count: int = 0,
    ) -> Failure | None:
        """Queue a valid request. With ``output``, it resumes after those tokens."""
        seq = Sequence(id, request, output, self.config.max_len)
        if failure := self._misfit(seq):
            return failure
        seq.grammar = grammar
        seq.fault_count, seq.clear_at = fault_count, len(seq.tokens) + TOKENS_TO_CLEAR
        seq.fault_position = len(seq.tokens) if fault_count else 0
        sampling = request.sampling
        if not self.config.prefix_caching:  # it finds only its own entries, under any driver
            seq.salt = f"{request.call or id}/{sampling.seed}"
        if sampling.pools and self.config.pooling:
            seq.pools_every_token = self.config.pooling.runs_whole_prompt
        self.sequences[id], seq.queued_at = seq, self._clock()
        self._enqueue(seq, front=bool(fault_count) or len(seq.tokens) > seq.prompt_len)
        return None

    def abort(self, id: int) -> None:
        if seq := self.sequences.get(id):
            self._retire(seq)

    def schedule(self) -> Step | None:
        """The next step, or None if there is nothing to run before the next ``commit``."""
        if self._flights and (self._lockstep or len(self._flights) > 1):
            return None
        if self._suspect_waits():
            if self._flights:
                return None
            self._requeue_all()
        elif self._waiting and (victim := self._unfair_holder()):
            if self._flights:
                return None
            self.counters.preemptions += self._has_a_slot()  # it counts a shortage of cache
            self._running.remove(victim)
            self._requeue(victim)
        self._lockstep = False
        flight = _Flight(Step(self._steps, [], [], [], []))
        step = flight.step
        prefilling = self._schedule_decodes(flight)
        num_decodes = len(step.slots)
        self._schedule_prefills(flight, prefilling)
        unverified = (self._flights and self._flights[0].drafts) or {}
        if unverified:
            step.provisional = [i for i, seq in enumerate(flight.sequences) if seq in unverified]
        # Beside a prompt's chunk no arithmetic is idle, so a draft would cost what a token does.
        if self._drafter and len(step.slots) == num_decodes > 0:
            room, budget = partial(self._room, step), self.token_budget
            flight.drafts = self._drafter.fill(step, flight.sequences, unverified, room, budget)
        if self.host:
            self.host.fill(step, alone=not self._flights)
            self._lockstep |= bool(step.unsampled) and self.host.contents.synchronous
        if not (step.slots or step.store):
            return None
        step.released, self._released = self._released, []
        self._steps += 1
        self._flights.append(flight)
        return step

    def late_masks(self) -> LateMasks | None:
        """Call after each ``commit``, and send what it gives before any further step."""
        if not self._flights or not (rows := self._flights[0].step.late_masks):
            return None
        sequences = ((row, self._flights[0].sequences[row]) for row in rows)
        masks = (
            (row, seq.grammar.mask()) for row, seq in sequences if seq.grammar and not seq.done
        )
        return LateMasks({row: mask for row, mask in masks if mask is not None})

    def _suspect_waits(self) -> bool:
        """Whether the next request is suspected of faults, so that the others must make way."""
        first = self._waiting.first
        if first is None or not self._running:
            return False
        return first.fault_count >= FAULTS_TO_ISOLATE > self._running[0].fault_count

    def _unfair_holder(self) -> Sequence | None:
        """If the next request has no room, one that should give its own up."""
        first, queue = self._waiting.first, self._waiting
        if first is None or self._fair_at == queue.version:
            return None
        if self._has_a_slot() and first.id not in self._refused:
            return None
        holders, surplus = queue.over_its_share(self._running)
        if surplus and self._has_a_slot():
            # It lacks blocks. Taking some must be enough, and leave the holder as many as it gets.
            blocks, free = self.config.cache.request_blocks, self.pool.available
            needed, held = blocks(len(first.tokens)), [blocks(len(seq.tokens)) for seq in holders]
            if free + sum(held[:surplus]) < needed or free + sum(held) < 2 * needed:
                surplus = 0
        if not surplus:
            self._fair_at = queue.version
            return None
        return holders[0]

    def _has_a_slot(self) -> bool:
        return bool(self._free_slots) and len(self._running) < self.token_budget

    def _schedule_decodes(self, flight: _Flight) -> list[Sequence]:
        """One token for each request that has caught up. Returns those that have not."""
        step, prefilling, waiting = flight.step, [], len(self._waiting)
        sequences, slots, starts = flight.sequences, step.slots, step.starts
        counts, tokens = step.counts, step.tokens
        for seq in self._running:
            position, known = seq.computed, len(seq.tokens)
            if position >= seq.num_allocated_tokens and not self._allocate_next(seq, flight):
                continue
            if position < known - 1:
                prefilling.append(seq)
            else:
                sequences.append(seq)
                slots.append(seq.slot)
                starts.append(position)
                counts.append(1)
                tokens.append(seq.tokens[position] if position < known else LAST_SAMPLED)
                seq.computed = position + 1
                if seq.grammar or seq.fault_count:
                    self._prepare_draw(seq, step)
        if len(self._waiting) > waiting:  # some were preempted
            self._running = [seq for seq in self._running if seq.slot >= 0]
        return prefilling

    def _allocate_next(self, seq: Sequence, flight: _Flight) -> bool:
        """Make room for one more position, if need be at the cost of the youngest requests."""
        if seq.slot < 0 or seq.loading:
            return False
        if seq.computed >= seq.end or self._cache.waits_for_commit(seq):
            return False
        outgrew_rope = not seq.scaled_rope and seq.computed >= self.config.unscaled_window
        while outgrew_rope or not self._cache.prepare(seq, flight.step, flight.checkpoints):
            if self._flights:
                # Preempt only between steps: a result may free blocks, and none is then left stale.
                self._lockstep = True
                return False
            youngest = next(other for other in reversed(self._running) if other.slot >= 0)
            self._requeue(seq if outgrew_rope else youngest)
            self.counters.preemptions += not outgrew_rope
            if seq.slot < 0:
                return False
        self._set_limit(seq)
        return True

    def _grow(self, seq: Sequence, step: Step, length: int) -> int:
        """Allocate for up to ``length`` positions. Returns how far it can then run."""
        if length > seq.num_allocated_tokens:
            self._cache.grow(seq, step, length)
            self._set_limit(seq)
        return seq.num_allocated_tokens

    def _set_limit(self, seq: Sequence) -> None:
        seq.num_allocated_tokens = min(self._cache.limit(seq), self._horizon(seq))

    def _horizon(self, seq: Sequence) -> int:
        return seq.end if seq.scaled_rope else min(seq.end, self.config.unscaled_window)

    def _prepare_draw(self, seq: Sequence, step: Step) -> None:
        """For the step's last row, if it has a grammar or is a suspect."""
        row = len(step.slots) - 1
        if seq.fault_count:
            self._lockstep = True  # its next step cannot be planned without this one's token
        if seq.grammar and step.tokens[-1] == LAST_SAMPLED:
            step.late_masks.append(row)
        elif seq.grammar and (mask := seq.grammar.mask()) is not None:
            step.masks[row] = mask

    def _room(self, step: Step, seq: Sequence, wanted: int) -> int:
        """For drafts, which take only blocks that are free."""
        end = min(seq.computed + wanted, self._horizon(seq))
        return min(end, self._grow(seq, step, end)) - seq.computed

    def _schedule_prefills(self, flight: _Flight, prefilling: list[Sequence]) -> None:
        """Spend the rest of the budget on running prompts, and then on the queue.

        A prompt longer than the whole budget leaves up to half to the short ones behind it.
        """
        step, queue = flight.step, deque(prefilling)
        long: Sequence | None = None
        held = 0
        while (spare := self.token_budget - len(step.tokens) - held) > 0:
            seq = queue.popleft() if queue else self._admit(step, short_only=long is not None)
            if seq is None:
                break
            if seq.loading:
                flight.loading.append(seq)
                continue
            if len(seq.tokens) - seq.computed <= self.token_budget:
                self._add_chunk(flight, seq, spare)
            elif long is None:
                long, held = seq, (spare + 1) // 2
        if long:
            self._add_chunk(flight, long, self.token_budget - len(step.tokens))

    def _add_chunk(self, flight: _Flight, seq: Sequence, most: int) -> None:
        step, row = flight.step, len(flight.sequences)
        start = seq.computed
        end = min(start + min(most, self._cache.max_chunk), len(seq.tokens))
        end = seq.computed = min(end, self._grow(seq, step, end))
        flight.sequences.append(seq)
        step.slots.append(seq.slot)
        step.starts.append(start)
        step.counts.append(end - start)
        step.tokens += seq.tokens[start:end]
        if seq.scoring and (targets := seq.tokens[start + 1 : end + 1]):
            step.targets[row] = targets
        if end < len(seq.tokens):
            step.unsampled.append(row)
            step.next_tokens[row] = seq.tokens[end]
        elif seq.grammar or seq.fault_count:
            self._prepare_draw(seq, step)

    def _admit(self, step: Step, short_only: bool) -> Sequence | None:
        """Start the first waiting request if it fits, or else another tenant's."""
        if not self._has_a_slot() or (first := self._waiting.first) is None:
            return None
        if (
            self._running
            and max(first.fault_count, self._running[0].fault_count) >= FAULTS_TO_ISOLATE
        ):
            return None
        for seq in self._waiting.heads():
            length = len(seq.tokens)
            if short_only and length > self.token_budget:
                continue
            # One that waits for blocks is passed by at most its own size, so it cannot starve.
            passing = seq is not first and first.id in self._refused
            if passing and first.passed_by + length > len(first.tokens):
                continue
            if self._refused.get(seq.id) != self.pool.releases and self._start(seq, step):
                first.passed_by += length * passing
                return seq
        return None

    def _start(self, seq: Sequence, step: Step) -> bool:
        seq.use_rope(scaled=len(seq.tokens) > self.config.unscaled_window)
        if self._cache.awaits_loads(seq):
            return False
        seq.slot = self._free_slots[-1]
        if not self._cache.admit(seq, step):
            seq.slot, self._refused[seq.id] = -1, self.pool.releases
            return False
        self._free_slots.pop()
        self._waiting.start(seq)
        self._running.append(seq)
        self._refused.pop(seq.id, None)
        if seq.queue_s is None:
            seq.queue_s = self._clock() - seq.queued_at
        if not seq.loading:
            self._set_limit(seq)
        seq.scores = []
        if len(seq.tokens) == seq.prompt_len:
            # What it takes up again after a preemption or a fault is its own work.
            found = seq.computed * self.config.reuses_prefixes
            seq.cached_tokens = (
                found if seq.cached_tokens is None else min(found, seq.cached_tokens)
            )
        step.new_requests.append(seq.new_request())
        return True

    def commit(self, result: StepResult, seconds: float | None = None) -> list[Output]:
        """Accept the result of the oldest step in flight. Its time sets the length of drafts."""
        flight = self._flights.popleft()
        step, outputs = flight.step, list[Output]()
        assert step.id == result.id
        if self._drafter and flight.drafts is not None and seconds is not None:
            self._drafter.observe(step, seconds)
        for seq in self._cache.commit_loads(result.store) if result.store else ():
            self._running.remove(seq)
            self._requeue(seq)
        for row in result.non_finite:
            if not (seq := flight.sequences[row]).done:
                self._cache.distrust(seq)
                self._retire(seq)
                self.counters.non_finite_requests += 1
                outputs.append((seq.id, Failure("non_finite", NON_FINITE)))
        for checkpoint in flight.checkpoints:
            self._cache.commit_checkpoint(checkpoint)
        deltas, eventful = self._committer.commit(step, flight.sequences, result)
        outputs += deltas
        for seq, delta in eventful:
            outputs.append((seq.id, self._conclude(seq, delta)))
        return outputs

    def _conclude(self, seq: Sequence, delta: Delta) -> Delta | Failure:
        """End a request if its new tokens say so, or clear it of its faults."""
        if seq.grammar and seq.grammar.error:
            self._retire(seq)
            return Failure("generation", f"Structured output failed: {seq.grammar.error}")
        if delta.finish_reason:
            self._retire(seq)
        elif seq.fault_count and len(seq.tokens) >= seq.clear_at:
            isolated, seq.fault_count = seq.fault_count >= FAULTS_TO_ISOLATE, 0
            if isolated:  # make way for the next suspect
                self._requeue_all()
        return delta

    def in_steps(self) -> list[Sequence]:
        """Those in either step in flight: a GPU launches the second before the first is done."""
        sequences = (seq for flight in self._flights for seq in flight.sequences + flight.loading)
        return [seq for seq in dict.fromkeys(sequences) if not seq.done]

    def blame(self, suspects: Iterable[Sequence]) -> None:
        for seq in suspects:
            seq.fault_count += 1
            seq.clear_at = len(seq.tokens) + TOKENS_TO_CLEAR
            seq.fault_position = max(seq.fault_position, seq.computed)

    def distrust_recent_saves(self) -> None:
        """Before ``restart``, if a device has faulted: it may have written anywhere."""
        if self.host:
            self._distrust |= self.host.recent_saves()

    def reset_prefix_cache(self) -> None:
        self._cache.uncache_all()
        self._distrust |= Distrust(everything=self.host is None)  # between two groups

    def restart(
        self, config: SchedulerConfig | None = None, store: StoreContents | None = None
    ) -> list[Output]:
        """Forget all that the workers held. Returns the requests that cannot go on."""
        self._requeue_all()
        if self.host:
            self._distrust |= self.host.unsettled_drops()
        self.config = config or self.config
        self._forget_workers(store)
        failed = list[Output]()
        for seq in self._waiting:
            seq.max_len = min(seq.max_len, self.config.max_len)
            if failure := self._misfit(seq):
                self._retire(seq)
                failed.append((seq.id, failure))
        return failed

    def _misfit(self, seq: Sequence) -> Failure | None:
        needed = len(seq.tokens) + (seq.request.max_tokens > 0)
        if needed <= self.config.max_len:
            return None
        return Failure(
            "generation",
            f"This request needs {needed} tokens of context, "
            f"and the replica now has room for {self.config.max_len}.",
        )

    def _requeue_all(self) -> None:
        for seq in reversed(self._running):
            self._requeue(seq)
        self._running = []

    def _vacate(self, seq: Sequence) -> None:
        self._cache.free(seq)
        self._waiting.stopped(seq)
        self._free_slots.append(seq.slot)
        self._released.append(seq.slot)
        seq.slot, seq.num_allocated_tokens = -1, 0
        seq.computed = len(seq.tokens)  # so that a pass over the running ones now skips it

    def _requeue(self, seq: Sequence) -> None:
        self._vacate(seq)
        self._enqueue(seq, front=True)

    def _enqueue(self, seq: Sequence, front: bool) -> None:
        self._waiting.push(seq, front, isolated=seq.fault_count >= FAULTS_TO_ISOLATE)

    def _retire(self, seq: Sequence) -> None:
        seq.done = True
        del self.sequences[seq.id]
        if seq in self._waiting:
            self._waiting.remove(seq)
            self._refused.pop(seq.id, None)
        else:
            self._running.remove(seq)
            self._vacate(seq)

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_blocks=self.pool.capacity,
            kv_blocks_used=self.pool.capacity - self.pool.available,
            token_budget=self.token_budget,
            host_store_tokens=self.host.tokens if self.host else 0,
            prefills=[
                Stage("prefill", seq.num_cached_blocks * BLOCK_SIZE, len(seq.tokens))
                for seq in self._running
                if len(seq.tokens) - seq.num_cached_blocks * BLOCK_SIZE
                > self.token_budget + BLOCK_SIZE
            ],
        )
