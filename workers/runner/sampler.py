"""Chooses a step's tokens, and leaves them on the device of every rank."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shardwell.core.protocol import NewRequest, Step
from shardwell.parallel.group import GroupRef
from shardwell.workers.runner.backends import AnyKernels
from shardwell.workers.runner.logprobs import Scores, score
from shardwell.workers.runner.parameters import Parameters
from shardwell.workers.runner.penalties import Penalties
from shardwell.workers.runner.restrictions import Restrictions
from shardwell.workers.runner.sample_indices import SampleIndices
from shardwell.workers.runner.scheduled_batch import require
from shardwell.workers.runner.vocabulary import Vocabulary


@dataclass(slots=True)
class Drawn:
    tokens: Tensor  # [draws] int32
    # Only rank 0's count. In slices of the draws, as ``Kernels.best_tokens`` gives them: the
    # first column is NaN where the logits were not finite.
    maxima: list[Tensor]
    scores: list[Scores] = field(default_factory=list)


class Sampler:
    """Beyond plain greedy steps, rank 0 alone draws, so unlike devices cannot disagree."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        kernels: AnyKernels,
        group_ref: GroupRef,
        rank: int,
        num_slots: int,
    ) -> None:
        self._vocabulary = vocabulary
        self._kernels = kernels
        self._group_ref = group_ref
        self._leads = rank == 0
        self.parameters = Parameters(num_slots, vocabulary.size)
        self._restrictions = Restrictions(self.parameters, vocabulary)
        self._penalties = Penalties(
            self.parameters, num_slots if self._leads else 0, vocabulary.size, vocabulary.transfers
        )

    def admit(self, new_request: NewRequest) -> None:
        history = new_request.history
        require(new_request.prompt_len >= 0, "a prompt's length is negative")
        require(
            not history or (min(history) >= 0 and max(history) < self._vocabulary.size),
            "a token of a request's history is out of range",
        )
        self.parameters.admit(new_request)
        if self._leads:
            self._penalties.admit(new_request)

    def check(self, step: Step) -> None:
        parameters = self.parameters
        for row in step.drafts:
            slot = step.slots[row]
            require(
                not (parameters.penalized[slot] or parameters.logprobs[slot] >= 0),
                "a row with drafts has penalties or logprobs",
            )

    def draw(self, hidden: Tensor, draws: SampleIndices, masks: dict[int, bytes]) -> Drawn:
        """``hidden`` has a row for each draw."""
        vocabulary = self._vocabulary
        parts = list(vocabulary.slices(len(draws)))
        if not masks and self.parameters.all_plain(draws):
            if len(parts) == 1:
                best = vocabulary.best(hidden, draws.slots)
            else:
                best = torch.cat(
                    [vocabulary.best(hidden[part], draws.slots[part]) for part in parts]
                )
            return Drawn(best[:, 1].int(), [best])

        drawn = Drawn(torch.empty(len(draws), dtype=torch.int32, device=hidden.device), [])
        for part in parts:
            if (logits := vocabulary.logits(hidden[part], draws.slots[part])) is not None:
                # Any logit that can be drawn must be checked.
                added = self.parameters.added_cells(draws.slots[part]) % vocabulary.size
                width = max(vocabulary.width, int(added.max(initial=0)) + 1)
                drawn.maxima.append(self._kernels.best_tokens(logits, width, 0))
                tokens = self._choose(logits, draws[part], masks, drawn.scores)
                if len(parts) == 1:
                    drawn.tokens = tokens
                else:
                    drawn.tokens[part] = tokens
        self._group_ref.group.broadcast(drawn.tokens)
        return drawn

    def guess(self, vocabulary: Vocabulary, hidden: Tensor, draws: SampleIndices) -> Tensor:
        """Drafts, from their own model's ``vocabulary``. Biases and bans are left to ``draw``."""
        parts = list(vocabulary.slices(len(draws)))
        if self.parameters.all_greedy(draws.slots):
            best = [vocabulary.best(hidden[part], draws.slots[part])[:, 1] for part in parts]
            return torch.cat(best).int()
        tokens = torch.empty(len(draws), dtype=torch.int32, device=hidden.device)
        for part in parts:
            if (logits := vocabulary.logits(hidden[part], draws.slots[part])) is not None:
                vocabulary.ban_unknown(logits, np.empty(0, np.int64))
                rows = self.parameters.sampling_rows(draws[part], vocabulary.transfers)
                tokens[part] = self._kernels.sample(logits, rows)
        self._group_ref.group.broadcast(tokens)
        return tokens

    def _choose(
        self, logits: Tensor, draws: SampleIndices, masks: dict[int, bytes], scores: list[Scores]
    ) -> Tensor:
        alternatives, transfers = self.parameters.logprobs[draws.slots], self._vocabulary.transfers
        reported = np.flatnonzero((alternatives >= 0) & draws.wanted)
        if len(reported):
            index = transfers.upload(reported)
            raw = logits.index_select(0, index)
        self._restrictions.apply(logits, draws, masks)
        self._penalties.apply(logits, draws)
        tokens = self._kernels.sample(logits, self.parameters.sampling_rows(draws, transfers))
        self._penalties.count(tokens, draws)
        if len(reported):
            chosen, rows = tokens.index_select(0, index), draws.rows[reported]
            added = self.parameters.added_cells(draws.slots[reported])
            scores.append(score(raw, chosen, rows, alternatives[reported], self._vocabulary, added))
        return tokens
