"""Accepts a step's drafts on the device, so that the next step can be queued behind it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardwell.kernels.arguments import Batch
from shardwell.workers.cache import CacheLayout, StateCache
from shardwell.workers.runner.batches import BatchBuilder
from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from shardwell.workers.runner.transfer import Transfers


class Verification:
    """Of one step with drafts. Its pass runs each token as a decode, and each of them draws.

    Keys and values of rejected drafts are just overwritten later. A recurrent state could not be
    taken back, so the pass leaves it alone, and it then takes in only the tokens that were kept.
    """

    def __init__(
        self, rows: ScheduledBatch, layout: CacheLayout, builder: BatchBuilder, transfers: Transfers
    ) -> None:
        self._rows, self._layout, self._builder = rows, layout, builder
        self._upload = transfers.upload
        self._kept: Tensor | None = None
        self._recurrences: list[Callable[[], object]] = []

    def defer_states(self, batches: Sequence[Batch]) -> list[Batch]:
        """For the groups of states, a row's tokens are one sequence."""
        rows = self._rows
        fields = np.zeros((4, rows.count + 1), np.int32)
        fields[:3, 1:] = rows.stops, rows.ends, rows.slots
        query_starts, *by_row = self._upload(fields)
        seq_lens, table_rows, self._kept = (each[1:] for each in by_row)
        chunks = tuple(zip(rows.counts.tolist(), rows.ends.tolist(), strict=True))
        return [
            replace(
                batch,
                query_starts=query_starts,
                seq_lens=seq_lens,
                table_rows=table_rows,
                num_decodes=0,
                chunks=chunks,
                kept=self._kept,
                deferred=self._recurrences,
            )
            if isinstance(kind, StateCache)
            else batch
            for batch, kind in zip(batches, self._layout.groups, strict=True)
        ]

    def accept(self, drawn: Tensor) -> Tensor:
        """``[rows]``: where among the step's tokens each row's last kept one is."""
        rows, builder = self._rows, self._builder
        lasts = rows.stops - 1
        # Short rows repeat their last token, which has no draft after it to agree with.
        places = np.minimum(
            (rows.stops - rows.counts)[:, None] + np.arange(rows.counts.max()), lasts[:, None]
        )
        table = self._upload(np.column_stack([rows.slots, lasts, places]))
        slots, last, at = table[:, 0], table[:, 1], table[:, 2:]
        differs = drawn[at[:, :-1]] != builder.batches[0].token_ids[at[:, 1:]]
        chosen = torch.where(differs, at[:, :-1], last[:, None]).amin(1)
        builder.rejected.index_copy_(0, slots, (last - chosen).int())
        if self._kept is not None:
            self._kept.copy_(chosen - at[:, 0] + 1)
            for advance in self._recurrences:
                advance()
        return chosen
