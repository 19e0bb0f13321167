"""What a back end provides. A model's forward pass is made of these calls and collectives alone.

That is what lets ``capture`` replay a pass on any device. Activations are contiguous
``[tokens, width]`` tensors of ``activation_dtype``. Kernels trust their arguments: token ids,
positions and lengths have been checked on the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shardwell.kernels import state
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
from shardwell.kernels.shapes import BLOCK_SIZE, Activation, HeadLayout, Routing, StateLayout
from shardwell.kernels.weights import Weight

Matrix = TypeVar("Matrix")  # one packed matrix
Experts = TypeVar("Experts")  # a packed stack of equal-shaped matrices
Output = TypeVar("Output")
Forward = Callable[[Sequence[Batch]], Tensor]  # a model's pass, given a batch for each cache group


class ExchangeAborted(RuntimeError):
    """A collective that a back end runs by itself ended because its exchange was aborted."""


class CaptureError(RuntimeError):
    """A pass that runs could not be captured. torch does not recover from that in this process."""


class Kernels(ABC, Generic[Matrix, Experts]):
    """A back end. Biases and LoRA banks are in ``activation_dtype``; norms may also be float32."""

    device: torch.device
    dtype: torch.dtype  # of dense weights, and of the KV cache unless that is FP8
    activation_dtype: torch.dtype
    capturable = True  # whether ``capture`` may be used
    rounds_fp8_inputs = False  # whether the input of an FP8 matrix may be rounded to FP8 too
    candidates: Collection[str] = ()  # those of ``kernels.candidates`` that the device can try
    heads_apart = False  # whether a block is laid out by KV head, and not by token

    @abstractmethod
    def pack(self, weight: Weight) -> Matrix:
        """Move a matrix of any non-empty shape to the device. Quantised codes stay packed."""

    @abstractmethod
    def pack_experts(self, weights: Sequence[Weight]) -> Experts:
        """The same for matrices of one layout, shape and group size, one for each expert."""

    def allocate_pages(self, num_blocks: int, page_bytes: int) -> Tensor:
        """``[num_blocks, page_bytes]`` uint8, for keys and values or for recurrent states."""
        return torch.empty(num_blocks, page_bytes, dtype=torch.uint8, device=self.device)

    def allocate_cache(
        self, num_blocks: int, heads: HeadLayout, dtype: torch.dtype | None = None
    ) -> KvCache:
        """Blocks for one layer alone."""
        dtype = dtype or self.dtype
        pages = self.allocate_pages(num_blocks, heads.block_elements * dtype.itemsize)
        return KvCache.over(pages, heads, dtype)

    def kv_views(self, cache: KvCache, heads: HeadLayout) -> tuple[Tensor, Tensor]:
        """Views of the keys and of the values, which ``read_blocks`` and ``write_blocks`` use.

        Each can be reshaped to ``[num_blocks, kv_heads, BLOCK_SIZE, head_dim]``.
        """
        return cache.keys.transpose(1, 2), cache.values.transpose(1, 2)

    def read_blocks(self, cache: KvCache, blocks: Tensor, heads: HeadLayout) -> Tensor:
        """A copy, ``[len(blocks), 2, kv_heads, BLOCK_SIZE, head_dim]`` on every back end.

        Like the three methods that follow, this is not part of a forward pass.
        """
        blocks = blocks.to(self.device, torch.int64)
        shape = len(blocks), heads.num_kv_heads, BLOCK_SIZE, heads.head_dim
        halves = [view.index_select(0, blocks) for view in self.kv_views(cache, heads)]
        return torch.stack([half.reshape(shape) for half in halves], dim=1)

    def write_blocks(
        self, cache: KvCache, blocks: Tensor, heads: HeadLayout, values: Tensor
    ) -> None:
        """The inverse of ``read_blocks``."""
        blocks = blocks.to(self.device, torch.int64)
        for view, new in zip(self.kv_views(cache, heads), values.unbind(1), strict=True):
            view.index_copy_(0, blocks, new.to(view).reshape(len(blocks), *view.shape[1:]))

    def read_state(
        self, cache: KvCache, blocks: Tensor, layout: StateLayout
    ) -> tuple[Tensor, Tensor]:
        """A copy of the state in ``blocks``, in the two parts that ``StateLayout`` describes."""
        return state.read(cache.pages, blocks, layout)

    def write_state(
        self, cache: KvCache, blocks: Tensor, layout: StateLayout, recurrent: Tensor, conv: Tensor
    ) -> None:
        """The inverse of ``read_state``."""
        state.write(cache.pages, blocks, layout, recurrent, conv)

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1.0) -> Tensor:
        """Rows ``token_ids - first_id`` of a dense matrix, times ``scale``; zeros for other ids."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """``x @ matrix.T + bias``, accumulated in float32."""

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """``x @ matrix.T`` as float32."""

    def finish_logits(self, logits: Tensor, scale: float, soft_cap: float) -> None:
        """Scale them in place, and cap them as attention's scores are. Never captured."""
        if soft_cap:
            logits.mul_(scale / soft_cap).tanh_().mul_(soft_cap)
        elif scale != 1:
            logits.mul_(scale)

    @abstractmethod
    def linear_by_head(self, x: Tensor, stack: Experts) -> Tensor:
        """Each head of ``x`` times its own dense matrix, which takes its leading features."""

    @abstractmethod
    def add_lora(self, y: Tensor, x: Tensor, bank: LoraBank, adapter_ids: Tensor) -> None:
        """Add each row's own adapter to ``y``. Rows with id -1 stay as they are."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add ``x`` to ``residual`` in place, and return the norm of the sum."""

    @abstractmethod
    def sum_squares(self, x: Tensor, groups: NormGroups) -> Tensor:
        """``[tokens, groups]`` float32: this rank's share of each group's sum of squares."""

    @abstractmethod
    def normalize_groups(self, x: Tensor, squares: Tensor, groups: NormGroups) -> None:
        """In place, given all ranks' ``sum_squares`` added up. Other columns stay as they are."""

    @abstractmethod
    def scaled_add(self, total: Tensor, x: Tensor, total_scale: float, x_scale: float) -> None:
        """``total = total * total_scale + x * x_scale``, in place."""

    @abstractmethod
    def copy_rows(self, y: Tensor, x: Tensor, adapter_ids: Tensor, adapter: int) -> None:
        """Replace the rows of ``y`` that use this adapter with those of ``x``."""

    @abstractmethod
    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        """``activation(gate) * up``, where the two are the halves of each row.

        ``relu2`` has no ``up``, so its result is as wide as its input.
        """

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor, into: Tensor | None = None) -> Tensor:
        """``x * sigmoid(gate)``, where ``gate`` is as wide as ``x`` or has one column.

        With ``into``, the result is added to that in place, and ``into`` is returned.
        """

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        """Rotate Q and K, store K and V at ``batch.cache_slots``, and return Q.

        If ``qkv`` ends after K, the values are the keys as they were before the norm and RoPE.
        """

    @abstractmethod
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
        """``rope_and_cache`` for a latent cache.

        A row of ``latent`` is stored with its first ``heads.latent`` features normalised and the
        rest rotated. A head of the result is that of ``absorbed``, and then as many of the last
        features of ``query``'s, rotated.
        """

    @abstractmethod
    def attention(
        self,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        """Causal attention over the cache: ``[tokens, heads * value_dim]``.

        Slots beyond a sequence's length may hold NaN from an earlier request, and must not reach
        the result even with weight 0. Scratch memory does not grow with the length of the context.
        A latent cache takes no option but the scale.

        Blocks that lie wholly before the window of a sequence's first new token may have been
        freed. Neither they nor their entries in the block table are read.
        """

    @abstractmethod
    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: DeltaWeights,
    ) -> Tensor:
        """Gated DeltaNet, from its input projections to the input of its output projection.

        That is the causal convolution and SiLU, L2 norms of q and k, the gated delta rule, and an
        RMS norm gated by z. ``qkvz`` is ``[tokens, q | k | v | z]``, ``ba`` is ``[tokens, b | a]``
        and the result is ``[tokens, value heads * value_dim]``.

        A sequence's state lies in the first ``layout.num_blocks`` blocks of its table, and is
        updated in place. With no cached tokens it starts from zero, whatever the blocks hold.
        Rows whose table is all ``PADDING_BLOCK`` get meaningless results and harm no others.
        ``batch.cache_slots`` is not used, and ``batch.kept`` and ``batch.defer`` are.
        """

    @abstractmethod
    def mamba(
        self,
        cbxz: Tensor,
        dt: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: MambaWeights,
    ) -> Tensor:
        """Mamba-2, from its input projection to the input of its norm.

        That is the causal convolution and SiLU, the selective scan, and the gate. ``cbxz`` is
        ``[tokens, C | B | x | z]`` and ``dt`` is ``[tokens, heads]``. States are as in
        ``gated_delta``.
        """

    @abstractmethod
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each row's best experts (int32) and their weights (float32), ``[tokens, top_k]``.

        Experts rank by their logits, and a group by its best one. With a ``bias``, experts rank by
        their weights plus that, and a group by the sum of its best two. ``bias`` and
        ``expert_scales``, which multiplies the final weights, are ``[experts]`` float32.

        The ids are valid even for a row of NaN.
        """

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Experts,
        down: Experts,
        activation: Activation = "silu",
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
        weigh_inputs: bool = False,
    ) -> Tensor:
        """The weighted sum of each row's experts, each ``down(act_and_mul(gate_up(x)))``.

        ``biases`` are the two stacks', ``[experts, outputs]``. With ``weigh_inputs``, the weights
        multiply what ``gate_up`` gives, and the sum is a plain one.
        """

    @abstractmethod
    def finite_rows(self, x: Tensor) -> Tensor:
        """``[rows]`` int32: 1 where the whole row is finite. Takes activations or logits."""

    @abstractmethod
    def best_tokens(self, logits: Tensor, width: int, first_id: int) -> Tensor:
        """``[rows, 2]`` float32: the maximum of the first ``width`` columns, and its token id.

        The id is ``first_id`` plus the column, the lowest on a tie. If any of those columns is
        not finite, the maximum is NaN and the id is ``first_id``. ``width`` is at least 1.
        """

    @abstractmethod
    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """``[rows]`` int32 tokens, as ``kernels.reference.sampling`` defines them.

        Logits are float32, and -inf bans a token. The ids are in range even for a row of NaN.
        """

    def prefer(self, candidates: Collection[str]) -> None:
        """Use these of its ``candidates`` and no others. Passes captured before do not change."""
        raise NotImplementedError(f"{type(self).__name__} has no candidates")

    def fall_back(self, names: Collection[str]) -> None:
        """Run plain torch in place of these kernels, and for ``"graphs"`` capture nothing more.

        A candidate among them is no longer preferred.
        """
        raise NotImplementedError(f"{type(self).__name__} has no fallbacks")

    def run_pass(self, run: Callable[[], Output]) -> Output:
        """Call ``run`` once, in the quickest way. It must be a pass that ``capture`` could take."""
        return run()

    def bucket(self, rows: int) -> int | None:
        """The padded size at which to capture a pass of ``rows`` decodes; None to run it as is."""
        return None

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        """A cheap equivalent of ``run``, which returns a tensor or a tuple of them.

        ``run`` may be called any number of times meanwhile, the same number on every rank. What a
        replay returns is valid until the next replay of any captured pass.
        """
        return run

    def piecewise_bucket(self, tokens: int) -> int | None:
        """As ``bucket``, for a pass of ``tokens`` in all that has prompt chunks."""
        return None

    def capture_piecewise(self, forward: Forward, batches: Sequence[Batch]) -> Forward:
        """As ``capture``, for all batches that have the same ``[tokens]`` tensors as these.

        Their sequences may differ, and may end before those tensors do. The rows that are left
        over must be cached in ``PADDING_BLOCK``, and their results mean nothing.
        """
        return forward
