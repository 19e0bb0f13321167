"""Makes drafts on the device, with a draft model or an MTP head.

A draft is drawn with the very noise that the model will use at its position, so the two agree
about as often when sampling as when greedy. A wrong draft costs time and changes no token.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardwell.core.protocol import DRAFTED
from shardwell.kernels.arguments import Batch
from shardwell.workers.config import RunnerConfig
from shardwell.workers.models.decoder import Caches, CausalLM
from shardwell.workers.models.mtp import MtpModule
from shardwell.workers.runner.graph_runner import GraphRunner
from shardwell.workers.runner.sample_indices import SampleIndices
from shardwell.workers.runner.sampler import Sampler
from shardwell.workers.runner.scheduled_batch import BEFORE_LAST, ScheduledBatch, draft_code
from shardwell.workers.runner.transfer import Flags, Ints
from shardwell.workers.runner.vocabulary import Vocabulary


class Drafter(ABC):
    def __init__(self, graphs: GraphRunner, sampler: Sampler, vocabulary: Vocabulary) -> None:
        self._graphs, self._builder = graphs, graphs.builder
        self._sampler, self._vocabulary = sampler, vocabulary
        self._upload = vocabulary.transfers.upload

    def propose(self, rows: ScheduledBatch) -> None:
        """Before a step's pass: make its ``DRAFTED`` tokens, for the batch builder to find."""
        if not rows.step.drafts:
            return
        counts = (rows.counts - 1) * (rows.tokens[rows.stops - 1] == DRAFTED)
        order = np.argsort(-counts, kind="stable")  # so that each pass has the first rows
        hidden: Tensor | None = None
        for number in range(counts.max()):
            own = order[counts[order] > number]
            slots, flags = rows.slots[own], rows.provisional[own]
            positions = rows.starts[own] + number  # of the latest token
            if hidden is None:
                latest = rows.tokens[(rows.stops - rows.counts)[own]]
                hidden = self._first_pass(slots, positions, latest, flags)
            else:
                latest = np.full(len(own), draft_code(number))
                hidden = self._next_pass(slots, positions, latest, flags, hidden[: len(own)])
            lags = self._builder.lags(slots, flags)
            draws = SampleIndices(own, slots, positions + 1, own, np.ones_like(flags), lags)
            tokens = self._sampler.guess(self._vocabulary, hidden, draws)
            self._builder.held(draft_code(number + 1)).index_copy_(0, self._upload(slots), tokens)

    @abstractmethod
    def follow(
        self,
        rows: ScheduledBatch,
        draws: SampleIndices,
        hidden: Tensor,
        drawn: Tensor,
        kept: Tensor,
    ) -> None:
        """After any step. ``kept`` is where each row's last kept token is in ``hidden``."""

    @abstractmethod
    def _first_pass(self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags) -> Tensor:
        """The activations that give the token after these. ``flags`` mark provisional rows."""

    @abstractmethod
    def _next_pass(
        self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags, hidden: Tensor
    ) -> Tensor: ...

    def _run(self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags) -> Tensor:
        return self._graphs.run_draft(ScheduledBatch.of_decodes(slots, positions, tokens, flags))


class ModelDrafter(Drafter):
    """Runs only when asked to, so the driver has it catch up on the tokens that it missed."""

    def __init__(
        self, model: CausalLM, graphs: GraphRunner, sampler: Sampler, vocabulary: Vocabulary
    ) -> None:
        super().__init__(graphs, sampler, vocabulary)
        graphs.set_draft(model.forward, tokens_per_row=2)

    def propose(self, rows: ScheduledBatch) -> None:
        if missed := rows.catch_up:
            self._graphs.run_draft(missed)
        super().propose(rows)

    def follow(
        self,
        rows: ScheduledBatch,
        draws: SampleIndices,
        hidden: Tensor,
        drawn: Tensor,
        kept: Tensor,
    ) -> None:
        tokens = self._builder.batches[0].token_ids.index_select(0, kept)
        self._builder.held(BEFORE_LAST).index_copy_(0, self._upload(rows.slots), tokens)

    def _first_pass(self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags) -> Tensor:
        # It never ran its own last draft, and only the device knows whether that was accepted.
        both = np.concatenate([positions - 1, positions])
        tokens = np.concatenate([np.full_like(tokens, BEFORE_LAST), tokens])
        return self._run(np.tile(slots, 2), both, tokens, np.tile(flags, 2))[len(slots) :]

    def _next_pass(
        self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags, hidden: Tensor
    ) -> Tensor:
        return self._run(slots, positions, tokens, flags)


class MtpDrafter(Drafter):
    """Needs the model's activations, so it fills its cache in every step."""

    def __init__(
        self,
        head: MtpModule,
        config: RunnerConfig,
        graphs: GraphRunner,
        sampler: Sampler,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(graphs, sampler, vocabulary)
        self._head, kernels = head, head.layer.kernels
        most = graphs.set_draft(self._forward, tokens_per_row=1)
        self._latest, self._input = (
            torch.zeros(
                rows, config.spec.hidden_size, dtype=kernels.activation_dtype, device=kernels.device
            )
            for rows in (config.max_num_seqs + 1, most)  # by slot, and by row of a pass
        )

    def follow(
        self,
        rows: ScheduledBatch,
        draws: SampleIndices,
        hidden: Tensor,
        drawn: Tensor,
        kept: Tensor,
    ) -> None:
        upload, batch, count = (
            self._upload,
            self._builder.batches[self._head.cache_group],
            len(hidden),
        )
        self._latest.index_copy_(0, upload(rows.slots), hidden.index_select(0, kept))
        following = batch.token_ids[:count].roll(-1).index_copy_(0, upload(draws.sources), drawn)
        if known := rows.step.next_tokens:
            places, tokens = draws.sources[list(known)], np.array([*known.values()], np.int32)
            following.index_copy_(0, upload(places), upload(tokens))
        shifted = replace(
            batch,
            token_ids=following,
            rope_rows=batch.rope_rows[:count],
            cache_slots=batch.cache_slots[:count],
            adapter_ids=batch.adapter_ids[:count],
        )
        self._head.write_cache(shifted, self._graphs.caches, hidden)

    def _first_pass(self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags) -> Tensor:
        hidden = self._latest.index_select(0, self._upload(slots))
        return self._next_pass(slots, positions, tokens, flags, hidden)

    def _next_pass(
        self, slots: Ints, positions: Ints, tokens: Ints, flags: Flags, hidden: Tensor
    ) -> Tensor:
        self._input[: len(slots)] = hidden
        return self._run(slots, positions - 1, tokens, flags)

    def _forward(self, batches: Sequence[Batch], caches: Caches) -> Tensor:
        batch = batches[self._head.cache_group]
        return self._head.forward(batch, caches, self._input[: len(batch.token_ids)])
