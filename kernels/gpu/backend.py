"""The ``Kernels`` interface on a GPU."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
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
from shardwell.kernels.candidates import CANDIDATES
from shardwell.kernels.gpu import (
    experts,
    graphs,
    lora,
    maxima,
    packing,
    recurrent,
    rowwise,
    sampling,
)
from shardwell.kernels.gpu.attention import AttentionLauncher
from shardwell.kernels.gpu.card import Card
from shardwell.kernels.gpu.linear import linear, linear_by_head
from shardwell.kernels.gpu.packing import Matrices
from shardwell.kernels.gpu.plain import REPLACES, WAITS_FOR_DEVICE, PlainKernels
from shardwell.kernels.gpu.rope import cache_latent, rope_and_cache
from shardwell.kernels.gpu.routing import route
from shardwell.kernels.interface import Forward, Kernels, Output
from shardwell.kernels.shapes import Activation, HeadLayout, Routing, StateLayout
from shardwell.kernels.weights import Weight


def _accumulate_in_float32() -> None:
    """Forbid cuBLAS, in this process, both TF32 and adding up split matmuls in 16 bits."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


class GpuKernels(Kernels[Matrices, Matrices]):
    """Activations are ``dtype``.

    With ``TRITON_INTERPRET=1`` set before Triton is imported, ``device`` may be the CPU.
    ``card`` chooses the tiles of a card other than the device's own.
    """

    def __init__(
        self, dtype: torch.dtype, device: torch.device | str = "cuda", card: Card | None = None
    ) -> None:
        self.dtype = self.activation_dtype = dtype
        self.device = torch.device(device)
        self._recorder = None
        if self.device.type == "cuda":
            if self.device.index is not None:
                torch.cuda.set_device(self.device)  # Triton launches on the current device
            _accumulate_in_float32()
            self._recorder = graphs.Recorder()
        self._card = card = card or Card.of(self.device)
        self.rounds_fp8_inputs = card.multiplies_fp8(dtype)
        self.candidates = [name for name, c in CANDIDATES.items() if card.offers(c.method, dtype)]

    def pack(self, weight: Weight) -> Matrices:
        return self.pack_experts([weight])

    def pack_experts(self, weights: Sequence[Weight]) -> Matrices:
        return packing.pack(self._card, weights, self.dtype, self.device)

    def embed(
        self, token_ids: Tensor, table: Matrices, first_id: int, scale: float = 1.0
    ) -> Tensor:
        return rowwise.embed(token_ids, table.values[0], first_id, scale)

    def linear(self, x: Tensor, matrix: Matrices, bias: Tensor | None = None) -> Tensor:
        return linear(self._card, x, matrix, bias, self.dtype)

    def logits(self, x: Tensor, matrix: Matrices) -> Tensor:
        return linear(self._card, x, matrix, None, torch.float32)

    def linear_by_head(self, x: Tensor, stack: Matrices) -> Tensor:
        return linear_by_head(x, stack)

    def add_lora(self, y: Tensor, x: Tensor, bank: LoraBank, adapter_ids: Tensor) -> None:
        lora.add_lora(self._card, y, x, bank, adapter_ids)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, eps, self._card.launches_early)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, residual, weight, eps, self._card.launches_early)

    def sum_squares(self, x: Tensor, groups: NormGroups) -> Tensor:
        return rowwise.sum_squares(x, groups)

    def normalize_groups(self, x: Tensor, squares: Tensor, groups: NormGroups) -> None:
        rowwise.normalize_groups(x, squares, groups)

    def scaled_add(self, total: Tensor, x: Tensor, total_scale: float, x_scale: float) -> None:
        rowwise.scaled_add(total, x, total_scale, x_scale)

    def copy_rows(self, y: Tensor, x: Tensor, adapter_ids: Tensor, adapter: int) -> None:
        rowwise.copy_rows(y, x, adapter_ids, adapter)

    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        return rowwise.act_and_mul(gate_up, activation, self._card.launches_early)

    def sigmoid_gate(self, x: Tensor, gate: Tensor, into: Tensor | None = None) -> Tensor:
        return rowwise.sigmoid_gate(x, gate, into)

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        return rope_and_cache(qkv, cache, batch, heads, rope, norm, self._card.launches_early)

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
        return cache_latent(query, absorbed, latent, cache, batch, heads, rope, gain, eps)

    def attention(
        self,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        def attend(batch: Batch, out: Tensor, query: Tensor) -> None:
            AttentionLauncher(self._card, query, cache, batch, heads, options, out).run()

        return self._mix(attend, batch, heads.num_heads * heads.value_dim, query)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: DeltaWeights,
    ) -> Tensor:
        recur = partial(recurrent.mix, pages=cache.pages, layout=layout, weights=weights)
        return self._mix(recur, batch, layout.value_width, qkvz, ba)

    def mamba(
        self,
        cbxz: Tensor,
        dt: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: MambaWeights,
    ) -> Tensor:
        recur = partial(recurrent.mix, pages=cache.pages, layout=layout, weights=weights)
        return self._mix(recur, batch, layout.value_width, cbxz, dt)

    def _mix(self, mixer: graphs.Mixer, batch: Batch, width: int, *inputs: Tensor) -> Tensor:
        """All that reads a batch's sequences goes through here, where a capture can be cut."""
        out = inputs[0].new_empty(len(inputs[0]), width)
        if self._recorder is None:
            mixer(batch, out, *inputs)
        else:
            self._recorder.mix(mixer, batch, out, *inputs)
        return out

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias, expert_scales, self._card.launches_early)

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
        return experts.experts(
            self._card, x, ids, weights, gate_up, down, activation, biases, weigh_inputs
        )

    def finite_rows(self, x: Tensor) -> Tensor:
        return maxima.finite_rows(x)

    def best_tokens(self, logits: Tensor, width: int, first_id: int) -> Tensor:
        return maxima.best_tokens(logits, width, first_id)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(logits, rows)

    def prefer(self, candidates: Collection[str]) -> None:
        preferred = frozenset(CANDIDATES[name] for name in candidates if name in self.candidates)
        self._card = replace(self._card, preferred=preferred)

    def fall_back(self, names: Collection[str]) -> None:
        self.prefer([each.name for each in self._card.preferred if each.name not in names])
        plain = PlainKernels(self.dtype, self.device)
        for name in set(names) - {"graphs", *CANDIDATES}:
            for method in REPLACES[name]:
                setattr(self, method, getattr(plain, method))
        self.capturable &= {"graphs", *WAITS_FOR_DEVICE}.isdisjoint(names)

    def bucket(self, rows: int) -> int | None:
        return graphs.bucket(rows)

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        return run if self._recorder is None else self._recorder.capture(run)

    def piecewise_bucket(self, tokens: int) -> int | None:
        return graphs.piecewise_bucket(tokens)

    def capture_piecewise(self, forward: Forward, batches: Sequence[Batch]) -> Forward:
        if self._recorder is None:
            return forward
        return self._recorder.capture_piecewise(forward, batches)
