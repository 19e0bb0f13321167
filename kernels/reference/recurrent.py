"""Gated DeltaNet and Mamba-2 in plain torch, a token at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwell.kernels import state
from shardwell.kernels.arguments import Batch, DeltaWeights, MambaWeights
from shardwell.kernels.shapes import L2_NORM_EPS, StateLayout


def mix(
    qkvz: Tensor,
    gates: Tensor,
    pages: Tensor,
    batch: Batch,
    layout: StateLayout,
    weights: DeltaWeights | MambaWeights,
    max_tokens: int | None = None,
) -> Tensor:
    """``max_tokens`` bounds the temporaries, by taking that many tokens at a time."""
    batch.defer(lambda b, x, g: mix(x, g, pages, b, layout, weights, max_tokens), qkvz, gates)
    out = qkvz.new_empty(len(qkvz), layout.value_width)
    starts = batch.query_starts.tolist()
    sequences = zip(batch.seq_lens.tolist(), batch.table_rows.tolist(), strict=True)
    for index, (length, row) in enumerate(sequences):
        begin, end = starts[index : index + 2]
        blocks = batch.block_tables[row]
        recurrent, history = state.read(pages, blocks, layout)
        if length == end - begin:
            recurrent, history = torch.zeros_like(recurrent), torch.zeros_like(history)
        kept = end - begin if batch.kept is None else int(batch.kept[index])
        for rows in _spans(begin, begin + kept if kept else end, max_tokens or end - begin):
            qkv, z = qkvz[rows, : layout.channels].float(), qkvz[rows, layout.channels :].float()
            inputs = torch.cat([history, qkv])
            history = inputs[len(qkv) :]
            mixed = (inputs.unfold(0, layout.conv_width, 1) * weights.conv).sum(2)
            if isinstance(weights, MambaWeights):
                mixed = F.silu(mixed + weights.conv_bias)
                y = _selective_scan(mixed, gates[rows].float(), recurrent, layout, weights)
            else:
                y = _delta_rule(F.silu(mixed), gates[rows].float(), recurrent, layout, weights)
                y = F.rms_norm(y, y.shape[-1:], weights.norm, weights.eps)
            out[rows] = y.flatten(1) * F.silu(z)
        if kept:
            state.write(pages, blocks, layout, recurrent, history)
    return out


def _spans(begin: int, end: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, end)) for start in range(begin, end, step))


def _delta_rule(
    qkv: Tensor, ba: Tensor, recurrent: Tensor, layout: StateLayout, weights: DeltaWeights
) -> Tensor:
    """``[tokens, value heads, value_dim]``. Updates ``recurrent`` in place."""
    heads = layout.heads
    qk = qkv[:, : 2 * layout.key_width].unflatten(1, (2, -1, heads.head_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + L2_NORM_EPS).rsqrt()
    q, k = qk[:, :, [heads.kv_head(head) for head in range(heads.num_heads)], None].unbind(1)
    v = qkv[:, 2 * layout.key_width :].unflatten(1, (-1, 1, layout.value_dim))
    b, a = ba.chunk(2, dim=1)
    beta = b.sigmoid()[..., None, None]
    decay = (-weights.a_log.exp() * F.softplus(a + weights.dt_bias)).exp()[..., None, None]
    y = torch.empty_like(v)
    for token in range(len(qkv)):
        recurrent *= decay[token]
        recurrent += k[token].mT * (beta[token] * (v[token] - k[token] @ recurrent))
        y[token] = q[token] @ recurrent
    return y[:, :, 0] * float(heads.head_dim**-0.5)


def _selective_scan(
    cbx: Tensor, dt: Tensor, recurrent: Tensor, layout: StateLayout, weights: MambaWeights
) -> Tensor:
    """``[tokens, heads, value_dim]``. Updates ``recurrent`` in place."""
    heads = layout.heads
    cb = cbx[:, : 2 * layout.key_width].unflatten(1, (2, -1, heads.head_dim))
    c, b = cb[:, :, [heads.kv_head(head) for head in range(heads.num_heads)], None].unbind(1)
    x = cbx[:, 2 * layout.key_width :].unflatten(1, (-1, 1, layout.value_dim))
    step = F.softplus(dt + weights.dt_bias)[..., None, None]
    decay = (-weights.a_log.exp()[:, None, None] * step).exp()
    y: Tensor = x * weights.skip[:, None, None]
    for token in range(len(cbx)):
        recurrent *= decay[token]
        recurrent += b[token].mT * (step[token] * x[token])
        y[token] += c[token] @ recurrent
    return y[:, :, 0]
