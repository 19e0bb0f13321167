"""Takes the rows of a step's result into their requests, the cache and the counters."""

from operator import add

from shardwell.cluster.engine.cache_manager import CacheManager
from shardwell.cluster.engine.sequence import Sequence
from shardwell.cluster.protocol import Delta, FinishReason
from shardwell.cluster.status import Counters
from shardwell.core.protocol import Step, StepResult
from shardwell.kernels.shapes import BLOCK_SIZE


class RowCommitter:
    """It ends no request: that is left to the scheduler."""

    def __init__(self, cache: CacheManager, counters: Counters, reuses_prefixes: bool) -> None:
        self._cache, self._counters, self._reuses_prefixes = cache, counters, reuses_prefixes

    def commit(
        self, step: Step, sequences: list[Sequence], result: StepResult
    ) -> tuple[list[tuple[int, Delta]], list[tuple[Sequence, Delta]]]:
        """The outputs of requests that just gained a token, by id, and those of all the others."""
        # Rows that need more than "append a token" are few; finding them first keeps the loop lean.
        sparse = step.unsampled, step.drafts, step.provisional, step.targets, result.logprobs
        special = set[int]().union(*sparse)
        plain, eventful = [], []
        rows = zip(sequences, map(add, step.starts, step.counts), result.tokens, strict=True)
        for row, (seq, end, token) in enumerate(rows):
            if seq.done:
                continue
            ordinary = seq.prompt_len < end < seq.max_len - 1 and token not in seq.stop_tokens
            if ordinary and not (row in special or seq.grammar or seq.fault_count):
                seq.tokens.append(token)
                plain.append((seq.id, Delta([token])))
                if end >= (seq.num_cached_blocks + 1) * BLOCK_SIZE:
                    self._cache.commit(seq, end)
            elif delta := self._commit_row(seq, row, step, result):
                eventful.append((seq, delta))
        self._counters.generation_tokens += len(plain)
        return plain, eventful

    def _commit_row(self, seq: Sequence, row: int, step: Step, result: StepResult) -> Delta | None:
        end, counters = step.starts[row] + step.counts[row], self._counters
        seq.scores += result.prompt_logprobs.get(row, ())
        if row in step.unsampled:
            self._cache.commit(seq, end)
            if end >= seq.fault_position:
                seq.fault_count = 0
            return None

        accepted = result.accepted.get(row, [])
        if row in step.drafts or row in step.provisional:
            end, proposed = len(seq.tokens) + len(accepted), step.drafts.get(row, 0)
            seq.computed -= proposed - len(accepted)
            seq.draft_computed -= proposed - len(accepted)
            seq.acceptance.record(proposed, len(accepted))
            counters.draft_tokens += proposed
            counters.accepted_draft_tokens += len(accepted)

        delta = Delta([])
        if len(seq.tokens) == seq.prompt_len:
            delta.cached_tokens, delta.queue_s = seq.cached_tokens, seq.queue_s
            delta.prompt_logprobs = seq.scores if seq.scoring else None
            delta.pooled = result.pooled.get(row)
            counters.prompt_tokens += seq.prompt_len
            counters.prefix_cache_queries += seq.prompt_len * self._reuses_prefixes
            counters.prefix_cache_hits += seq.cached_tokens or 0
        delta.finish_reason = _append(seq, [*accepted, result.tokens[row]], delta.tokens)
        if row in result.logprobs:
            delta.logprobs = [result.logprobs[row]][: len(delta.tokens)]
        counters.generation_tokens += len(delta.tokens)
        self._cache.commit(seq, min(end, len(seq.tokens)))
        return delta


def _append(seq: Sequence, drawn: list[int], kept: list[int]) -> FinishReason | None:
    for token in drawn[: seq.max_len - len(seq.tokens)]:
        seq.tokens.append(token)
        kept.append(token)
        if token in seq.stop_tokens or (seq.grammar and seq.grammar.advance(token)):
            return "stop"
    return "length" if len(seq.tokens) >= seq.max_len else None
