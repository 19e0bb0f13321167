"""The records that kernels take beside their activations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from torch import Tensor

Position = TypeVar("Position", int, Tensor)


@dataclass(frozen=True)
class Batch:
    """One step's tokens: each sequence's new tokens, one sequence after another.

    All tensors are int32 and on the device. Sequences with one new token come first. A padding
    row is a sequence of length 1 whose only block is ``PADDING_BLOCK``.

    A captured pass is replayed with new contents in these tensors, so it may depend on their
    shapes and on the host fields, but never on their values. A piecewise capture depends only on
    the ``[tokens]`` tensors, which are then padded beyond the last sequence's end.
    """

    token_ids: Tensor  # [tokens]
    rope_rows: Tensor  # [tokens] row of the RoPE table
    cache_slots: Tensor  # [tokens] block * BLOCK_SIZE + offset, where the token's K and V go
    adapter_ids: Tensor  # [tokens] index into each LoraBank, or -1
    query_starts: Tensor  # [sequences + 1] where each sequence's tokens begin
    seq_lens: Tensor  # [sequences] cached tokens plus new ones
    table_rows: Tensor  # [sequences] each sequence's row of block_tables
    block_tables: Tensor  # [rows, blocks]; entries beyond a sequence's length mean nothing
    num_decodes: int  # how many leading sequences have one new token
    chunks: tuple[tuple[int, int], ...]  # (new tokens, seq_len) of each of the other sequences
    # For recurrences over drafts, [sequences]. With 0, all of a sequence's tokens run and its state
    # stays as it was. Otherwise only that many run, and the state takes them in.
    kept: Tensor | None = None
    deferred: list[Callable[[], object]] | None = None  # gets a call that repeats each recurrence

    def defer(self, recur: Callable[["Batch", Tensor, Tensor], object], *inputs: Tensor) -> None:
        if self.deferred is not None:
            copies = [x.clone() for x in inputs]  # later layers reuse their memory
            self.deferred.append(partial(recur, replace(self, deferred=None), *copies))


@dataclass(frozen=True)
class Rope:
    """Rotates ``cos.shape[1]`` pairs of features in each head and leaves the rest."""

    cos: Tensor  # [rows, pairs] float32, with any attention factor multiplied in
    sin: Tensor
    interleaved: bool = False  # pairs are (2i, 2i + 1) rather than (i, i + distance)
    span: int = 0  # that distance, if it is more than the number of pairs
    query_scales: Tensor | None = None  # [rows] float32, by which whole queries are multiplied

    @property
    def distance(self) -> int:
        return self.span or self.cos.shape[1]


@dataclass(frozen=True)
class HeadNorm:
    """RMS norms over each query and key head, applied before RoPE."""

    query: Tensor  # [head_dim]
    key: Tensor
    eps: float
    values: bool = False  # value heads are normalised too, with no gain


@dataclass(frozen=True)
class NormGroups:
    """Runs of columns with an RMS norm each. A run may go on in other ranks' tensors."""

    # [groups, 4] int32: the first column, the first that no earlier rank also holds, the end, and
    # the group's width over all ranks. A group that this rank has no part of is empty.
    spans: Tensor
    gain: Tensor  # indexed by column
    eps: float


@dataclass(frozen=True)
class AttentionOptions:
    window: int = 0  # positions that a token sees, its own included; 0 is all
    chunked: bool = False  # it sees back only to the last multiple of ``window``
    scale: float | None = None  # of the scores, if not ``head_dim ** -0.5``
    soft_cap: float = 0.0  # a score becomes ``soft_cap * tanh(score / soft_cap)``
    sinks: Tensor | None = None  # [heads] float32: one more score in each softmax, with no value

    def score_scale(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def oldest(self, position: Position) -> Position:
        """The first position that a token sees. Under a sliding window it may be negative."""
        if not self.window:
            return position * 0
        return position - position % self.window if self.chunked else position + 1 - self.window


CAUSAL = AttentionOptions()


@dataclass(frozen=True)
class DeltaWeights:
    """One rank's part of a Gated DeltaNet layer. All tensors are float32 and on the device."""

    conv: Tensor  # [channels, conv_width]; the channels are q, k and v, in that order
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class MambaWeights:
    """One rank's part of a Mamba-2 layer. All tensors are float32 and on the device."""

    conv: Tensor  # [channels, conv_width]; the channels are C, B and x, in that order
    conv_bias: Tensor  # [channels]
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: the paper's D


@dataclass(frozen=True)
class LoraBank:
    """One linear layer's adapters, zero-padded to one rank, their scaling folded into ``b``."""

    a: Tensor  # [adapters, rank, in]; rank is a multiple of 16
    b: Tensor  # [adapters, out, rank]


@dataclass(frozen=True)
class SamplingRows:
    """How to draw each row's token. Every tensor is ``[rows]`` and on the device."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps all
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    keys: Tensor  # int64; the row's only source of randomness
    # False promises that no row with a temperature has that filter, which saves a GPU launches.
    any_top_k: bool = True
    any_top_p: bool = True

    def __getitem__(self, part: slice) -> "SamplingRows":
        tensors = self.temperature, self.top_k, self.top_p, self.min_p, self.keys
        temperature, top_k, top_p, min_p, keys = (x[part] for x in tensors)
        return SamplingRows(temperature, top_k, top_p, min_p, keys, self.any_top_k, self.any_top_p)
