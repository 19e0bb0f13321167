"""The pool of cache blocks: bookkeeping only. The blocks themselves are in the workers."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from shardwell.core.protocol import KEY_BYTES
from shardwell.kernels.shapes import PADDING_BLOCK


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would serve another's text."""
    return blake2b(parent + array("i", tokens).tobytes(), digest_size=KEY_BYTES).digest()


class BlockPool:
    """Counts references to blocks, and keeps unreferenced ones findable until they are needed."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self.releases = 0  # a refused admission is retried only once this has changed
        self.on_allocate: Callable[[int], None] | None = None
        self.drafted: set[int] = set()  # blocks of which a draft model has filled its part
        self._references = [0] * num_blocks
        # A stack, so that a small load keeps reusing the same few pages of a large cache.
        self._blank = list(range(num_blocks - 1, PADDING_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unreferenced, oldest first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def next_blank(self) -> int | None:
        """What ``allocate`` gives if it need not evict. Of unused blocks, that is the lowest."""
        return self._blank[-1] if self._blank else None

    @property
    def keys(self) -> Collection[Hashable]:
        return self._block_of.keys()

    def adopt(self, cached: Mapping[Any, int]) -> None:
        """Of a new pool: the blocks that hold something already, oldest first."""
        self._block_of = dict(cached)
        self._key_of = dict(zip(cached.values(), cached, strict=True))
        self._idle = OrderedDict.fromkeys(self._key_of)
        self._blank = [block for block in self._blank if block not in self._idle]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_of

    def find(self, key: Hashable) -> int:
        return self._block_of[key]

    def claim(self, cached: Sequence[int], more: int) -> bool:
        """Take these cached blocks, if that leaves ``more`` available."""
        if more + sum(block in self._idle for block in cached) > self.available:
            return False
        for block in cached:
            self._idle.pop(block, None)
            self._references[block] += 1
        return True

    def allocate(self, evict: bool = False) -> int:
        """One block to write to. There must be one ``available``, and with ``evict`` one idle."""
        if evict or not self._blank:
            self.uncache(self._key_of[next(iter(self._idle))])
        block = self._blank.pop()
        self._references[block] = 1
        self.drafted.discard(block)
        if self.on_allocate:
            self.on_allocate(block)
        return block

    def release(self, blocks: Sequence[int]) -> None:
        self.releases += 1
        # Last first: a prefix is then evicted after the blocks that are useless without it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def cache(self, block: int, key: Hashable) -> None:
        """Offer a full block, whose step has been committed, to later requests."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def uncache(self, key: Hashable) -> None:
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if self._references[block] == 0:
                del self._idle[block]
                self._blank.append(block)

    def uncache_all(self) -> None:
        for key in list(self._block_of):
            self.uncache(key)
