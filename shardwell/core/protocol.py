"""What a driver tells its runners and hears back. Free of torch.

A step carries only what is new: each token is sent once, when it is scheduled, and each block
once, when it is allocated. A runner keeps the rest in numbered slots, one for each running request.
"""

from msgspec import Struct

#: Stands in ``Step.tokens`` for the token that the slot sampled last, which is still on the device.
LAST_SAMPLED = -1
#: Stands for a draft that the ranks make themselves, with their draft model or MTP head.
DRAFTED = -2
MAX_DRAFTS = 32

#: Of the hash that names a block by its tokens.
KEY_BYTES = 16


class Sampling(Struct, frozen=True, omit_defaults=True):
    """The part of a request's parameters that chooses a token, with every default filled in."""

    seed: int = 0  # any 64-bit integer, signed or not
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over the prompt and the output
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # the EOS ids too, unless the request ignores them
    min_tokens: int = 0  # stop tokens are banned until the output is this long
    logprobs: int | None = None  # how many alternatives to report beside the chosen token
    prompt_logprobs: int | None = None
    added_token_ids: tuple[int, ...] = ()  # unknown to the model's tokenizer, but the adapter's own
    pools: bool = False  # a vector in place of a token; implied if the model cannot generate

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class NewRequest(Struct, array_like=True):
    """Gives a slot to a request, new or resumed, and empties the slot's block table."""

    slot: int
    sampling: Sampling
    prompt_len: int
    history: list[int]  # prompt and output so far if ``sampling.penalized``, else empty
    adapter: str | None = None  # digest of a loaded adapter
    scaled_rope: bool = True  # False selects the unscaled table of ``when_needed``


class StoreEntry(Struct, array_like=True):
    """A place in the host store, and the cache blocks that are copied to or from it."""

    kind: int  # an index of ``CacheLayout.kinds``
    slot: int
    key: bytes
    blocks: list[int]  # those of the kind's groups, end to end


class StoreOps(Struct, array_like=True):
    """What a step has the ranks do with the host store: in this order, and before all else."""

    clear: bool = False
    drops: list[tuple[int, int]] = []  # (kind, slot)
    saves: list[StoreEntry] = []  # their blocks' steps have been committed
    loads: list[StoreEntry] = []  # no row uses their blocks until this step has been committed
    reuses_saved: bool = False  # the step may write to blocks that it saves


class StoreReport(Struct, array_like=True):
    """Every rank's answer to ``StoreOps``."""

    damaged: list[int] = []  # indices of loads
    unwritten: int = 0  # how many of the last saves, up to this step's, are still on their way
    short_of_memory: bool = False  # the store must not grow


class StoreIndex(Struct):
    """The entries of one kind that a rank finds in the store, oldest first."""

    slots: bytes  # int32
    keys: bytes  # end to end


class Step(Struct, array_like=True, tag=0):
    """One forward pass. Row ``i`` runs ``counts[i]`` tokens of ``slots[i]`` from ``starts[i]``.

    Rows come in any order, and each samples a token after its last one unless it is ``unsampled``.
    The sparse fields are keyed by row.
    """

    id: int
    slots: list[int]
    starts: list[int]
    counts: list[int]
    tokens: list[int]  # all rows' tokens end to end; only a row's first may be LAST_SAMPLED
    new_requests: list[NewRequest] = []
    # (slot, cache group, blocks to append to that table). A window's table begins with the padding
    # block in place of those that the request has passed.
    new_blocks: list[tuple[int, int, list[int]]] = []
    released: list[int] = []  # slots that fell empty since the last step; applied first
    unsampled: list[int] = []  # rows that end inside their prompt
    # The row's last n tokens are drafts. It samples at all n + 1 positions, and keeps draws up to
    # and including the first that differs from the next draft. Never with penalties, masks or
    # logprobs, and only in a step of decodes.
    drafts: dict[int, int] = {}
    masks: dict[int, bytes] = {}  # allowed ids: bit ``id % 8`` of byte ``id // 8``
    # Prompt logprobs: the tokens that follow each of the row's last ``len(targets)`` positions,
    # not counting the position that a sampling row samples at.
    targets: dict[int, list[int]] = {}
    # Rows whose mask depends on the step before. If there are any, ``LateMasks`` is the next
    # message, and the forward pass runs without waiting for it.
    late_masks: list[int] = []
    # (source, target) blocks of recurrent states, copied before the pass: all restores, which write
    # running states, and then all saves, which read them.
    restores: list[tuple[int, int]] = []
    saves: list[tuple[int, int]] = []
    store: StoreOps | None = None  # a step that has this need have no rows
    # Rows whose start assumes that the step before accepted all of their slot's drafts. They begin
    # earlier by as many as it rejected.
    provisional: list[int] = []
    # (slot, start, tokens) that the draft model runs first, to fill its part of the cache.
    catch_up: list[tuple[int, int, list[int]]] = []
    next_tokens: dict[int, int] = {}  # the token after each unsampled row, for an MTP head


class LateMasks(Struct, array_like=True, tag=1):
    """For ``Step.late_masks``, by row. A row that is left out may draw any token."""

    masks: dict[int, bytes]


class Logprobs(Struct, array_like=True):
    """One position of the model's own distribution, before penalties, masks and temperature."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class StepResult(Struct, array_like=True):
    """Rank 0's answer to a step; others give ``id`` and ``store``. Sparse fields are by row."""

    id: int
    tokens: list[int] = []  # one for each row: its last kept draw; meaningless where unsampled
    accepted: dict[int, list[int]] = {}  # the row's drafts that were kept before that draw
    non_finite: list[int] = []  # rows, sampled or not, whose activations or logits went non-finite
    logprobs: dict[int, Logprobs] = {}
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # one for each of the row's targets
    pooled: dict[int, bytes] = {}  # float32s, in place of a pooling model's draw
    store: StoreReport | None = None
