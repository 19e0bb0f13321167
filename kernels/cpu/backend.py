"""The kernel interface on a CPU: each method allocates its result and launches native tasks."""

from collections.abc import Callable, Sequence
from functools import lru_cache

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
from shardwell.kernels.cpu import units
from shardwell.kernels.cpu.launch import KernelLauncher, strided
from shardwell.kernels.cpu.library import Library, load
from shardwell.kernels.cpu.matrices import PackedMatrix, Packer, format_name
from shardwell.kernels.cpu.memory import reserve
from shardwell.kernels.cpu.mixers import Mixers, cache_format
from shardwell.kernels.cpu.target import (
    HISTOGRAM_BINS,
    STRIP_FLOATS,
    Target,
    host_target,
)
from shardwell.kernels.interface import Kernels, Output
from shardwell.kernels.shapes import BLOCK_SIZE, Activation, HeadLayout, Routing, StateLayout
from shardwell.kernels.weights import Weight

_LORA_STRIP = 512  # outputs in one task
_MAX_CAPTURED_ROWS = 64  # beyond this, Python's share of a pass is too small to matter


def _dense_library(target: Target, dtype: torch.dtype) -> Library:
    name = target.arithmetic(format_name(dtype))
    formatted = units.attention_unit(target, name), units.matrix_unit(target, name)
    return load(*units.common_units(target), *formatted)


def preload(dtype: torch.dtype) -> None:
    """Load, or else compile, all that a dense model of this type needs."""
    _dense_library(host_target(), dtype)


@lru_cache(maxsize=8)
def _by_head(tokens: int, heads: int, block_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts (token, head) rows by head, its inverse, and a matmul's segments."""
    rows = torch.arange(tokens * heads, dtype=torch.int32)
    segments = [
        (head * tokens + start, min(block_rows, tokens - start), head)
        for head in range(heads)
        for start in range(0, tokens, block_rows)
    ]
    order, inverse = (rows.view(size, -1).T.flatten() for size in (tokens, heads))
    return order, inverse, torch.tensor(segments, dtype=torch.int32)


class CpuKernels(Kernels[PackedMatrix, PackedMatrix]):
    """Activations are float32. Unless ``dtype`` is too, they are rounded for a matrix of integers
    or of bfloat16, where the processor has faster dot products for those. A row's result does not
    depend on its batch or on the threads, to the last bit, except that a lone row of floats times
    an int4 matrix rounds differently.

    Making one limits torch to a single thread, in the whole process: its OpenMP threads would
    otherwise spin on the cores that these kernels need.
    """

    heads_apart = True

    def __init__(self, dtype: torch.dtype, threads: int = 1, target: Target | None = None) -> None:
        if threads < 1:
            raise ValueError(f"The CPU kernels need at least one thread, not {threads}.")
        torch.set_num_threads(1)
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self._target = target or host_target()
        self._library = _dense_library(self._target, dtype)
        self._launcher = KernelLauncher(self._library, threads)
        self._packer = Packer(self._target, dtype, self._launcher)
        self._mixers = Mixers(self._target, self._launcher)
        self._empty, self._scratch = self._launcher.empty, self._launcher.scratch

    def _launch(self, name: str, tasks: int, *arguments: Tensor | float | None) -> None:
        self._launcher.launch(self._library[name], tasks, *arguments)

    def _load_routing(self) -> None:
        if "route" not in self._library:
            self._library |= load(units.routing_unit(self._target))

    def pack(self, weight: Weight) -> PackedMatrix:
        return self._packer.pack([weight])

    def pack_experts(self, weights: Sequence[Weight]) -> PackedMatrix:
        self._load_routing()
        return self._packer.pack(weights)

    def allocate_pages(self, num_blocks: int, page_bytes: int) -> Tensor:
        # Values are read a whole strip at a time, which may reach past the last of them.
        size = num_blocks * page_bytes
        return reserve(size + 4 * self._target.strip)[:size].view(num_blocks, page_bytes)

    def kv_views(self, cache: KvCache, heads: HeadLayout) -> tuple[Tensor, Tensor]:
        if heads.latent:
            return super().kv_views(cache, heads)
        data = cache.pages.view(cache.dtype)[:, : heads.block_elements]
        keys, values = data.unflatten(1, (heads.num_kv_heads, 2, -1)).unbind(2)
        # Keys are stored feature by feature. In pairs, a block's two halves alternate.
        halves = 2 if self._target.pairs(cache_format(cache.dtype), BLOCK_SIZE) else 1
        return keys.unflatten(2, (heads.head_dim, -1, halves)).permute(0, 1, 4, 3, 2), values

    def embed(
        self, token_ids: Tensor, table: PackedMatrix, first_id: int, scale: float = 1.0
    ) -> Tensor:
        out = self._empty(len(token_ids), table.columns)
        held = first_id, table.outputs, table.columns, scale
        self._launcher.launch(table.kernels["embed"], len(out), out, token_ids, table.data, *held)
        return out

    def linear(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        if matrix.input_order is not None:
            x = self._gather(x, x.shape[0], None, matrix, None)
        return self._multiply(x, matrix, bias, None, -(-x.shape[0] // matrix.block_rows))

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self.linear(x, matrix)

    def linear_by_head(self, x: Tensor, stack: PackedMatrix) -> Tensor:
        (tokens, width), heads = x.shape, len(stack.data)
        order, inverse, segments = _by_head(tokens, heads, stack.block_rows)
        inputs = self._gather(x.view(-1, width // heads), len(order), order, stack, None)
        products = self._multiply(inputs, stack, None, segments, len(segments))
        out, size = self._empty(tokens, heads * stack.outputs), stack.outputs
        self._launch("gather", len(order), out, products, size, inverse, None, None, size)
        return out

    def _gather(
        self,
        x: Tensor,
        rows: int,
        sources: Tensor | None,
        matrix: PackedMatrix,
        experts: Tensor | None,
    ) -> Tensor:
        """Rows ``sources`` of ``x``, each with its columns in the order that its expert takes."""
        out = self._empty(rows, matrix.columns)
        order = matrix.input_order, experts, matrix.columns
        self._launch("gather", rows, out, x, x.shape[1], sources, *order)
        return out

    def _multiply(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        bias: Tensor | None,
        segments: Tensor | None,
        blocks: int,
    ) -> Tensor:
        rows, columns = x.shape
        if columns != matrix.columns:
            raise ValueError(f"The matrix takes {matrix.columns} inputs, not {columns}.")
        out = self._empty(rows, matrix.outputs)
        shape, (runs, task_panels) = (columns, matrix.group_size), matrix.runs(rows)
        if words := matrix.rounded_words:
            floats, x = x, self._empty(rows, words)
            self._launcher.launch(matrix.kernels["round_row"], rows, x, x.shape[1], floats, *shape)
        self._launcher.launch(
            matrix.kernels["multiply"],
            blocks * runs,
            *(out, x, x.shape[1], rows, matrix.data, matrix.outputs, *shape),
            *(matrix.output_scales, bias, segments, blocks, runs, task_panels),
            self._launcher.threads,
            *self._scratch(STRIP_FLOATS + matrix.block_rows * self._target.strip),
        )
        return out

    def add_lora(self, y: Tensor, x: Tensor, bank: LoraBank, adapter_ids: Tensor) -> None:
        rows, (_, outputs, rank) = x.shape[0], bank.b.shape
        low = self._empty(rows, rank)
        self._launch("lora_down", rows * rank // 16, low, x, bank.a, adapter_ids, rank, x.shape[1])
        tasks = rows * -(-outputs // _LORA_STRIP)
        self._launch("lora_up", tasks, y, low, bank.b, adapter_ids, rank, outputs, _LORA_STRIP)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width)
        self._launch("rms_norm", rows, out, x, None, weight, width, eps)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width)
        self._launch("rms_norm", rows, out, residual, x, weight, width, eps)
        return out

    def sum_squares(self, x: Tensor, groups: NormGroups) -> Tensor:
        (rows, width), count = x.shape, groups.spans.shape[0]
        out = self._empty(rows, count)
        self._launch("sum_squares", rows, out, x, width, groups.spans, count)
        return out

    def normalize_groups(self, x: Tensor, squares: Tensor, groups: NormGroups) -> None:
        norms = groups.spans, groups.spans.shape[0], groups.gain, groups.eps
        self._launch("normalize_groups", x.shape[0], x, x.shape[1], squares, *norms)

    def scaled_add(self, total: Tensor, x: Tensor, total_scale: float, x_scale: float) -> None:
        self._launch("scaled_add", x.shape[0], total, x, x.shape[1], total_scale, x_scale)

    def copy_rows(self, y: Tensor, x: Tensor, adapter_ids: Tensor, adapter: int) -> None:
        self._launch("copy_rows", x.shape[0], y, x, x.shape[1], adapter_ids, adapter)

    def act_and_mul(self, gate_up: Tensor, activation: Activation = "silu") -> Tensor:
        rows, width = gate_up.shape
        if activation == "relu2":
            out = self._empty(rows, width)
            self._launch("relu_squared", rows, out, gate_up, width)
            return out
        out, kind = (
            self._empty(rows, width // 2),
            (activation == "gelu_tanh", activation == "clamped_swiglu"),
        )
        self._launch("act_and_mul", rows, out, gate_up, width // 2, *kind)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor, into: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width) if into is None else into
        self._launch("sigmoid_gate", rows, out, x, gate, width, gate.shape[1], into is not None)
        return out

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        rope: Rope,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        return self._mixers.rope_and_cache(qkv, cache, batch, heads, rope, norm)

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
        return self._mixers.cache_latent(
            query, absorbed, latent, cache, batch, heads, rope, gain, eps
        )

    def attention(
        self,
        query: Tensor,
        cache: KvCache,
        batch: Batch,
        heads: HeadLayout,
        options: AttentionOptions = CAUSAL,
    ) -> Tensor:
        return self._mixers.attention(query, cache, batch, heads, options)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: DeltaWeights,
    ) -> Tensor:
        return self._mixers.recur(qkvz, ba, cache, batch, layout, weights)

    def mamba(
        self,
        cbxz: Tensor,
        dt: Tensor,
        cache: KvCache,
        batch: Batch,
        layout: StateLayout,
        weights: MambaWeights,
    ) -> Tensor:
        return self._mixers.recur(cbxz, dt, cache, batch, layout, weights)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        self._load_routing()
        (rows, count), top_k = logits.shape, routing.top_k
        ids, weights = self._empty(rows, top_k, dtype=torch.int32), self._empty(rows, top_k)
        self._launch(
            "route",
            rows,
            *(ids, weights, logits, count, top_k, routing.renormalize, routing.sigmoid),
            *(routing.scale, routing.groups, routing.top_groups, bias, expert_scales),
            *self._scratch(2 * count + routing.groups),
        )
        return ids, weights

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: PackedMatrix,
        down: PackedMatrix,
        activation: Activation = "silu",
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
        weigh_inputs: bool = False,
    ) -> Tensor:
        tokens, top_k = ids.shape
        count, pairs = len(gate_up.data), tokens * top_k
        # Sort the (token, expert) pairs by expert, and cut each expert's run into segments.
        block_rows = min(gate_up.block_rows, down.block_rows)
        blocks = min(count, pairs) + (pairs - min(count, pairs)) // block_rows
        segments = self._empty(blocks, 3, dtype=torch.int32)
        sources, experts, places = self._empty(3, pairs, dtype=torch.int32)
        cursors = self._empty(count, dtype=torch.int32)
        sorted_pairs = segments, blocks, block_rows, sources, experts, places
        self._launch("sort_by_expert", 1, *sorted_pairs, ids, pairs, top_k, cursors, count)

        hidden = self._gather(x, pairs, sources, gate_up, experts)
        hidden = self._multiply(hidden, gate_up, biases[0], segments, blocks)
        if weigh_inputs:
            self._launch("weigh_rows", pairs, hidden, places, weights, gate_up.outputs)
        hidden = self.act_and_mul(hidden, activation)
        if down.input_order is not None:
            hidden = self._gather(hidden, pairs, None, down, experts)
        hidden = self._multiply(hidden, down, biases[1], segments, blocks)
        out = self._empty(tokens, down.outputs)
        shares = None if weigh_inputs else weights
        self._launch("mix_experts", tokens, out, hidden, places, shares, top_k, down.outputs)
        return out

    def finite_rows(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, dtype=torch.int32)
        self._launch("finite_rows", rows, out, *strided(x), width)
        return out

    def best_tokens(self, logits: Tensor, width: int, first_id: int) -> Tensor:
        out = self._empty(logits.shape[0], 2)
        self._launch("best_tokens", logits.shape[0], out, *strided(logits), width, first_id)
        return out

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        count, width = logits.shape
        out = self._empty(count, dtype=torch.int32)
        settings = rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.keys
        scratch = self._scratch(2 * HISTOGRAM_BINS + 4 * width)
        self._launch("sample", count, out, *strided(logits), width, *settings, *scratch)
        return out

    def run_pass(self, run: Callable[[], Output]) -> Output:
        return self._launcher.defer(run)

    def bucket(self, rows: int) -> int | None:
        # Recording is cheap and padding is not, so every size is a bucket of its own.
        return rows if rows <= _MAX_CAPTURED_ROWS else None

    def capture(self, run: Callable[[], Output]) -> Callable[[], Output]:
        return self._launcher.record(run)
