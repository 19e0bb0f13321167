"""Where each running request's cache blocks are, and how its forward pass is configured."""

from collections.abc import Sequence

import numpy as np
import torch

from shardwell.core.protocol import LAST_SAMPLED, NewRequest, Step
from shardwell.kernels.shapes import BLOCK_SIZE, PADDING_BLOCK
from shardwell.workers.cache import CacheLayout, CacheSpec, StateCache, WindowCache, blocks_for
from shardwell.workers.config import RunnerConfig
from shardwell.workers.runner.scheduled_batch import ScheduledBatch, require
from shardwell.workers.runner.transfer import Transfers

NO_ADAPTER = -1
_UNLOADED = -2


class BlockTable:
    """One more slot than requests can use: ``padding``, all of whose blocks are the padding block.

    The host has its own copy of the block tables, so that it never has to ask the device.
    """

    def __init__(
        self, config: RunnerConfig, layout: CacheLayout, unscaled_offset: int, transfers: Transfers
    ) -> None:
        self._transfers = transfers
        self._config = config
        self._unscaled_offset = unscaled_offset
        self.padding = config.max_num_seqs
        self._groups = layout.groups
        states = [kind.num_blocks for kind in layout.groups if isinstance(kind, StateCache)]
        count, width = self.padding + 1, max([blocks_for(config.max_model_len), *states])
        self.tables = np.full((len(layout.groups), count, width), PADDING_BLOCK, np.int32)
        self.device_tables = torch.full(
            self.tables.shape, PADDING_BLOCK, dtype=torch.int32, device=transfers.device
        )
        self.rope_offsets = np.zeros(count, np.int64)
        self.adapter_ids = np.full(count, NO_ADAPTER, np.int64)
        self.num_blocks = 0  # in the cache
        self._held = [[0] * len(layout.groups) for _ in range(count)]  # blocks in each table
        self._covered = np.zeros(count, np.int64)  # positions that all of a slot's tables can take
        self._limits = np.zeros(count, np.int64)  # positions allowed; 0 for an empty slot
        self._has_token = np.zeros(count, np.bool_)  # whether LAST_SAMPLED means anything
        self._drafts: dict[int, int] = {}  # of the last step, by slot
        self._digests: dict[int, str] = {}  # of the slots that use an adapter
        self._adapters: dict[str, int] = {}

    def clear(self) -> None:
        for slot in range(self.padding):
            self._release(slot)

    def set_adapters(self, digests: Sequence[str]) -> None:
        self._adapters = {digest: index for index, digest in enumerate(digests)}
        for slot, digest in self._digests.items():
            self.adapter_ids[slot] = self._adapters.get(digest, _UNLOADED)

    def apply(self, step: Step) -> None:
        """Release, admit and extend, in that order."""
        for slot in step.released:
            self._release(slot)
        for new_request in step.new_requests:
            self._admit(new_request)
        if step.new_blocks:
            self._extend(step.new_blocks)

    def claim(self, rows: ScheduledBatch) -> None:
        """Check that the slots can hold these rows, and note which will have sampled a token."""
        slots, step = rows.slots, rows.step
        for each in filter(None, (rows, rows.catch_up)):
            require(
                (each.ends <= self._limits[each.slots]).all(),
                "a row's slot is empty, or the row runs past the positions that its slot covers",
            )
            require((each.ends <= self._covered[each.slots]).all(), "a row lacks KV blocks")
        if self._digests:
            require(_UNLOADED not in self.adapter_ids[slots], "a row's adapter was unloaded")
        first = rows.tokens if rows.decode_only else rows.tokens[rows.stops - rows.counts]
        require(
            self._has_token[slots[first == LAST_SAMPLED]].all(),
            "LAST_SAMPLED is used where no single token was sampled last",
        )
        self._has_token[slots] = True
        if step.unsampled:
            self._has_token[slots[step.unsampled]] = False
        for row in step.provisional:
            require(
                0 < self._drafts.get(step.slots[row], 0) < step.starts[row],
                "a provisional row follows no drafts",
            )
        self._drafts = {step.slots[row]: count for row, count in step.drafts.items()}

    def _release(self, slot: int) -> None:
        require(0 <= slot < self.padding, "a slot is out of range")
        self._held[slot] = [0] * len(self._groups)
        self._covered[slot] = self._limits[slot] = 0
        self._has_token[slot] = False
        self.adapter_ids[slot] = NO_ADAPTER
        self._digests.pop(slot, None)

    def _admit(self, new_request: NewRequest) -> None:
        slot, config = new_request.slot, self._config
        self._release(slot)
        if new_request.adapter is not None:
            require(new_request.adapter in self._adapters, "an adapter is not loaded")
            self._digests[slot] = new_request.adapter
            self.adapter_ids[slot] = self._adapters[new_request.adapter]
        if config.rope_when_needed and not new_request.scaled_rope:
            self.rope_offsets[slot] = self._unscaled_offset
            self._limits[slot] = min(config.max_model_len, config.spec.rope.original_window)
        else:
            self.rope_offsets[slot] = 0
            self._limits[slot] = config.max_model_len

    def _extend(self, new_blocks: list[tuple[int, int, list[int]]]) -> None:
        num_groups, num_slots, width = self.tables.shape
        cells: list[int] = []
        added: list[int] = []
        for slot, group, blocks in new_blocks:
            require(0 <= slot < self.padding and self._limits[slot], "an empty slot gets blocks")
            require(0 <= group < num_groups, "a cache group is out of range")
            held = self._held[slot]
            require(held[group] + len(blocks) <= width, "a slot gets more blocks than it can use")
            passed = isinstance(self._groups[group], WindowCache) and not held[group]
            require(passed or PADDING_BLOCK not in blocks, "a request is given the padding block")
            first = (group * num_slots + slot) * width + held[group]
            cells += range(first, first + len(blocks))
            added += blocks
            held[group] += len(blocks)
            self._covered[slot] = min(map(_positions, self._groups, held))
        if not added:
            return
        require(min(added) >= 0 and max(added) < self.num_blocks, "a block is out of range")
        where, what = np.array(cells, np.int64), np.array(added, np.int32)
        self.tables.reshape(-1)[where] = what
        upload = self._transfers.upload
        self.device_tables.view(-1).index_copy_(0, upload(where), upload(what))


def _positions(kind: CacheSpec, blocks: int) -> int:
    if isinstance(kind, StateCache):
        return 1 << 62 if blocks >= kind.num_blocks else 0
    return blocks * BLOCK_SIZE
