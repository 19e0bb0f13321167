"""A launched step, and the reading of its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shardwell.core.protocol import StepResult, StoreReport
from shardwell.parallel.group import Group
from shardwell.workers.runner.logprobs import Scores
from shardwell.workers.runner.sample_indices import SampleIndices
from shardwell.workers.runner.scheduled_batch import ScheduledBatch
from shardwell.workers.runner.transfer import Ints, Transfers


class Outputs(Protocol):
    def read(self) -> StepResult:
        """Only once the device has finished the step."""


def non_finite_rows(finite: Tensor, rows: ScheduledBatch, stops: Ints) -> set[int]:
    """``finite`` has a flag for each token, and ``stops`` says where each row's tokens end."""
    if (flags := finite.numpy()).all():
        return set()
    broken = np.concatenate([[0], (flags == 0).cumsum()])
    return set(np.flatnonzero(broken[stops] > broken[stops - rows.counts]).tolist())


@dataclass(slots=True)
class StepOutputs:
    """What rank 0 asked the device for. The tensors are on the host, but may not be filled yet."""

    rows: ScheduledBatch
    stops: Ints  # of each row's tokens in ``finite``
    draws: SampleIndices
    finite: Tensor  # [tokens]
    tokens: Tensor  # [draws]
    maxima: list[Tensor]
    scores: list[Scores]
    prompt_scores: list[Scores]
    kept: Tensor | None  # in a step with drafts, [rows]: where each one's last kept token is

    def read(self) -> StepResult:
        step = self.rows.step
        result = StepResult(step.id, self.tokens.tolist())
        if self.kept is not None:
            self._keep_drafts(result, self.kept.tolist())
        faulty = self._non_finite_rows()
        for scores in self.scores:
            result.logprobs.update(scores.read())
        result.prompt_logprobs = {row: [] for row in step.targets}
        for scores in self.prompt_scores:
            for row, entry in scores.read():
                result.prompt_logprobs[row].append(entry)
        reported = [(row, [entry]) for row, entry in result.logprobs.items()]
        for row, entries in [*reported, *result.prompt_logprobs.items()]:
            if not all(math.isfinite(entry.logprob) for entry in entries):
                faulty.add(row)
        result.non_finite = sorted(faulty)
        return result

    def _non_finite_rows(self) -> set[int]:
        broken = np.isnan(np.concatenate([part.numpy()[:, 0] for part in self.maxima]))
        if self.kept is None:
            faulty = non_finite_rows(self.finite, self.rows, self.stops)
            return faulty.union(self.draws.rows[broken].tolist())
        # What a rejected draft led to is no part of the answer.
        counted = np.arange(len(broken)) <= self.kept.numpy()[self.draws.rows]
        return set(self.draws.rows[counted & (broken | (self.finite.numpy() == 0))].tolist())

    def _keep_drafts(self, result: StepResult, kept: list[int]) -> None:
        drawn, firsts = result.tokens, (self.rows.stops - self.rows.counts).tolist()
        result.tokens = [drawn[at] for at in kept]
        result.accepted = {row: drawn[firsts[row] : kept[row]] for row in self.rows.step.drafts}


class PendingStep:
    """Made when all of a step's work has been queued on the device."""

    def __init__(
        self, step_id: int, outputs: Outputs | None, group: Group, transfers: Transfers
    ) -> None:
        self._id = step_id
        self._outputs = outputs
        self._group = group
        self._transfers = transfers
        self._staging = transfers.end_step()
        self._result: StepResult | None = None
        self.store_report: Callable[[], StoreReport] | None = None
        self._done: torch.cuda.Event | None = None
        if transfers.device.type == "cuda":
            self._done = torch.cuda.Event()
            self._done.record(torch.cuda.current_stream(transfers.device))

    def ready(self) -> bool:
        """Whether ``result`` would return without waiting."""
        return self._done is None or self._done.query()

    def discard(self) -> None:
        """Wait as ``result`` does, for a step whose outputs mean nothing."""
        self._outputs = None
        self.result()

    def result(self) -> StepResult:
        """Wait for the device. Raises ``GroupError`` if an abort may have cut the step short."""
        if self._result is None:
            if self._done is not None:
                self._done.synchronize()
                self._group.check()
            self._result = StepResult(self._id) if self._outputs is None else self._outputs.read()
            self._transfers.recycle(self._staging)
            if self.store_report:
                self._result.store = self.store_report()
        return self._result
