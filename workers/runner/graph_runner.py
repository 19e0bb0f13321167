"""Forward passes: replayed from a capture where they can be, else run as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from shardwell.core.protocol import Step
from shardwell.kernels.arguments import Batch
from shardwell.kernels.interface import Forward
from shardwell.parallel.group import GroupRef
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.decoder import Caches, CausalLM
from shardwell.workers.runner.backends import AnyKernels
from shardwell.workers.runner.batches import BatchBuilder
from shardwell.workers.runner.block_table import BlockTable
from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from shardwell.workers.runner.transfer import Ints, Transfers
from shardwell.workers.runner.verification import Verification

ModelForward = Callable[[Sequence[Batch], Caches], Tensor]

_DRAFT_ROWS = 128  # with more, the device has little time to spare for drafts


@dataclass
class _Decodes:
    """One model's passes of one-token rows."""

    forward: ModelForward
    buckets: dict[int, int]  # by the number of rows
    replays: dict[int, Callable[[], Tensor]] = field(default_factory=dict)

    def lacks(self, size: int) -> bool:
        return size not in self.replays and size in self.buckets.values()


class GraphRunner:
    """A capture holds the group, the caches and the adapters, and must go when any of them does."""

    def __init__(
        self,
        config: RunnerConfig,
        model: CausalLM,
        kernels: AnyKernels,
        group_ref: GroupRef,
        slots: BlockTable,
        transfers: Transfers,
    ) -> None:
        self._kernels = kernels
        self._group_ref = group_ref
        self._eager = config.enforce_eager
        self._budget = budget = config.max_num_batched_tokens
        self.max_rows = min(config.max_num_seqs, budget)
        self._own = _Decodes(model.forward, self._buckets(self.max_rows))
        self._draft = _Decodes(model.forward, {})
        self._cache_only = partial(model.forward, cache_only=True)  # for chunks inside a prompt
        self._reads_every_token = bool(config.spec.pooling or config.mtp)
        self._piecewise_buckets: dict[int, int] = {}  # by the tokens of a pass with chunks
        for tokens in () if self._eager else range(2, budget + 1):
            if (size := kernels.piecewise_bucket(tokens)) is None:
                break
            self._piecewise_buckets[tokens] = min(size, budget)
        max_tokens = kernels.bucket(budget) or budget
        self.builder = BatchBuilder(slots, transfers, max_tokens, config.spec.vocab_size)
        self._stateless = not model.cache_layout.has_state
        self.num_replays = 0
        self.caches = Caches()
        self._piecewise_replays: dict[int, Forward] = {}

    def set_draft(self, forward: ModelForward, tokens_per_row: int) -> int:
        """Returns the most rows that a pass of its decodes can have, with padding."""
        most = min(self.max_rows * tokens_per_row, self._budget)
        self._draft = _Decodes(forward, self._buckets(min(most, _DRAFT_ROWS)))
        return max([most, *self._draft.buckets.values()])

    def _buckets(self, most: int) -> dict[int, int]:
        sizes = ((rows, self._kernels.bucket(rows)) for rows in range(1, most + 1))
        return {rows: size for rows, size in sizes if size is not None and not self._eager}

    @property
    def buckets(self) -> list[int]:
        """The sizes worth capturing, largest first so that the rest fit in its memory."""
        kinds = self._own.buckets, self._draft.buckets, self._piecewise_buckets
        sizes = {size for kind in kinds for size in kind.values()}
        return sorted(sizes, reverse=True) if self._capturable else []

    @property
    def missing(self) -> list[int]:
        """The buckets whose passes run eagerly until ``capture`` is called, largest first."""
        if self._kernels.device.type == "cpu":
            return []
        kinds = self._own.lacks, self._draft.lacks, self._lacks_pieces
        return [size for size in self.buckets if any(lacks(size) for lacks in kinds)]

    def _lacks_pieces(self, size: int) -> bool:
        return size not in self._piecewise_replays and size in self._piecewise_buckets.values()

    @property
    def _capturable(self) -> bool:
        return self._kernels.capturable and self._group_ref.group.capturable

    def drop_captures(self) -> None:
        """Safe from any thread."""
        self._own.replays, self._draft.replays, self._piecewise_replays = {}, {}, {}

    def capture(self, size: int) -> None:
        """Capture a bucket if it is missing: on padding, since a pass changes recurrent states."""
        try:
            for decodes in self._own, self._draft:
                if decodes.lacks(size):
                    self._capture_decodes(decodes, size)
            if self._lacks_pieces(size):
                batches, _ = self.builder.mixed(_nothing(), size)
                caches, forward = self.caches, self._own.forward
                self._piecewise_replays[size] = self._kernels.capture_piecewise(
                    lambda batches: forward(batches, caches), batches
                )
        except Exception:
            # The unfinished graph goes, and with it the cuBLAS workspace that the others use.
            self.drop_captures()
            raise

    def _capture_decodes(self, decodes: _Decodes, size: int) -> None:
        batches = self.builder.decodes(_nothing(), size)
        decodes.replays[size] = self._kernels.capture(
            partial(decodes.forward, batches, self.caches)
        )

    def run(self, rows: ScheduledBatch) -> tuple[Tensor, Ints]:
        """The final activations, and where in them each row's tokens stop."""
        if rows.decode_only:
            return self._decode(self._own, rows), rows.stops
        step = rows.step
        unread = len(step.unsampled) == rows.count and not (step.targets or self._reads_every_token)
        forward, size = self._piecewise(len(rows.tokens), self._cache_only if unread else None)
        batches, stops = self.builder.mixed(rows, size)
        return forward(batches)[: len(rows.tokens)], stops

    def run_with_drafts(self, rows: ScheduledBatch, verification: Verification) -> Tensor:
        """The activations, in the step's own order."""
        decodes = rows.as_decodes()
        if self._stateless and decodes.count in self._own.buckets:
            return self._decode(self._own, decodes)
        forward, size = self._piecewise(decodes.count)
        batches, _ = self.builder.mixed(decodes, size)
        batches = batches if self._stateless else verification.defer_states(batches)
        return forward(batches)[: decodes.count]

    def run_draft(self, rows: ScheduledBatch) -> Tensor:
        """A pass of the draft model or the MTP head."""
        if rows.decode_only:
            return self._decode(self._draft, rows)
        return self._run_once(self._draft.forward, self.builder.mixed(rows)[0])

    def _run_once(self, forward: ModelForward, batches: Sequence[Batch]) -> Tensor:
        run = partial(forward, batches, self.caches)
        # Deferring a recurrence copies its inputs, which a recorded pass has yet to compute.
        if self._eager or not self._capturable or any(b.deferred is not None for b in batches):
            return run()
        return self._kernels.run_pass(run)

    def _piecewise(self, tokens: int, eager: ModelForward | None = None) -> tuple[Forward, int]:
        """A pass for any sequences, and the size that it wants its batch padded to."""
        size = self._piecewise_buckets.get(tokens, 0)
        if (replay := self._piecewise_replays.get(size)) is None:
            return partial(self._run_once, eager or self._own.forward), tokens
        self.num_replays += 1
        return replay, size

    def _decode(self, decodes: _Decodes, rows: ScheduledBatch) -> Tensor:
        size = decodes.buckets.get(rows.count) if self._capturable else None
        # Capturing on a GPU stalls it, so there it is never done within a step.
        if size is not None and size not in decodes.replays and self._kernels.device.type == "cpu":
            self._capture_decodes(decodes, size)
        if size is None or (replay := decodes.replays.get(size)) is None:
            return self._run_once(decodes.forward, self.builder.decodes(rows, rows.count))
        self.builder.decodes(rows, size)
        self.num_replays += 1
        hidden = replay()
        return hidden if size == rows.count else hidden[: rows.count]


def _nothing() -> ScheduledBatch:
    return ScheduledBatch(Step(-1, [], [], [], []))
