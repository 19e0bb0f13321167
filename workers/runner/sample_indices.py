"""The positions at which a step chooses a token."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from shardwell.workers.runner.transfer import Flags, Ints


@dataclass(slots=True)
class SampleIndices:
    """One for each row and one more for each draft, in the order of the rows.

    An unsampled row has one too, which is not ``wanted``: it is only checked to be finite.
    """

    rows: Ints
    slots: Ints
    positions: Ints  # that the drawn token will have
    sources: Ints  # index into the pass's activations
    wanted: Flags
    lags: Tensor | None = None  # what the device takes off provisional positions

    @classmethod
    def of(cls, rows: ScheduledBatch, stops: Ints) -> Self:
        step = rows.step
        index, wanted = np.arange(rows.count), np.ones(rows.count, np.bool_)
        if step.unsampled:
            wanted[step.unsampled] = False
        if not step.drafts:
            return cls(index, rows.slots, rows.ends, stops - 1, wanted)
        counts = np.ones(rows.count, np.int64)
        counts[list(step.drafts)] += list(step.drafts.values())
        index = index.repeat(counts)
        back = counts.cumsum()[index] - 1 - np.arange(len(index))
        return cls(
            index,
            rows.slots[index],
            rows.ends[index] - back,
            stops[index] - 1 - back,
            wanted[index],
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "SampleIndices":
        return SampleIndices(
            self.rows[part],
            self.slots[part],
            self.positions[part],
            self.sources[part],
            self.wanted[part],
            None if self.lags is None else self.lags[part],
        )
