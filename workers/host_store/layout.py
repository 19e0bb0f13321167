"""What the store holds, and how much. Free of torch.

An entry is one block of tokens, or one recurrent state, in all layers with that kind of cache. It
has a record for each head, so the same entry serves any shard plan.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout, StateLayout
from shardwell.parallel.plan import HeadShard, Shard
from shardwell.workers.cache import CacheKind, StateCache, blocks_for
from shardwell.workers.config import RunnerConfig
from shardwell.workers.memory import GIB, MIB
from shardwell.workers.models.parts import AnyAttention
from shardwell.workers.spec import CACHE_BYTES

_TOKENS_PER_STATE = 2048  # how the room is split between states and blocks
_MOST_SLOTS = 1 << 18  # four million tokens
_WEIGHTS_SHARE = 0.75  # of the store at most; larger weights are read from their files again
_LOAD_BYTES = 256 * MIB  # of a rank in one step, which delays that step's rows
_STAGING_BYTES = 2 * GIB  # pinned by a GPU rank at most, for saves on their way


@dataclass(frozen=True)
class HeadRecord:
    index: int  # within its entry
    offset: int
    nbytes: int


@dataclass(frozen=True)
class LayerSet:
    """The layers of one shape within an entry."""

    shape: HeadLayout | StateLayout  # of the whole model
    layers: tuple[int, ...]
    by_kv_head: tuple[HeadRecord, ...]  # of a state: its key heads' inputs to the convolution
    by_head: tuple[HeadRecord, ...]  # only a state has these

    def heads(self, shard: Shard) -> HeadShard:
        whole = self.shape.heads if isinstance(self.shape, StateLayout) else self.shape
        return shard.split_heads(whole.num_heads, whole.num_kv_heads, whole.head_dim)

    def records(self, shard: Shard) -> list[HeadRecord]:
        """Those that a rank needs."""
        own = self.heads(shard)
        by_head = self.by_head[own.heads.start : own.heads.stop]
        return [*self.by_kv_head[own.kv_heads.start : own.kv_heads.stop], *by_head]


@dataclass(frozen=True)
class EntryLayout:
    kind: CacheKind
    sets: tuple[LayerSet, ...]
    num_records: int
    nbytes: int

    def records(self, shard: Shard) -> list[HeadRecord]:
        return [record for each in self.sets for record in each.records(shard)]


def entry_layouts(config: RunnerConfig, world_size: int) -> list[EntryLayout]:
    """One for each kind of cache. But for ``kind``, they are the same at any ``world_size``."""
    layout, (whole,) = config.cache_layout(world_size), config.spec.shards(1)
    entries = []
    homes, mixers = layout.homes, [layer.mixer for layer in config.joint_spec.layers]
    for kind in layout.kinds:
        layers: dict[HeadLayout | StateLayout, list[int]] = {}
        members = [at for at, home in enumerate(homes) if home and home.group in kind.groups]
        if config.draft_model:
            # Its part of a block may never have been written. But no entry can be empty.
            members = [at for at in members if at < config.spec.num_layers] or members[:1]
        for index in members:
            if isinstance(mixer := mixers[index], AnyAttention):
                layers.setdefault(mixer.heads(whole).layout, []).append(index)
            elif mixer:
                layers.setdefault(mixer.layout(whole), []).append(index)
        entries.append(_entry_layout(kind, layers, CACHE_BYTES[config.cache_dtype]))
    return entries


def _entry_layout(
    kind: CacheKind, layers: dict[HeadLayout | StateLayout, list[int]], element_bytes: int
) -> EntryLayout:
    count = end = 0

    def take(heads: int, nbytes: int) -> tuple[HeadRecord, ...]:
        nonlocal count, end
        records = tuple(HeadRecord(count + i, end + i * nbytes, nbytes) for i in range(heads))
        count, end = count + heads, end + heads * nbytes
        return records

    sets = []
    for shape, members in layers.items():
        if isinstance(shape, StateLayout):
            heads, taps, floats = shape.heads, shape.conv_width - 1, 4 * len(members)
            by_kv_head = take(heads.num_kv_heads, floats * taps * 2 * heads.head_dim)
            by_head = take(heads.num_heads, floats * (heads.head_dim + taps) * shape.value_dim)
        else:
            nbytes = len(members) * shape.block_elements * element_bytes
            by_kv_head, by_head = take(shape.num_kv_heads, nbytes // shape.num_kv_heads), ()
        sets.append(LayerSet(shape, tuple(members), by_kv_head, by_head))
    return EntryLayout(kind, tuple(sets), count, end)


@dataclass(frozen=True)
class StoreSize:
    """Of one replica's store on one host."""

    slots: tuple[int, ...]  # for entries of each kind
    cache_bytes: int
    weight_bytes: int  # 0 if they are not kept

    @property
    def tokens(self) -> int:
        return self.slots[0] * BLOCK_SIZE


def size_store(
    config: RunnerConfig, world_size: int, ranks: Sequence[int], budget: int
) -> StoreSize:
    """For a host that has these ranks."""
    shards = config.spec.shards(world_size)
    weights = sum(config.weight_bytes(shards[rank]) for rank in ranks)
    if weights > budget * _WEIGHTS_SHARE:
        weights = 0
    entries = entry_layouts(config, world_size)
    is_state = [isinstance(entry.kind.cache, StateCache) for entry in entries]
    shares = [BLOCK_SIZE / _TOKENS_PER_STATE if state else 1 for state in is_state]
    blocks = (budget - weights) / sum(e.nbytes * s for e, s in zip(entries, shares, strict=True))
    slots = tuple(math.floor(min(blocks, _MOST_SLOTS) * share) for share in shares)
    cache_bytes = sum(entry.nbytes * count for entry, count in zip(entries, slots, strict=True))
    return StoreSize(slots, cache_bytes, weights)


def copy_limits(config: RunnerConfig, world_size: int) -> tuple[int, int]:
    """In device blocks: the most that a step loads, and the most that are being saved at once."""
    layout = config.cache_layout(world_size)
    page = max(map(config.page_bytes, config.spec.shards(world_size)))
    block_bytes, largest = layout.depth * page, max(kind.num_blocks for kind in layout.kinds)
    tokens = config.max_num_batched_tokens + BLOCK_SIZE * config.max_num_seqs
    two_steps = 2 * (blocks_for(tokens) * len(layout.groups) + 2 * largest)
    saving = min(two_steps, _STAGING_BYTES // block_bytes) if config.device == "cuda" else two_steps
    return max(_LOAD_BYTES // block_bytes, largest), max(saving, largest)
