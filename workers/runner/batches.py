"""Turns rows into the ``Batch`` that kernels read, in a buffer that never moves."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwell.core.protocol import LAST_SAMPLED
from shardwell.kernels.arguments import Batch
from shardwell.kernels.shapes import BLOCK_SIZE
from shardwell.workers.runner.block_table import BlockTable
from shardwell.workers.runner.scheduled_batch import BEFORE_LAST, ScheduledBatch
from shardwell.workers.runner.transfer import Flags, Ints, Transfers

# Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


def _spans(tokens: int, sequences: int, groups: int) -> list[slice]:
    """Where the token codes and then ``Batch``'s fields lie. One copy uploads them all.

    The sequences' fields come last, so that a piecewise capture finds the others in one place.
    """
    sizes = [tokens] * (3 + groups) + [sequences + 1, sequences, sequences]
    starts = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


@dataclass(frozen=True)
class _Views:
    """The buffer as a batch of one shape sees it."""

    host: list[NDArray[np.int32]]
    length: int
    codes: Tensor
    batches: list[Batch]  # one for each cache group


class BatchBuilder:
    """Also holds what the host would have to wait for: each slot's latest tokens and drafts."""

    def __init__(
        self, slots: BlockTable, transfers: Transfers, max_tokens: int, vocab_size: int
    ) -> None:
        self._transfers = transfers
        self._slots = slots
        self._vocab_size = vocab_size
        device = transfers.device
        length = _spans(max_tokens, max_tokens, len(slots.tables))[-1].stop
        self._buffer = torch.zeros(length, dtype=torch.int32, device=device)
        # A CPU has finished a step before the next is built, so it needs no second copy.
        self._host = np.zeros(length, np.int32) if self._buffer.is_cuda else self._buffer.numpy()
        self._token_ids = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        # A token's place here is its id, or after the ids that of its code and slot.
        self._meanings = torch.zeros(
            vocab_size - BEFORE_LAST * (slots.padding + 1), dtype=torch.int32, device=device
        )
        torch.arange(vocab_size, out=self._meanings[:vocab_size])
        self._held = self._meanings[vocab_size:].view(-1, slots.padding + 1).unbind()
        #: By slot, of its drafts in the last step that had any. One more entry stays 0.
        self.rejected = torch.zeros(slots.padding + 2, dtype=torch.int32, device=device)
        self.batches: list[Batch] = []  # the latest
        self._decode_views: dict[int, _Views] = {}

    def held(self, code: int) -> Tensor:
        """``[slots]``: the tokens that ``LAST_SAMPLED`` or another such code stands for."""
        return self._held[LAST_SAMPLED - code]

    def lags(self, slots: Ints, provisional: Flags) -> Tensor | None:
        """By how much these rows' positions are too high. None if none is provisional."""
        if not provisional.any():
            return None
        places = np.where(provisional, slots, len(self.rejected) - 1)
        return self.rejected.index_select(0, self._transfers.upload(places))

    def decodes(self, rows: ScheduledBatch, size: int) -> list[Batch]:
        """A batch of one-token rows, padded to ``size``. Each size always gets the same tensors."""
        if size not in self._decode_views:
            self._decode_views[size] = self._views(size, size, ())
        slots, positions, tokens = self._padded(rows.slots, rows.starts, rows.tokens, size)
        views = self._decode_views[size]
        self._write_sequences(views, np.arange(1, size + 1), positions + 1, slots)
        self._write_tokens(views, slots, positions, tokens)
        if rows.step.provisional:
            self._move_back(rows.slots, rows.provisional)
        return self.batches

    def mixed(self, rows: ScheduledBatch, size: int = 0) -> tuple[list[Batch], Ints]:
        """A batch of any rows, and where in it each row's tokens stop.

        Tokens of no sequence pad it to ``size``. Each size always gets the same ``[tokens]``
        tensors.
        """
        size = size or len(rows.tokens)
        order = np.argsort(rows.counts > 1, kind="stable")
        counts, ends, slots = rows.counts[order], rows.ends[order], rows.slots[order]
        stops = counts.cumsum()
        num_decodes = int((counts == 1).sum())
        chunks = zip(counts[num_decodes:].tolist(), ends[num_decodes:].tolist(), strict=True)
        views = self._views(size, rows.count, tuple(chunks))
        self._write_sequences(views, stops, ends, slots)

        from_stop = np.arange(len(rows.tokens)) - stops.repeat(counts)
        tokens = rows.tokens[rows.stops[order].repeat(counts) + from_stop]
        positions = ends.repeat(counts) + from_stop
        padded = self._padded(slots.repeat(counts), positions, tokens, size)
        self._write_tokens(views, *padded)
        if rows.step.provisional:
            self._move_back(slots[:num_decodes], rows.provisional[order[:num_decodes]])
        return self.batches, stops[order.argsort()]

    def _move_back(self, slots: Ints, provisional: Flags) -> None:
        """Correct the batch's leading decodes for the drafts that were rejected before them."""
        first, count, lags = self.batches[0], len(slots), self.lags(slots, provisional)
        assert lags is not None
        first.rope_rows[:count].sub_(lags)
        positions = first.seq_lens[:count].sub_(lags) - 1
        tables = self._slots.device_tables
        cells = (positions // BLOCK_SIZE).add_(first.table_rows[:count], alpha=tables.shape[2])
        offsets = positions % BLOCK_SIZE
        for batch, blocks in zip(
            self.batches, tables.flatten(1).index_select(1, cells), strict=True
        ):
            torch.add(offsets, blocks, alpha=BLOCK_SIZE, out=batch.cache_slots[:count])

    def _padded(
        self, slots: Ints, positions: Ints, tokens: Ints, size: int
    ) -> tuple[Ints, Ints, Ints]:
        if size == len(tokens):
            return slots, positions, tokens
        padded = np.zeros((3, size), np.int64)
        padded[0] = self._slots.padding
        padded[:, : len(tokens)] = slots, positions, tokens
        return padded[0], padded[1], padded[2]

    def _views(self, tokens: int, sequences: int, chunks: tuple[tuple[int, int], ...]) -> _Views:
        tables = self._slots.device_tables
        spans = _spans(tokens, sequences, len(tables))
        codes, rope_rows, adapter_ids, *by_group, query_starts, seq_lens, table_rows = (
            self._buffer[span] for span in spans
        )
        batches = [
            Batch(
                token_ids=self._token_ids[:tokens],
                rope_rows=rope_rows,
                cache_slots=cache_slots,
                adapter_ids=adapter_ids,
                query_starts=query_starts,
                seq_lens=seq_lens,
                table_rows=table_rows,
                block_tables=tables[group],
                num_decodes=sequences - len(chunks),
                chunks=chunks,
            )
            for group, cache_slots in enumerate(by_group)
        ]
        return _Views([self._host[span] for span in spans], spans[-1].stop, codes, batches)

    @staticmethod
    def _write_sequences(views: _Views, stops: Ints, lengths: Ints, slots: Ints) -> None:
        query_starts, seq_lens, table_rows = views.host[-3:]
        query_starts[0] = 0
        query_starts[1:] = stops
        seq_lens[:] = lengths
        table_rows[:] = slots

    def _write_tokens(self, views: _Views, slots: Ints, positions: Ints, tokens: Ints) -> None:
        """Fill in what each token needs, and send the finished batch to the device."""
        state = self._slots
        codes, rope_rows, adapter_ids = views.host[:3]
        held = self._vocab_size + (LAST_SAMPLED - tokens) * (state.padding + 1) + slots
        codes[:] = np.where(tokens < 0, held, tokens)
        rope_rows[:] = positions + state.rope_offsets[slots]
        columns, offsets = np.divmod(positions, BLOCK_SIZE)
        for group, cache_slots in enumerate(views.host[3:-3]):
            cache_slots[:] = state.tables[group, slots, columns] * BLOCK_SIZE + offsets
        adapter_ids[:] = state.adapter_ids[slots]
        if self._buffer.is_cuda:
            self._transfers.upload_into(self._buffer[: views.length], self._host[: views.length])
        torch.index_select(self._meanings, 0, views.codes, out=views.batches[0].token_ids)
        self.batches = views.batches
