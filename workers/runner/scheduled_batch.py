"""A step's rows as arrays, and the checks on them that need no knowledge of the slots."""

from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from shardwell.core.protocol import DRAFTED, LAST_SAMPLED, MAX_DRAFTS, Step
from shardwell.workers.config import RunnerConfig
from shardwell.workers.runner.transfer import Flags, Ints


def draft_code(number: int) -> int:
    """Stands for a slot's draft of this number, from 1, as ``LAST_SAMPLED`` does for its token."""
    return LAST_SAMPLED - number


#: And this for the token before the last sampled one. It is the lowest code.
BEFORE_LAST = draft_code(MAX_DRAFTS + 1)


class StepError(ValueError):
    """A step breaks the protocol. No kernel has seen its tokens."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise StepError(f"Refused a step: {problem}.")


def within(values: Ints, low: int, high: int) -> bool:
    """Whether all of ``values`` lie in ``range(low, high)``."""
    return not len(values) or bool(values.min() >= low and values.max() < high)


class ScheduledBatch:
    """In the step's own order. Row ``i`` has ``tokens[stops[i] - counts[i] : stops[i]]``."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.count = len(step.slots)
        require(
            self.count == len(step.starts) == len(step.counts),
            "slots, starts and counts differ in length",
        )
        try:
            columns = np.array([step.slots, step.starts, step.counts], np.int64)
            self.tokens: Ints = np.array(step.tokens, np.int64)
        except OverflowError:
            raise StepError("Refused a step: it holds a number beyond 64 bits.") from None
        self.slots: Ints = columns[0]
        self.starts: Ints = columns[1]
        self.counts: Ints = columns[2]
        self.ends = self.starts + self.counts
        self.stops = self.counts.cumsum()
        self.decode_only = len(step.tokens) == self.count

    @classmethod
    def of_decodes(cls, slots: Ints, positions: Ints, tokens: Ints, provisional: Flags) -> Self:
        """A slot may have several rows: a pass caches all its keys before it attends."""
        step = Step(-1, slots.tolist(), positions.tolist(), [1] * len(slots), tokens.tolist())
        step.provisional = np.flatnonzero(provisional).tolist()
        return cls(step)

    @cached_property
    def provisional(self) -> Flags:
        flags = np.zeros(self.count, np.bool_)
        flags[self.step.provisional] = True
        return flags

    @cached_property
    def catch_up(self) -> Self | None:
        """The draft model's rows."""
        if not self.step.catch_up:
            return None
        slots, starts, runs = map(list, zip(*self.step.catch_up, strict=True))
        tokens = [token for run in runs for token in run]
        return type(self)(Step(-1, slots, starts, [*map(len, runs)], tokens))

    @cached_property
    def _offsets(self) -> Ints:
        """Of each token within its row."""
        firsts: Ints = (self.stops - self.counts).repeat(self.counts)
        return np.arange(len(firsts)) - firsts

    def as_decodes(self) -> Self:
        """A row for each token of a step with drafts."""
        counts, offsets = self.counts, self._offsets
        tokens = np.where(self.tokens == DRAFTED, draft_code(0) - offsets, self.tokens)
        slots, positions = self.slots.repeat(counts), self.starts.repeat(counts) + offsets
        return self.of_decodes(slots, positions, tokens, self.provisional.repeat(counts))

    def check(self, config: RunnerConfig) -> None:
        step, vocab_size = self.step, config.spec.vocab_size
        require(sum(step.counts) == len(step.tokens), "counts do not add up to its tokens")
        require(len(step.tokens) <= config.max_num_batched_tokens, "it exceeds the token budget")
        if self.count:
            require(min(step.counts) >= 1, "a row is empty")
            require(
                min(step.starts) >= 0 and max(step.starts) < config.max_model_len,
                "a row starts outside max_model_len",
            )
            require(
                min(step.slots) >= 0 and max(step.slots) < config.max_num_seqs,
                "a slot is out of range",
            )
        require(len(set(step.slots)) == self.count, "a slot has two rows")
        lowest = DRAFTED if step.drafts and config.draft else LAST_SAMPLED
        require(within(self.tokens, lowest, vocab_size), "a token id is out of range")
        if not self.decode_only:
            misplaced = self.tokens == LAST_SAMPLED
            misplaced[self.stops - self.counts] = False
            require(not misplaced.any(), "LAST_SAMPLED is not the first token of its row")
        sparse = step.unsampled, step.drafts, step.masks, step.late_masks, step.targets
        if named := [*chain(*sparse, step.provisional, step.next_tokens)]:
            require(min(named) >= 0 and max(named) < self.count, "it names a row that it lacks")
            self._check_sparse_fields(vocab_size)
        if missed := self.catch_up:
            require(config.draft_model, "it has tokens for a draft model, and there is none")
            missed.check(config)
            require(missed.tokens.min() >= 0, "a token id is out of range")

    def _check_drafts(self) -> None:
        step, drafts = self.step, np.zeros(self.count, np.int64)
        require(all(0 < n <= MAX_DRAFTS for n in step.drafts.values()), "a row has too many drafts")
        drafts[list(step.drafts)] = list(step.drafts.values())
        require((self.counts == drafts + 1).all(), "a step with drafts has a row that is no decode")
        require(
            not step.unsampled and step.drafts.keys().isdisjoint([*step.masks, *step.late_masks]),
            "a step with drafts has an unsampled row, or masks a draft",
        )
        on_device = self.tokens[self.stops - 1] == DRAFTED
        expected = on_device.repeat(self.counts) & (self._offsets > 0)
        require(
            (expected == (self.tokens == DRAFTED)).all() and self.starts[on_device].all(),
            "DRAFTED is not all of a row's drafts, or follows no token",
        )

    def _check_sparse_fields(self, vocab_size: int) -> None:
        step = self.step
        if step.drafts:
            self._check_drafts()
            require(not step.targets, "a step with drafts scores a prompt")
        else:
            require((self.counts[step.provisional] == 1).all(), "a provisional row is no decode")
        following = step.next_tokens.values()
        require(all(0 <= token < vocab_size for token in following), "a token id is out of range")
        unsampled = set(step.unsampled)
        for row, targets in step.targets.items():
            room = step.counts[row] - (row not in unsampled)
            require(len(targets) <= room, "a row has more targets than positions")
            require(
                not targets or (min(targets) >= 0 and max(targets) < vocab_size),
                "a target is out of range",
            )
