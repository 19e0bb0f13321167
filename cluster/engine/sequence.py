"""One request inside a scheduler."""

from collections.abc import Iterable
from typing import Literal, Protocol

from msgspec import Struct

from shardwell.cluster.engine.block_pool import block_key
from shardwell.cluster.engine.lookup import PromptLookup
from shardwell.cluster.engine.speculation import Acceptance
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Logprobs, NewRequest
from shardwell.kernels.shapes import BLOCK_SIZE


class Failure(Struct, array_like=True):
    """Ends one request with an error."""

    kind: Literal["non_finite", "generation", "overloaded"]
    message: str


class Grammar(Protocol):
    """The state of a request's grammar."""

    @property
    def error(self) -> str | None:
        """Why it cannot go on, if it cannot."""

    def mask(self) -> bytes | None:
        """The tokens that may come next, or None for all."""

    def advance(self, token: int) -> bool:
        """Take a token. True if nothing may follow it, not even a stop token."""


class Sequence:
    """``tokens`` is the only lasting state. All from ``slot`` on is lost at each preemption."""

    def __init__(self, id: int, request: Request, output: Iterable[int], max_len: int) -> None:
        self.id = id
        self.request = request
        self.tokens = [*request.prompt, *output]
        self.prompt_len = len(request.prompt)
        self.max_len = min(self.prompt_len + request.max_tokens, max_len)
        self.stop_tokens = frozenset(request.sampling.stop_token_ids)
        self.grammar: Grammar | None = None
        self.acceptance = Acceptance()
        self.lookup: PromptLookup | None = None
        self.pools_every_token = False  # so that no cached block can stand in for any
        self.done = False
        self.cached_tokens: int | None = None
        self.queued_at = 0.0
        self.passed_by = 0  # tokens of the requests that were admitted while it waited for blocks
        self.queue_s: float | None = None  # until it was first admitted
        self.fault_count = 0  # faults in its steps since it last got clearly further
        self.clear_at = 0  # the position that it must reach to be rid of them
        self.fault_position = 0  # or, in a prefill, the furthest that a step was to get in a fault
        self.salt = ""  # keeps its keys from all other requests'

        self.slot = -1
        self.loading = False  # its blocks are on their way from the host store
        self.computed = 0  # positions in the cache, counting those of steps in flight
        self.num_allocated_tokens = 0  # it may run up to here without ``CacheManager.prepare``
        self.tables: list[list[int]] = []  # its blocks in each cache group
        self.checkpoints: list[int] = []  # positions at which to save its state, the next one last
        self.answer_checkpoint = 0  # in blocks: where its answer's latest checkpoint is
        self.resumed_at = 0  # the first position that it ran in this slot
        self.draft_computed = 0  # positions in a draft model's part of the cache
        self.num_cached_blocks = 0  # leading blocks that the prefix cache has been offered
        self.scaled_rope = True
        self.scores: list[Logprobs] = []
        self._keys: list[bytes] = []

    @property
    def end(self) -> int:
        """The positions that it may ever run: a last token is sampled but not fed back."""
        return max(self.max_len - 1, self.prompt_len)

    @property
    def scoring(self) -> bool:
        """Whether its prompt's logprobs are still owed, which no cached block can give."""
        wanted = self.request.sampling.prompt_logprobs is not None
        return wanted and len(self.tokens) == self.prompt_len

    @property
    def can_draft(self) -> bool:
        """For the row that it has just been given. Drafting needs the slot to have run before."""
        sampling = self.request.sampling
        plain = not (self.grammar or sampling.penalized or sampling.logprobs is not None)
        return plain and not self.fault_count and self.computed > self.resumed_at + 1

    @property
    def draft_limit(self) -> int:
        """Where drafts must end, so that the driver knows its true position wherever it matters.

        That is at a checkpoint of its state, and where ``min_tokens`` lifts its ban.
        """
        limit = self.checkpoints[-1] - 1 if self.checkpoints else self.end
        first_stop = self.prompt_len + self.request.sampling.min_tokens
        banned = self.stop_tokens and self.prompt_len < first_stop > len(self.tokens)
        return min(limit, first_stop - 2) if banned else limit

    def use_rope(self, scaled: bool) -> None:
        if scaled != self.scaled_rope:
            self.scaled_rope = scaled
            self._keys = []

    def key(self, index: int, group: int = 0) -> bytes:
        """The key of a cache group's full block. It covers all that shapes K and V."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_SIZE
            parent = self._keys[-1] if self._keys else self._root()
            self._keys.append(block_key(parent, self.tokens[start : start + BLOCK_SIZE]))
        return self._keys[index] + group.to_bytes(2) if group else self._keys[index]

    def _root(self) -> bytes:
        request = self.request
        return repr((request.adapter, self.scaled_rope, request.cache_salt, self.salt)).encode()

    def reusable_blocks(self) -> int:
        """Stops short of the last token, which must run for there to be logits."""
        return 0 if self.scoring or self.pools_every_token else (len(self.tokens) - 1) // BLOCK_SIZE

    def new_request(self) -> NewRequest:
        sampling = self.request.sampling
        history = list(self.tokens) if sampling.penalized else []
        return NewRequest(
            self.slot, sampling, self.prompt_len, history, self.request.adapter, self.scaled_rope
        )
