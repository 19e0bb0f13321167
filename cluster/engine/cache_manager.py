"""Gives requests their blocks in every cache group, from one pool, and finds cached prefixes.

Full groups keep every block. Window groups free what a request has passed. A state group holds one
running state for each request, which steps update in place, so a copy of it is saved as a
checkpoint wherever a later request may want it.

The host store, if there is one, is a second tier: what the pool lacks is looked for there.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from shardwell.cluster.engine.block_pool import BlockPool
from shardwell.cluster.engine.host_cache import HostCache
from shardwell.cluster.engine.sequence import Sequence
from shardwell.cluster.status import Counters
from shardwell.core.protocol import Step, StoreEntry, StoreReport
from shardwell.kernels.shapes import BLOCK_SIZE, PADDING_BLOCK
from shardwell.workers.cache import (
    CacheKind,
    CacheLayout,
    FullCache,
    StateCache,
    WindowCache,
    blocks_for,
)

# A state is as large as the keys and values of thousands of tokens, so checkpoints are sparse.
#: In tokens: within a prompt, and within an answer, of which only the latest is kept.
PROMPT_INTERVAL = 4096
ANSWER_INTERVAL = 256
#: A checkpoint that would save less than this is not worth ending a chunk for.
LEAST_SAVING = 64

_NEVER = 1 << 62


@dataclass(frozen=True)
class StateCheckpoint:
    """A copy of a request's state before the token at ``position``, in a step not yet committed."""

    seq: Sequence
    position: int
    blocks: list[int]


class CacheManager:
    """Methods that take a ``step`` add to it what the workers must be told."""

    def __init__(
        self,
        layout: CacheLayout,
        num_blocks: int,
        prefix_caching: bool,
        host: HostCache | None = None,
        token_budget: int = PROMPT_INTERVAL,
        counters: Counters | None = None,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.host = host
        self.pool.on_allocate = host.overwrite if host else None
        self._counters = counters or Counters()
        self._layout = layout
        self._caching = prefix_caching
        groups = list(enumerate(layout.groups))
        self._paged = [(at, kind) for at, kind in groups if not isinstance(kind, StateCache)]
        self._full_groups = [at for at, kind in groups if isinstance(kind, FullCache)]
        self._windows = [(at, kind) for at, kind in groups if isinstance(kind, WindowCache)]
        self._states = [(at, kind) for at, kind in groups if isinstance(kind, StateCache)]
        kinds = list(enumerate(layout.kinds))
        self._paged_kinds = kinds[: len(kinds) - bool(self._states)]
        self._state_kind = len(kinds) - 1
        # With a store, a prefill goes on from its last checkpoint after a fault.
        chunk = max(token_budget // BLOCK_SIZE * BLOCK_SIZE, ANSWER_INTERVAL)
        self._prompt_interval = min(chunk, PROMPT_INTERVAL) if host else PROMPT_INTERVAL
        self._one_full_group = layout.groups == (FullCache(),)
        self._state_blocks = sum(kind.num_blocks for _, kind in self._states)
        #: The longest chunk that leaves a window room for the next one, so that steps overlap.
        self.max_chunk = max(layout.lookahead // 2, 1) if self._windows else _NEVER

    def admit(self, seq: Sequence, step: Step) -> bool:
        """Start it in its slot after its longest cached prefix, or else change nothing.

        Full groups get blocks for all the tokens that it has. Taking them at once is what keeps
        long prompts from preempting each other for ever.
        """
        shared = self._shared_blocks(seq)
        hit = next(count for count in range(shared, -1, -1) if self._can_resume(seq, count))
        # A checkpoint needs room beside the running state, which a small cache may never have.
        empty = self.pool.available == self.pool.capacity
        if not (self._claim(seq, hit, step) or (empty and self._claim(seq, 0, step))):
            return False
        if self._states and (self._caching or self.host):
            # One is where it diverges from the cached prefix, as later prompts often do too.
            last = (len(seq.tokens) - 1) // BLOCK_SIZE * BLOCK_SIZE
            wanted = {shared * BLOCK_SIZE, last, *range(0, last, self._prompt_interval)}
            worth = (position for position in wanted if position >= seq.computed + LEAST_SAVING)
            seq.checkpoints = sorted(worth, reverse=True)
            self._plan_checkpoint(seq, last)
        return True

    def awaits_loads(self, seq: Sequence) -> bool:
        """Whether another request is loading the start of what it needs, and will share it."""
        if not (self._caching and self.host and self.host.loading):
            return False
        _, kind = self._paged_kinds[0]
        missing = (i for i in range(seq.reusable_blocks()) if not self._cached(seq, kind, i))
        return (first := next(missing, None)) is not None and self.host.is_loading(
            (0, seq.key(first))
        )

    def commit_loads(self, report: StoreReport) -> list[Sequence]:
        """Returns the requests whose entries proved damaged."""
        assert self.host
        loaded = self.host.commit(report)
        for load in loaded.whole:
            for block, key in zip(load.entry.blocks, load.cache_keys, strict=False):
                self.pool.cache(block, key)
        self._counters.host_store_damaged += len(loaded.damaged)
        return loaded.damaged

    def prepare(self, seq: Sequence, step: Step, checkpoints: list[StateCheckpoint]) -> bool:
        """Get it ready to run from ``seq.computed``. False if it has no block for that position."""
        if self._one_full_group and self.pool.available and seq.computed == self._allocated(seq):
            # Most models' whole case, and it comes up for a sixteenth of every step's rows.
            seq.tables[0].append(block := self.pool.allocate())
            step.new_blocks.append((seq.slot, 0, [block]))
            return True
        self.grow(seq, step, seq.computed + 1)
        if self._allocated(seq) <= seq.computed:
            return False
        if seq.checkpoints and seq.checkpoints[-1] == seq.computed:
            self._plan_checkpoint(seq, seq.checkpoints.pop())
            if blocks := self._save_state(seq, step):
                checkpoints.append(StateCheckpoint(seq, seq.computed, blocks))
        return True

    def waits_for_commit(self, seq: Sequence) -> bool:
        """Whether its windows are as far ahead of its committed tokens as they may be."""
        return bool(self._windows) and seq.computed >= self._window_limit(seq)

    def grow(self, seq: Sequence, step: Step, length: int) -> None:
        """Allocate blocks for up to ``length`` positions, as far as the pool allows."""
        pool, tables = self.pool, seq.tables
        wanted = blocks_for(min(length, self._window_limit(seq)) if self._windows else length)
        if len(self._paged) > 1:  # the groups grow abreast, so that none takes what another needs
            held = [len(tables[group]) for group, _ in self._paged]
            while sum(max(wanted - count, 0) for count in held) > pool.available:
                wanted -= 1
        for group, _ in self._paged:
            if (count := min(wanted - len(tables[group]), pool.available)) > 0:
                blocks = [pool.allocate() for _ in range(count)]
                tables[group] += blocks
                step.new_blocks.append((seq.slot, group, blocks))

    def limit(self, seq: Sequence) -> int:
        """The position up to which it can run without another call of ``prepare``."""
        allocated = self._allocated(seq)
        return min(allocated, seq.checkpoints[-1]) if seq.checkpoints else allocated

    def note_drafted(self, seq: Sequence, start: int = 0) -> None:
        """Later requests may use what a draft model has filled of its blocks, from ``start`` on."""
        stop = min(seq.draft_computed // BLOCK_SIZE, seq.num_cached_blocks)
        for group in self._full_groups:
            self.pool.drafted.update(seq.tables[group][start // BLOCK_SIZE : stop])

    def draft_prefix(self, seq: Sequence) -> int:
        """How much of its cached prefix a draft model has run already."""
        first, drafted = seq.draft_computed // BLOCK_SIZE, self.pool.drafted
        for index in range(first, seq.resumed_at // BLOCK_SIZE):
            if any(seq.tables[group][index] not in drafted for group in self._full_groups):
                return index * BLOCK_SIZE
        return seq.resumed_at

    def commit(self, seq: Sequence, end: int) -> None:
        """Its first ``end`` positions are final: cache their blocks, and trim its windows."""
        before, seq.num_cached_blocks = seq.num_cached_blocks, end // BLOCK_SIZE
        for index in range(before, seq.num_cached_blocks) if self._caching else ():
            for group, _ in self._paged:
                self.pool.cache(seq.tables[group][index], seq.key(index, group))
        if self.host:
            self._offer(self.host, seq, range(before, seq.num_cached_blocks))
        for group, window in self._windows:
            passed = slice(
                *(window.first_block(n * BLOCK_SIZE) for n in (before, seq.num_cached_blocks))
            )
            if blocks := seq.tables[group][passed]:
                self.pool.release(blocks)
                seq.tables[group][passed] = [PADDING_BLOCK] * len(blocks)

    def _offer(self, host: HostCache, seq: Sequence, indices: range) -> None:
        for number, kind in self._paged_kinds:
            for index in indices:
                blocks = [seq.tables[group][index] for group in kind.groups]
                host.offer(seq, number, index, seq.key(index), blocks)
            if isinstance(window := kind.cache, WindowCache):
                ends = (window.first_block(n * BLOCK_SIZE) for n in (indices.start, indices.stop))
                host.release(seq, number, range(*ends))

    def commit_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        seq, count = checkpoint.seq, checkpoint.position // BLOCK_SIZE
        if not seq.done:  # else it may hold NaN, or follow a token that was never sent
            outdated = 0
            if checkpoint.position > seq.prompt_len:
                outdated, seq.answer_checkpoint = seq.answer_checkpoint, count
                self._uncache(self._state_keys(seq, outdated))
            keys = self._state_keys(seq, count) if self._caching else ()
            for block, key in zip(checkpoint.blocks, keys, strict=False):
                self.pool.cache(block, key)
            if self.host:
                replaces = seq.key(outdated - 1) if 0 < outdated < count else None
                key = seq.key(count - 1)
                self.host.offer(seq, self._state_kind, 0, key, checkpoint.blocks, replaces)
        self.pool.release(checkpoint.blocks)

    def distrust(self, seq: Sequence) -> None:
        """It produced NaN, so all that is cached for its tokens goes."""
        for count in range(1, seq.num_cached_blocks + 1):
            self._uncache(seq.key(count - 1, group) for group, _ in self._paged)
            self._uncache(self._state_keys(seq, count))
            if self.host:
                for kind in range(len(self.host.contents.slots)):
                    self.host.drop(kind, seq.key(count - 1))

    def uncache_all(self) -> None:
        self.pool.uncache_all()
        if self.host:
            self.host.clear()

    def free(self, seq: Sequence) -> None:
        if seq.draft_computed:
            self.note_drafted(seq)
        # Steps run in order, so a step in flight is done with these before their next user starts.
        for table in seq.tables:
            self.pool.release([block for block in table if block != PADDING_BLOCK])
        seq.tables, seq.checkpoints, seq.draft_computed = [], [], 0
        if self.host:
            self.host.free(seq)

    def _cached(self, seq: Sequence, kind: CacheKind, index: int) -> bool:
        return all(seq.key(index, group) in self.pool for group in kind.groups)

    def _found(self, seq: Sequence, number: int, kind: CacheKind, index: int) -> bool:
        """In either tier."""
        stored = self.host is not None and (number, seq.key(index)) in self.host
        return stored or self._cached(seq, kind, index)

    def _shared_blocks(self, seq: Sequence) -> int:
        """How many of its leading blocks all full groups have."""
        most, (number, kind) = seq.reusable_blocks(), self._paged_kinds[0]
        if not (self._caching or self.host):
            return 0
        indices = range(most if isinstance(kind.cache, FullCache) else 0)
        return next((i for i in indices if not self._found(seq, number, kind, i)), most)

    def _can_resume(self, seq: Sequence, count: int) -> bool:
        """Whether windows and states have what the token after ``count`` blocks needs."""
        if not all(key in self.pool for key in self._state_keys(seq, count)) and not (
            self.host and (self._state_kind, seq.key(count - 1)) in self.host
        ):
            return False
        return all(
            self._found(seq, number, kind, index)
            for number, kind in self._paged_kinds
            if isinstance(kind.cache, WindowCache)
            for index in reversed(range(kind.cache.first_block(count * BLOCK_SIZE), count))
        )

    def _claim(self, seq: Sequence, hit: int, step: Step) -> bool:
        pool, position = self.pool, hit * BLOCK_SIZE
        ahead = min(len(seq.tokens), position + self._layout.lookahead)
        tables: dict[int, list[int | None]] = {}  # None for a block to allocate
        for _, kind in self._paged_kinds:
            assert not isinstance(kind.cache, StateCache)
            first = kind.cache.first_block(position)
            cached = {index for index in range(first, hit) if self._cached(seq, kind, index)}
            length = len(seq.tokens) if isinstance(kind.cache, FullCache) else ahead
            for group in kind.groups:
                tables[group] = [PADDING_BLOCK] * first
                tables[group] += [
                    pool.find(seq.key(index, group)) if index in cached else None
                    for index in range(first, blocks_for(length))
                ]
        tables |= {group: [None] * kind.num_blocks for group, kind in self._states}
        keys = list(self._state_keys(seq, hit))
        checkpoint = list(map(pool.find, keys)) if all(key in pool for key in keys) else []
        found = [block for table in tables.values() for block in table if block]
        if not pool.claim(found + checkpoint, sum(table.count(None) for table in tables.values())):
            return False
        seq.tables = []
        for group, wanted in sorted(tables.items()):
            seq.tables.append([pool.allocate() if block is None else block for block in wanted])
            step.new_blocks.append((seq.slot, group, list(seq.tables[group])))
        if checkpoint:
            step.restores += zip(checkpoint, self._running_state(seq), strict=True)
            pool.release(checkpoint)
        seq.num_cached_blocks, seq.computed, seq.resumed_at = hit, position, position
        if self.host and hit:
            self._fetch(self.host, seq, tables, has_state=len(checkpoint) == len(keys))
        return True

    def _fetch(
        self, host: HostCache, seq: Sequence, found: dict[int, list[int | None]], has_state: bool
    ) -> None:
        """Load what the pool lacked of its prefix, and save what the store lacks."""
        hit, unsaved, loaded = seq.num_cached_blocks, [], set[int]()
        for number, kind in self._paged_kinds:
            for index, block in enumerate(found[kind.groups[0]][:hit]):
                if block == PADDING_BLOCK:
                    continue
                key, blocks = seq.key(index), [seq.tables[group][index] for group in kind.groups]
                if (slot := host.hold(seq, number, index, key)) is None:
                    unsaved.append((number, index, key, blocks))
                elif block is None:
                    keys: list[Hashable] = [seq.key(index, group) for group in kind.groups]
                    host.load(seq, StoreEntry(number, slot, key, blocks), keys * self._caching)
                    loaded.add(index)
        slot = host.hold(seq, self._state_kind, 0, seq.key(hit - 1)) if self._states else None
        if slot is not None and not has_state:
            entry = StoreEntry(self._state_kind, slot, seq.key(hit - 1), self._running_state(seq))
            host.load(seq, entry, [])
        for each in unsaved:  # last, as they may evict
            host.offer(seq, *each)
        self._counters.host_store_hits += len(loaded) * BLOCK_SIZE

    def _allocated(self, seq: Sequence) -> int:
        if self._one_full_group:
            return BLOCK_SIZE * len(seq.tables[0])
        return BLOCK_SIZE * min(len(seq.tables[group]) for group, _ in self._paged)

    def _window_limit(self, seq: Sequence) -> int:
        committed = (seq.num_cached_blocks + 1) * BLOCK_SIZE  # an upper bound
        return committed + self._layout.lookahead

    def _plan_checkpoint(self, seq: Sequence, after: int) -> None:
        """Once those of its prompt are used up, the next is in its answer."""
        if not seq.checkpoints:
            seq.checkpoints = [((after + LEAST_SAVING) // ANSWER_INTERVAL + 1) * ANSWER_INTERVAL]

    def _running_state(self, seq: Sequence) -> list[int]:
        return [block for group, _ in self._states for block in seq.tables[group]]

    def _save_state(self, seq: Sequence, step: Step) -> list[int]:
        """Copy its running state to new blocks, unless fewer than two states' worth are free."""
        if self.pool.available < 2 * self._state_blocks:
            return []
        blocks = [self.pool.allocate() for _ in range(self._state_blocks)]
        step.saves += zip(self._running_state(seq), blocks, strict=True)
        return blocks

    def _state_keys(self, seq: Sequence, count: int) -> Iterator[Hashable]:
        """Of the blocks of a checkpoint after ``count`` blocks of its tokens."""
        if count and self._states:
            key = seq.key(count - 1)
            yield from (("state", key, index) for index in range(self._state_blocks))

    def _uncache(self, keys: Iterator[Hashable]) -> None:
        for key in keys:
            self.pool.uncache(key)
