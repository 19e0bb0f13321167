"""A runner whose "model" is a hash of the cache contents that a row can see.

Any block that is shared wrongly, stale or missing therefore changes a token.
"""

from collections import deque
from itertools import pairwise
from zlib import crc32

from shardwell.cluster.engine.host_cache import StoreContents
from shardwell.core.protocol import DRAFTED, LAST_SAMPLED, Logprobs, StepResult, StoreReport
from shardwell.kernels.shapes import BLOCK_SIZE, PADDING_BLOCK
from shardwell.workers.cache import CacheLayout, FullCache, StateCache

NAN_TOKEN = 1000


def chain(state, token):
    return crc32(f"{state}/{token}".encode())


def root(adapter, scaled_rope):
    return chain(adapter, scaled_rope)


def draw(state, seed, vocab):
    return chain(state, seed) % vocab


def expected_output(request, vocab, max_len, unscaled_window=0):
    tokens = list(request.prompt)
    while len(tokens) < min(max_len, len(request.prompt) + request.max_tokens):
        state = root(request.adapter, len(tokens) > unscaled_window)
        for token in tokens:
            state = chain(state, token)
        tokens.append(draw(state, request.sampling.seed, vocab))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class ToyStore:
    """A host store, whose writes take ``lag`` steps. It outlives runners."""

    def __init__(self, slots, lag=0, load_blocks=1000, save_blocks=1000):
        self.slots, self.lag, self.limits = slots, lag, (load_blocks, save_blocks)
        self.entries = {}  # by kind and slot: the key, and the blocks or None if they are damaged
        self.short_of_memory = False
        self.reading = set()
        self._writing = deque()

    def open(self, layout):
        self._writing.clear()
        kinds = range(len(layout.kinds))
        found = self.entries.items()
        entries = [[(slot, key) for (k, slot), (key, _) in found if k == kind] for kind in kinds]
        limits = (max(limit, *(kind.num_blocks for kind in layout.kinds)) for limit in self.limits)
        return StoreContents((self.slots,) * len(kinds), tuple(entries), *limits, not self.lag)

    def damage(self, every=1):
        for place in list(self.entries)[::every]:
            self.entries[place] = self.entries[place][0], None

    def run(self, step, blocks):
        ops, damaged = step.store, []
        if ops.clear:
            self.entries.clear()
        for place in ops.drops:
            self.entries.pop(place, None)
        for entry in ops.saves:
            assert 0 <= entry.slot < self.slots
            data = [dict(blocks[block]) for block in entry.blocks]
            self._writing.append((step.id + self.lag, (entry.kind, entry.slot), (entry.key, data)))
        # Unless it is told, a GPU may still be reading these while the step runs.
        self.reading = set() if ops.reuses_saved else {b for e in ops.saves for b in e.blocks}
        while self._writing and self._writing[0][0] <= step.id:
            _, place, self.entries[place] = self._writing.popleft()
        for index, entry in enumerate(ops.loads):
            key, data = self.entries.get((entry.kind, entry.slot), (None, None))
            if key != entry.key or data is None:
                damaged.append(index)
            blocks.update(zip(entry.blocks, data or [{}] * len(entry.blocks), strict=True))
        return StoreReport(damaged, len(self._writing), self.short_of_memory)


class ToyRunner:
    """A position's entry is the hash up to it, so every cache group must agree on what it holds."""

    def __init__(self, vocab, layout=None, store=None, draft_model=False):
        self.store, self.draft_model = store, draft_model
        self.draft_blocks, self.rejected, self.before_last = {}, {}, {}
        self.vocab, self.groups = vocab, (layout or CacheLayout()).groups
        self.blocks, self.slots, self.tables, self.last = {}, {}, {}, {}

    def run(self, step):
        for slot in step.released:
            self.slots.pop(slot, None)
            self.before_last.pop(slot, None)
        for new in step.new_requests:
            assert new.slot not in self.slots
            self.slots[new.slot], self.tables[new.slot] = new, [[] for _ in self.groups]
        for slot, group, blocks in step.new_blocks:
            self.tables[slot][group] += blocks
        report = self.store.run(step, self.blocks) if step.store else None
        being_read = {block: self.blocks[block] for block in self.store.reading} if report else {}
        for source, target in [*step.restores, *step.saves]:
            self.blocks[target] = dict(self.blocks[source])
        assert len(set(step.slots)) == len(step.slots)
        assert sum(step.counts) == len(step.tokens) and all(step.counts) and (step.counts or report)
        result, tokens = StepResult(step.id, store=report), iter(step.tokens)
        for slot, start, missed in step.catch_up:
            self._run_draft_model(slot, start, missed)
        rejected, self.rejected = self.rejected, {}
        for row, count in enumerate(step.counts):
            lag = rejected[step.slots[row]] if row in step.provisional else 0
            self._run_row(step, row, lag, [next(tokens) for _ in range(count)], result)
        assert all(self.blocks[block] is before for block, before in being_read.items())
        return result

    def _past(self, slot, start):
        """The hash of the tokens before ``start``, and whether they hold ``NAN_TOKEN``."""
        new = self.slots[slot]
        seen = {(root(new.adapter, new.scaled_rope), False)} if start == 0 else set()
        for group, (kind, table) in enumerate(zip(self.groups, self.tables[slot], strict=True)):
            if isinstance(kind, StateCache):
                assert len(table) == kind.num_blocks
                seen |= {self.blocks[b][group, i] for i, b in enumerate(table) if start}
                continue
            entries = [
                self.blocks[table[position // BLOCK_SIZE]][group, position % BLOCK_SIZE]
                for position in range(kind.first_block(start) * BLOCK_SIZE, start)
            ]
            for (_, before), (token, after) in pairwise(entries):
                assert chain(before[0], token) == after[0]
            seen |= {after for _, after in entries[-1:]}
        (past,) = seen
        return past

    def _write(self, block, group, place, entry):
        assert block != PADDING_BLOCK
        held = {key: value for key, value in self.blocks.get(block, {}).items() if key[0] == group}
        self.blocks[block] = held | {(group, place): entry}

    def _run_draft_model(self, slot, start, tokens):
        """It reads all that it has run before. Returns the hash up to the last token."""
        new, table = self.slots[slot], self.tables[slot][self.groups.index(FullCache())]
        state = root(new.adapter, new.scaled_rope)
        for position in range(start + len(tokens)):
            place = table[position // BLOCK_SIZE], position % BLOCK_SIZE
            if position >= start:
                self.draft_blocks[place] = tokens[position - start], state
            token, before = self.draft_blocks[place]
            assert before == state
            state = chain(state, token)
        return state

    def _draft(self, slot, start, tokens, state):
        """Mostly right. ``state`` is the hash before ``start``."""
        run = [self.before_last[slot]]  # which only a step in this slot leaves
        for at in range(1, len(tokens)):
            state = chain(state, tokens[at - 1])
            if self.draft_model:
                assert self._run_draft_model(slot, start - 1, run + tokens[:at]) == state
            right = draw(state, self.slots[slot].sampling.seed, self.vocab)
            tokens[at] = (right + (state % 5 == 0)) % self.vocab

    def _run_row(self, step, row, lag, tokens, result):
        slot, start = step.slots[row], step.starts[row] - lag
        if tokens[0] == LAST_SAMPLED:
            tokens[0] = self.last[slot]
        past, pasts, draws = self._past(slot, start), [], []
        if DRAFTED in tokens:
            self._draft(slot, start, tokens, past[0])
        tables = list(enumerate(zip(self.groups, self.tables[slot], strict=True)))
        for position, token in enumerate(tokens, start):
            pasts.append(past := (chain(past[0], token), past[1] or token == NAN_TOKEN))
            draws.append(draw(past[0], self.slots[slot].sampling.seed, self.vocab))
            column, offset = divmod(position, BLOCK_SIZE)
            for group, (kind, table) in tables:
                if not isinstance(kind, StateCache):
                    self._write(table[column], group, offset, (token, past))
        kept = len(tokens) - 1
        if drafts := step.drafts.get(row, 0):
            assert drafts == kept
            kept = next((at for at in range(drafts) if draws[at] != tokens[at + 1]), drafts)
            result.accepted[row], self.rejected[slot] = draws[:kept], drafts - kept
        for group, (kind, table) in tables:
            for place, block in enumerate(table if isinstance(kind, StateCache) else ()):
                self._write(block, group, place, pasts[kept])
        if pasts[kept][1]:
            result.non_finite.append(row)
        self.before_last[slot], self.last[slot] = tokens[kept], draws[kept]
        result.tokens.append(self.last[slot])
        if row in step.targets:
            result.prompt_logprobs[row] = [Logprobs(-t, [], []) for t in step.targets[row]]
