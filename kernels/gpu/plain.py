"""Plain torch in place of a Triton kernel that fails on the user's card.

These work on the GPU back end's own packed weights and cache, so any of them can stand among the
other kernels. Unlike the reference, each goes through its input in slices: the memory that was
planned for a step has to do.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwell.kernels.arguments import (
    CAUSAL,
    AttentionOptions,
    Batch,
    DeltaWeights,
    HeadNorm,
    LoraBank,
    MambaWeights,
    NormGroups,
    Rope,
    SamplingRows,
)
from shardwell.kernels.cache import KvCache
from shardwell.kernels.gpu.linear import linear_by_head
from shardwell.kernels.gpu.packing import Matrices, PackedFormat, unpack
from shardwell.kernels.reference import attention, recurrent
from shardwell.kernels.reference.backend import PlainMatrix, ReferenceKernels, normalize
from shardwell.kernels.shapes import BLOCK_SIZE, Activation, HeadLayout, Routing, StateLayout

#: The kernels that can be replaced, and the methods of ``Kernels`` that each stands for.
REPLACES = {
    "embed": ("embed",),
    "rms_norm": ("rms_norm", "add_rms_norm"),
    "group_norm": ("sum_squares", "normalize_groups"),
    "scaled_add": ("scaled_add",),
    "copy_rows": ("copy_rows",),
    "act_and_mul": ("act_and_mul",),
    "sigmoid_gate": ("sigmoid_gate",),
    "linear": ("linear", "logits", "linear_by_head"),
    "lora": ("add_lora",),
    "rope": ("rope_and_cache", "cache_latent"),
    "attention": ("attention",),
    "gated_delta": ("gated_delta",),
    "mamba": ("mamba",),
    "route": ("route",),
    "experts": ("experts",),
    "finite_rows": ("finite_rows",),
    "best_tokens": ("best_tokens",),
    "sample": ("sample",),
}
#: These read lengths or routes on the host, so a pass that has one cannot be captured.
WAITS_FOR_DEVICE = ("attention", "gated_delta", "mamba", "experts")

#: Elements of one temporary tensor.
SLICE_ELEMENTS = 1 << 22
_QUERY_TILE = 128


def _slices(count: int, width: int) -> Iterator[slice]:
    step = max(1, SLICE_ELEMENTS // width)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _by_rows(x: Tensor, out: Tensor, compute: Callable[[slice], Tensor], cost: int = 1) -> Tensor:
    """``cost`` is how many more temporaries ``compute`` makes than usual."""
    for rows in _slices(len(x), x.shape[1] * cost):
        out[rows] = compute(rows)
    return out


def _multiply(
    x: Tensor, matrices: Matrices, index: int, dtype: torch.dtype, biases: Tensor | None = None
) -> Tensor:
    """``biases`` has a row for each matrix."""
    bias = None if biases is None else biases[index]
    if matrices.format == PackedFormat.DENSE and dtype == x.dtype:
        return F.linear(x, matrices.values[index], bias)
    if matrices.input_order is not None:
        x = x.index_select(1, matrices.input_order[index])
    x = x.to(dtype)
    out = x.new_empty(len(x), matrices.outputs)
    for outputs in _slices(matrices.outputs, matrices.columns):
        out[:, outputs] = F.linear(x, unpack(matrices, index, outputs).to(dtype))
    return out if bias is None else out.add_(bias)


class PlainKernels:
    """The methods are those of ``Kernels``."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._reference = ReferenceKernels(dtype, device, dtype)

    def embed(
        self, token_ids: Tensor, table: Matrices, first_id: int, scale: float = 1.0
    ) -> Tensor:
        return self._reference.embed(token_ids, PlainMatrix(table.values[0], None), first_id, scale)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _by_rows(x, torch.empty_like(x), lambda rows: normalize(x[rows], weight, eps))

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def sum_squares(self, x: Tensor, groups: NormGroups) -> Tensor:
        out = x.new_empty(len(x), len(groups.spans), dtype=torch.float32)
        return _by_rows(x, out, lambda rows: self._reference.sum_squares(x[rows], groups))

    def normalize_groups(self, x: Tensor, squares: Tensor, groups: NormGroups) -> None:
        for rows in _slices(*x.shape):
            self._reference.normalize_groups(x[rows], squares[rows], groups)

    def scaled_add(self, total: Tensor, x: Tensor, total_scale: float, x_scale: float) -> None:
        for rows in _slices(*x.shape):
            self._reference.scaled_add(total[rows], x[rows], total_scale, x_scale)

    def copy_rows(self, y: Tensor, x: Tensor, adapter_ids: Tensor, adapter: int) -> None:
        self._reference.copy_rows(y, x, adapter_ids, adapter)

    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        out = gate_up.new_empty(
            len(gate_up), gate_up.shape[1] // (1 if activation == "relu2" else 2)
        )
        return _by_rows(
            gate_up, out, lambda rows: self._reference.act_and_mul(gate_up[rows], activation)
        )

    def sigmoid_gate(self, x: Tensor, gate: Tensor, into: Tensor | None = None) -> Tensor:
        def compute(rows: slice) -> Tensor:
            gated = x[rows] * gate[rows].float().sigmoid()
            return gated if into is None else into[rows] + gated

        return _by_rows(x, torch.empty_like(x) if into is None else into, compute)

    def linear(self, x: Tensor, matrix: Matrices, bias: Tensor | None = None) -> Tensor:
        return _multiply(x, matrix, 0, x.dtype, None if bias is None else bias[None])

    def logits(self, x: Tensor, matrix: Matrices) -> Tensor:
        return _multiply(x, matrix, 0, torch.float32)

    def linear_by_head(self, x: Tensor, stack: Matrices) -> Tensor:
        return linear_by_head(x, stack)  # which is torch's own

    def add_lora(self, y: Tensor, x: Tensor, bank: LoraBank, adapter_ids: Tensor) -> None:
        for index, (a, b) in enumerate(zip(bank.a, bank.b, strict=True)):
            a, b = a.float(), b.float()
            for rows in _slices(len(x), max(x.shape[1], y.shape[1])):
                adapted = y[rows] + x[rows].float() @ a.T @ b.T
                y[rows] = torch.where(adapter_ids[rows, None] == index, adapted, y[rows])

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        def compute(rows: slice) -> Tensor:
            places = batch.rope_rows[rows], batch.cache_slots[rows]
            return attention.rope_and_cache(qkv[rows], cache, *places, heads, rope, norm)

        return _by_rows(qkv, qkv.new_empty(len(qkv), heads.num_heads * heads.head_dim), compute)

    def cache_latent(
        self,
        query: Tensor,
        absorbed: Tensor,
        latent: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        gain: Tensor,
        eps: float,
    ) -> Tensor:
        def compute(rows: slice) -> Tensor:
            inputs = query[rows], absorbed[rows], latent[rows]
            places = batch.rope_rows[rows], batch.cache_slots[rows]
            return attention.cache_latent(*inputs, cache, *places, heads, rope, gain, eps)

        out = query.new_empty(len(query), heads.num_heads * heads.head_dim)
        return _by_rows(absorbed, out, compute)

    def attention(
        self,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        out = query.new_empty(len(query), heads.num_heads * heads.value_dim)
        tables = batch.block_tables.index_select(0, batch.table_rows)
        for rows in _slices(batch.num_decodes, 4 * BLOCK_SIZE * query.shape[1]):
            positions = batch.seq_lens[rows, None].long() - 1
            span = int(positions.min()), int(positions.max())
            mixed = _attend(query[rows, None], positions, span, tables[rows], cache, heads, options)
            out[rows] = mixed[:, 0]
        token = batch.num_decodes
        for sequence, (count, length) in enumerate(batch.chunks, batch.num_decodes):
            for first in range(length - count, length, _QUERY_TILE):
                size = min(_QUERY_TILE, length - first)
                positions = torch.arange(first, first + size, device=query.device)[None]
                q, table = query[None, token : token + size], tables[sequence, None]
                span = first, first + size - 1
                out[token : token + size] = _attend(
                    q, positions, span, table, cache, heads, options
                )[0]
                token += size
        return out

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: DeltaWeights | MambaWeights,
    ) -> Tensor:
        tokens = max(1, SLICE_ELEMENTS // (layout.channels * layout.conv_width))
        return recurrent.mix(qkvz, ba, cache.pages, batch, layout, weights, tokens)

    mamba = gated_delta

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._reference.route(logits, routing, bias, expert_scales)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Matrices,
        down: Matrices,
        activation: Activation = "silu",
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
        weigh_inputs: bool = False,
    ) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        choices, shares = ids.flatten(), weights.flatten()
        counts = choices.bincount(minlength=len(gate_up.values)).tolist()
        # A few of FP8's weights outweigh the rest, so rounding them again would not average out.
        dtype = torch.float32 if down.format in (PackedFormat.FP8, PackedFormat.E4M3) else x.dtype
        for expert, chosen in enumerate(torch.split(choices.argsort(), counts)):
            for part in _slices(len(chosen), x.shape[1]):
                rows, share = chosen[part] // ids.shape[1], shares[chosen[part], None]
                hidden = _multiply(x[rows], gate_up, expert, dtype, biases[0])
                hidden = self.act_and_mul(
                    hidden.mul_(share) if weigh_inputs else hidden, activation
                )
                y = _multiply(hidden, down, expert, dtype, biases[1])
                out.index_add_(0, rows, y.float() if weigh_inputs else y * share)
        return out.to(x.dtype)

    def finite_rows(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), dtype=torch.int32)
        return _by_rows(x, out, lambda rows: self._reference.finite_rows(x[rows]))

    def best_tokens(self, logits: Tensor, width: int, first_id: int) -> Tensor:
        def compute(rows: slice) -> Tensor:
            return self._reference.best_tokens(logits[rows], width, first_id)

        return _by_rows(logits, logits.new_empty(len(logits), 2), compute)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        def compute(part: slice) -> Tensor:
            return self._reference.sample(logits[part], rows[part])

        return _by_rows(logits, logits.new_empty(len(logits), dtype=torch.int32), compute, cost=4)


def _attend(
    query: Tensor,  # [sequences, tokens, heads * head_dim]
    positions: Tensor,  # [sequences, tokens], rising along the tokens
    span: tuple[int, int],  # the least and the greatest of them
    tables: Tensor,  # [sequences, blocks]
    cache: KvCache,
    heads: HeadLayout,
    options: AttentionOptions,
) -> Tensor:
    """A running softmax over slices of the keys."""
    device, (sequences, tokens, _) = query.device, query.shape
    q = query.float().unflatten(2, (-1, heads.head_dim)).transpose(1, 2)
    q = q * options.score_scale(heads.head_dim)
    kv_heads = (
        torch.arange(heads.num_heads, device=device) + heads.group_offset
    ) // heads.group_size
    total = torch.zeros_like(q[..., : heads.value_dim])
    peak = q.new_full((*q.shape[:3], 1), torch.finfo(q.dtype).min)
    mass = torch.zeros_like(peak)
    if options.sinks is not None:  # a key of weight 1 so far, with no value
        peak, mass = options.sinks[:, None, None].expand_as(peak), mass + 1
    oldest, firsts = max(options.oldest(span[0]), 0), options.oldest(positions)
    width = sequences * heads.num_heads * max(tokens, heads.head_dim)
    for part in _slices(span[1] + 1 - oldest, width):
        keys = torch.arange(oldest + part.start, oldest + part.stop, device=device)
        # Before its window and beyond its length a sequence's table and blocks hold anything, so
        # it rereads the nearest key that it sees.
        read = torch.minimum(keys, positions[:, -1:]).maximum(firsts[:, :1])
        stored = cache.load(tables.gather(1, read // BLOCK_SIZE).long(), read % BLOCK_SIZE)
        k, v = (x.index_select(2, kv_heads).transpose(1, 2) for x in stored)
        scores, v = q @ k.mT, v[..., : heads.value_dim]
        if options.soft_cap:
            scores.div_(options.soft_cap).tanh_().mul_(options.soft_cap)
        hidden = (keys > positions[:, :, None]) | (keys < firsts[:, :, None])
        scores.masked_fill_(hidden[:, None], -torch.inf)
        higher = torch.maximum(peak, scores.amax(3, keepdim=True))
        fade, weights = (peak - higher).exp_(), scores.sub_(higher).exp_()
        total, mass = total * fade + weights @ v, mass * fade + weights.sum(3, keepdim=True)
        peak = higher
    return (total / mass).transpose(1, 2).flatten(2)
