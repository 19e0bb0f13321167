"""Forward passes: replayed from a capture where they can be, else run as they are."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from shardwell.core.protocol import Step
from shardwell.kernels.interface import Forward
from shardwell.parallel.group import GroupRef
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.decoder import Caches, CausalLM
from shardwell.workers.runner.backends import AnyKernels
from shardwell.workers.runner.batches import BatchBuilder
from shardwell.workers.runner.block_table import BlockTable
from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from shardwell.workers.runner.transfer import Ints, Transfers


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
        self._model = model
        self._kernels = kernels
        self._group_ref = group_ref
        self.max_rows = min(config.max_num_seqs, config.max_num_batched_tokens)
        budget = config.max_num_batched_tokens
        self._buckets: dict[int, int] = {}  # by the number of decodes
        self._piecewise_buckets: dict[int, int] = {}  # by the tokens of a pass with chunks
        if not config.enforce_eager:
            sizes = ((rows, kernels.bucket(rows)) for rows in range(1, self.max_rows + 1))
            self._buckets = {rows: size for rows, size in sizes if size is not None}
            for tokens in range(2, budget + 1):
                if (size := kernels.piecewise_bucket(tokens)) is None:
                    break
                self._piecewise_buckets[tokens] = min(size, budget)
        max_tokens = max([budget, *self._buckets.values()])
        self.builder = BatchBuilder(slots, transfers, max_tokens, config.spec.vocab_size)
        self._stateless = not model.cache_layout.has_state
        self.num_replays = 0
        self.caches = Caches()
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._piecewise_replays: dict[int, Forward] = {}

    @property
    def buckets(self) -> list[int]:
        """The sizes worth capturing, largest first so that the rest fit in its memory."""
        sizes = {*self._buckets.values(), *self._piecewise_buckets.values()}
        return sorted(sizes, reverse=True) if self._capturable else []

    @property
    def missing(self) -> list[int]:
        """The buckets whose passes run eagerly until ``capture`` is called, largest first."""
        if self._kernels.device.type == "cpu":
            return []
        return [size for size in self.buckets if any(self._lacks(size))]

    def _lacks(self, size: int) -> tuple[bool, bool]:
        """Whether a pass of decodes, and one with chunks, is yet to be captured at this size."""
        return (
            size not in self._replays and size in self._buckets.values(),
            size not in self._piecewise_replays and size in self._piecewise_buckets.values(),
        )

    @property
    def _capturable(self) -> bool:
        return self._kernels.capturable and self._group_ref.group.capturable

    def drop_captures(self) -> None:
        """Safe from any thread."""
        self._replays, self._piecewise_replays = {}, {}

    def capture(self, size: int) -> None:
        """Capture a bucket if it is missing: on padding, since a pass changes recurrent states."""
        decodes, chunks = self._lacks(size)
        nothing = ScheduledBatch(Step(-1, [], [], [], []))
        forward = partial(self._model.forward, caches=self.caches)
        try:
            if decodes:
                batches = self.builder.decodes(nothing, size)
                self._replays[size] = self._kernels.capture(partial(forward, batches))
            if chunks:
                batches, _ = self.builder.mixed(nothing, size)
                self._piecewise_replays[size] = self._kernels.capture_piecewise(forward, batches)
        except Exception:
            # The unfinished graph goes, and with it the cuBLAS workspace that the others use.
            self.drop_captures()
            raise

    def run(self, rows: ScheduledBatch) -> tuple[Tensor, Ints]:
        """The final activations, and where in them each row's tokens stop."""
        if rows.decode_only:
            return self._decode(rows), rows.stops
        if len(rows.tokens) in self._buckets and self._stateless and (decodes := rows.as_decodes()):
            return self._decode(decodes), rows.stops  # so that speculation gets a replay too
        return self._mixed(rows)

    def _mixed(self, rows: ScheduledBatch) -> tuple[Tensor, Ints]:
        size = self._piecewise_buckets.get(len(rows.tokens), 0)
        if (replay := self._piecewise_replays.get(size)) is None:
            batches, stops = self.builder.mixed(rows)
            return self._model.forward(batches, self.caches), stops
        batches, stops = self.builder.mixed(rows, size)
        self.num_replays += 1
        return replay(batches)[: len(rows.tokens)], stops

    def _decode(self, rows: ScheduledBatch) -> Tensor:
        size = self._buckets.get(rows.count) if self._capturable else None
        # Capturing on a GPU stalls it, so there it is never done within a step.
        if size is not None and size not in self._replays and self._kernels.device.type == "cpu":
            self.capture(size)
        if size is None or (replay := self._replays.get(size)) is None:
            batches = self.builder.decodes(rows, rows.count)
            return self._model.forward(batches, self.caches)
        self.builder.decodes(rows, size)
        self.num_replays += 1
        hidden = replay()
        return hidden if size == rows.count else hidden[: rows.count]
