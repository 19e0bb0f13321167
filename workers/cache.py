"""The kinds of cache that layers need, and how they all share one pool of blocks.

The layers of each kind are dealt into groups of ``depth``, and each group has a block table of its
own. There are ``depth`` tensors: a block is the same row of all of them, and serves one group.
A row of one tensor is a page. It is as large as the widest layer needs, and narrower ones share it.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwell.kernels.shapes import BLOCK_SIZE

#: A request with windows runs at most this far ahead of what it has freed, or two windows if more.
_LOOKAHEAD = 3072


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class FullCache:
    """A block for each ``BLOCK_SIZE`` tokens. A latent cache is this with narrower blocks."""

    def first_block(self, position: int) -> int:
        """The first that the token at ``position`` reads."""
        return 0


@dataclass(frozen=True)
class WindowCache:
    """The same, but the blocks that a token no longer sees are freed.

    Chunked attention has one too: it never sees further back than a window of its chunk's size.
    """

    size: int

    def first_block(self, position: int) -> int:
        return max(position + 1 - self.size, 0) // BLOCK_SIZE


@dataclass(frozen=True)
class StateCache:
    """A recurrent state, whose size does not depend on the tokens."""

    num_blocks: int


CacheSpec = FullCache | WindowCache | StateCache


class Need(NamedTuple):
    """A layer's."""

    kind: CacheSpec
    per_page: int = 1  # how many such layers fit in one
    widths: tuple[int, ...] = ()  # its bytes of a page on each rank; only equals share one


class Home(NamedTuple):
    """Where a layer's cache lies."""

    group: int
    tensor: int
    lane: int = 0  # its place among the layers that share the page


class CacheKind(NamedTuple):
    """All the groups with one kind of cache. The host store has entries of each kind."""

    cache: CacheSpec
    groups: tuple[int, ...]
    num_blocks: int  # of them all: for ``BLOCK_SIZE`` tokens, or for one state


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheSpec, ...] = (FullCache(),)
    homes: tuple[Home | None, ...] = (Home(0, 0),)  # None for a layer that mixes no tokens
    lookahead: int = _LOOKAHEAD  # in tokens

    @classmethod
    def of(cls, layers: Sequence[Need | None], token_budget: int) -> "CacheLayout":
        places: dict[int, tuple[int, int]] = {}  # each layer's page among its kind's, and its lane
        pages = Counter[CacheSpec]()
        for need in filter(None, dict.fromkeys(layers)):
            indices = [index for index, each in enumerate(layers) if each == need]
            first = pages[need.kind] * need.per_page
            places |= {at: divmod(place, need.per_page) for place, at in enumerate(indices, first)}
            pages[need.kind] += -(-len(indices) // need.per_page)

        def wastes_little(depth: int) -> bool:
            unused = {kind: -count % depth for kind, count in pages.items()}
            return not unused.get(FullCache()) and 6 * sum(unused.values()) <= pages.total()

        depth = next(filter(wastes_little, range(max(pages.values()), 0, -1)))
        groups = [kind for kind, count in pages.items() for _ in range(0, count, depth)]
        homes: list[Home | None] = [None] * len(layers)
        for index, own in enumerate(layers):
            if own:
                page, lane = places[index]
                homes[index] = Home(groups.index(own.kind) + page // depth, page % depth, lane)
        widest = max((kind.size for kind in groups if isinstance(kind, WindowCache)), default=0)
        lookahead = min(2 * token_budget, max(_LOOKAHEAD, 2 * widest))
        return cls(tuple(groups), tuple(homes), lookahead)

    @property
    def depth(self) -> int:
        return 1 + max(home.tensor for home in self.homes if home)

    @property
    def kinds(self) -> list[CacheKind]:
        """Full, windows, states: in an order that does not depend on the shard plan."""
        windows = sorted({kind.size for kind in self.groups if isinstance(kind, WindowCache)})
        states = {kind for kind in self.groups if isinstance(kind, StateCache)}
        assert len(states) < 2, "no family has states of two sizes"
        kinds, ordered = [], list[CacheSpec]((FullCache(), *map(WindowCache, windows), *states))
        for cache in ordered:
            if groups := tuple(at for at, kind in enumerate(self.groups) if kind == cache):
                each = cache.num_blocks if isinstance(cache, StateCache) else 1
                kinds.append(CacheKind(cache, groups, each * len(groups)))
        return kinds

    @property
    def has_state(self) -> bool:
        return any(isinstance(kind, StateCache) for kind in self.groups)

    def request_blocks(self, length: int) -> int:
        """The most that a request of this length needs at once."""
        count, whole = 0, blocks_for(length)
        for kind in self.groups:
            if isinstance(kind, WindowCache):
                count += min(whole, blocks_for(kind.size) + blocks_for(self.lookahead) + 1)
            else:
                count += whole if isinstance(kind, FullCache) else kind.num_blocks
        return count

    def longest(self, num_blocks: int, max_model_len: int) -> int:
        """The longest request that a cache holds. One of its blocks is the padding block."""
        lengths = range(1, max_model_len + 1)
        return bisect.bisect(lengths, num_blocks - 1, key=self.request_blocks)

    def tokens(self, num_blocks: int, max_model_len: int) -> int:
        """What a cache holds, if its requests are of full length."""
        usable, each = max(num_blocks - 1, 0), self.request_blocks(max_model_len)
        if usable < each:
            return self.longest(num_blocks, max_model_len)
        return usable * blocks_for(max_model_len) // each * BLOCK_SIZE
