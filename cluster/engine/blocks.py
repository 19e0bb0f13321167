"""The KV block pool: bookkeeping only. The blocks themselves are in the workers."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from shardwell.kernels.shapes import PADDING_BLOCK


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would serve another's text."""
    return blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Counts references to blocks, and keeps unreferenced ones findable until they are needed."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self.releases = 0  # while this stands still, what did not fit still does not
        self._references = [0] * num_blocks
        # A stack, so that a small load keeps reusing the same few pages of a large cache.
        self._blank = list(range(num_blocks - 1, PADDING_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unreferenced, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def claim(self, keys: Iterable[bytes], count: int) -> tuple[list[int], int] | None:
        """``count`` blocks that begin with the longest cached run of ``keys``, and its length."""
        hits = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            hits.append(block)
        if count - sum(self._references[block] > 0 for block in hits) > self.available:
            return None
        for block in hits:
            self._idle.pop(block, None)
            self._references[block] += 1
        return hits + [self.allocate() for _ in range(count - len(hits))], len(hits)

    def allocate(self) -> int:
        """One block to write to. There must be one ``available``."""
        if not self._blank:
            self.uncache([next(iter(self._idle))])
        block = self._blank.pop()
        self._references[block] = 1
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

    def cache(self, block: int, key: bytes) -> None:
        """Offer a full block, whose step has been committed, to later requests."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def uncache(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            key = self._key_of.pop(block, None)
            if key is not None:
                del self._block_of[key]
                if self._references[block] == 0:
                    del self._idle[block]
                    self._blank.append(block)
