"""Adds drafts to a step of decodes, without waiting for the step before it.

A request's ``computed`` counts the drafts in flight as if all will be accepted. The device takes
the rejected ones off its next row's positions, and the commit takes them off ``computed``.
"""

from collections.abc import Callable, Mapping
from statistics import fmean

from shardwell.cluster.engine.cache_manager import CacheManager
from shardwell.cluster.engine.lookup import PromptLookup
from shardwell.cluster.engine.sequence import Sequence
from shardwell.cluster.engine.speculation import DraftLength, Speculation
from shardwell.core.protocol import DRAFTED, Step

Drafts = Mapping[Sequence, list[int]]
#: Allocates for up to this many more positions of a request, and says how many it got.
Room = Callable[[Sequence, int], int]

_LEAST_CATCH_UP = 32  # tokens in a step
_SAVED_PER_TOKEN = 0.25  # of a step: what drafting is trusted to save


class DraftScheduler:
    def __init__(self, speculation: Speculation, cache: CacheManager) -> None:
        self._speculation = speculation
        self._cache = cache
        self._length = DraftLength(speculation)

    def fill(
        self, step: Step, sequences: list[Sequence], unverified: Drafts, room: Room, budget: int
    ) -> Drafts:
        """``sequences`` are the step's rows, and ``unverified`` the drafts of the one in flight."""
        rows = [(row, seq) for row, seq in enumerate(sequences) if seq.can_draft]
        for _, seq in rows:
            seq.acceptance.fade()
        spare = self._speculation.step_tokens(budget) - len(sequences)
        if not (length := self._choose(len(sequences), rows, spare)):
            return {}
        guesses: dict[Sequence, list[int]] = {}
        if self._speculation.method == "ngram":
            guesses = {seq: self._look_up(seq, unverified.get(seq, [])) for _, seq in rows}
            rows = [(row, seq) for row, seq in rows if guesses[seq]]
            length = self._choose(len(sequences), rows, spare)
        elif self._speculation.method == "draft_model":
            rows = [(row, seq) for row, seq in rows if self._catch_up(seq, step, budget)]

        drafts: dict[Sequence, list[int]] = {}
        for row, seq in rows:
            wanted = min(length, spare, seq.draft_limit - seq.computed)
            if wanted > 0 and (count := room(seq, wanted)):
                drafts[seq] = guesses.get(seq, [DRAFTED] * count)[:count]
                step.drafts[row] = count
                step.counts[row] += count
                spare -= count
                seq.computed += count
                seq.draft_computed = seq.computed - 1
        if drafts:
            firsts = zip(sequences, step.tokens, strict=True)
            step.tokens = [each for seq, first in firsts for each in (first, *drafts.get(seq, ()))]
        return drafts

    def observe(self, step: Step, seconds: float) -> None:
        """How long a step of decodes took."""
        if not (step.catch_up or (step.store and step.store.loads)):
            self._length.observe(len(step.slots), list(step.drafts.values()), seconds)

    def _choose(self, num_rows: int, rows: list[tuple[int, Sequence]], spare: int) -> int:
        if not rows or spare < 1:
            return 0
        rate = fmean([seq.acceptance.rate for _, seq in rows])
        return min(self._length.choose(num_rows, len(rows), rate), -(-spare // len(rows)))

    def _look_up(self, seq: Sequence, unverified: list[int]) -> list[int]:
        """The text is a step old, so the guess must also cover what that step will add."""
        settings = self._speculation
        seq.lookup = seq.lookup or PromptLookup(settings.min_match, settings.max_match)
        unknown = seq.computed - len(seq.tokens)
        guess = seq.lookup.propose(seq.tokens, unknown + settings.max_drafts)
        pairs = enumerate(zip(unverified, guess, strict=False))
        added = next((at + 1 for at, (sent, expected) in pairs if sent != expected), unknown)
        return guess[added:][: settings.max_drafts]

    def _catch_up(self, seq: Sequence, step: Step, budget: int) -> bool:
        """Whether the draft model then has all but the last two tokens, which it runs to draft.

        It reads nothing while nobody drafts, so it costs a busy replica no time. Catching up
        takes about as long as the step does, and is left if the answer will end too soon to repay.
        """
        if seq.draft_computed < seq.resumed_at:
            seq.draft_computed = max(seq.draft_computed, self._cache.draft_prefix(seq))
        start, end = seq.draft_computed, seq.computed - 2
        if start >= end:
            return True
        settings = self._speculation
        steps_per_token = settings.draft_share / settings.balance_tokens
        if (end - start) * steps_per_token > (seq.max_len - seq.computed) * _SAVED_PER_TOKEN:
            return False
        most = min(budget, max(_LEAST_CATCH_UP, int(1 / max(steps_per_token, 1 / budget))))
        most -= sum(len(tokens) for _, _, tokens in step.catch_up)
        if tokens := seq.tokens[start : min(end, start + most)]:
            step.catch_up.append((seq.slot, start, tokens))
            seq.draft_computed += len(tokens)
            self._cache.note_drafted(seq, start)
        return seq.draft_computed == end
