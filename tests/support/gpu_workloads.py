"""The kernel calls of real models, on meta tensors."""

from dataclasses import dataclass, replace

import torch

from shardwell.kernels.arguments import (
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
from shardwell.kernels.cache import FP8
from shardwell.kernels.shapes import HeadLayout, Routing, StateLayout
from shardwell.kernels.weights import DenseWeight, Fp4Weight, Fp8Weight, IntWeight


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int
    vocabulary: int
    heads: HeadLayout
    bias: bool = False
    head_norm: bool = False
    window: int = 0
    experts: int = 0
    routing: Routing | None = None  # one with sigmoids also has a bias
    activation: str = "silu"
    float32_norms: bool = False
    state: StateLayout | None = None  # of a hybrid model, which also has sigmoid gates
    mamba: bool = False  # or else Gated DeltaNet
    chunked: bool = False
    sinks: bool = False
    soft_cap: float = 0.0
    keys_as_values: bool = False  # normalised, and with a quarter of each head rotated
    fp8_cache: bool = False


MODELS = {
    "Llama-3.1-8B": Shape(4096, 14336, 128_256, HeadLayout(32, 8, 128, 4)),
    "Qwen2.5-32B at TP=3": Shape(5120, 9216, 50_688, HeadLayout(13, 4, 128, 5, 4), bias=True),
    "SmolLM2-135M": Shape(576, 1536, 49_152, HeadLayout(9, 3, 64, 3)),
    "Phi-3-mini": Shape(3072, 8192, 32_064, HeadLayout(32, 32, 96, 1), window=2047),
    "Head size 256": Shape(3072, 8192, 32_000, HeadLayout(16, 8, 256, 2)),
    "Qwen3-30B-A3B": Shape(
        2048,
        768,
        151_936,
        HeadLayout(32, 4, 128, 8),
        head_norm=True,
        experts=128,
        routing=Routing(8),
    ),
    "Mixtral-8x7B": Shape(
        4096, 14336, 32_000, HeadLayout(32, 8, 128, 4), experts=8, routing=Routing(2)
    ),
    "Gemma-3-4B": Shape(
        2560,
        10240,
        262_208,
        HeadLayout(8, 4, 256, 2),
        head_norm=True,
        window=1024,
        activation="gelu_tanh",
        float32_norms=True,
    ),
    "Qwen3.5-9B": Shape(
        4096,
        12288,
        248_320,
        HeadLayout(16, 4, 256, 4),
        head_norm=True,
        float32_norms=True,
        state=StateLayout(HeadLayout(32, 16, 128, 2), 128, 4),
    ),
    "DeepSeek-V3 at TP=8": Shape(
        7168,
        256,
        16_160,
        HeadLayout(16, 1, 576, 128, latent=512),
        experts=256,
        routing=Routing(8, sigmoid=True, scale=2.5, groups=8, top_groups=4),
    ),
    "gpt-oss-120b": Shape(
        2880,
        2880,
        201_088,
        HeadLayout(64, 8, 64, 8),
        bias=True,
        window=128,
        experts=128,
        routing=Routing(4),
        activation="clamped_swiglu",
        sinks=True,
    ),
    "Gemma-4-31B": Shape(
        5376,
        21504,
        262_144,
        HeadLayout(32, 4, 512, 8),
        head_norm=True,
        activation="gelu_tanh",
        keys_as_values=True,
    ),
    "Gemma-2-9B": Shape(
        3584, 14336, 256_000, HeadLayout(16, 8, 256, 2), activation="gelu_tanh", soft_cap=50.0
    ),
    "Nemotron-3-Super": Shape(
        4096,
        2688,
        131_072,
        HeadLayout(32, 2, 128, 16),
        experts=512,
        routing=Routing(22, sigmoid=True, scale=5.0),
        activation="relu2",
        state=StateLayout(HeadLayout(128, 8, 128, 16), 64, 4),
        mamba=True,
    ),
    "Llama-4-Scout's attention": Shape(
        5120, 8192, 202_048, HeadLayout(40, 8, 128, 5), window=8192, chunked=True
    ),
}
MODELS |= {
    f"{name}, FP8 cache": replace(MODELS[name], fp8_cache=True)
    for name in ("Llama-3.1-8B", "Qwen3.5-9B", "DeepSeek-V3 at TP=8", "gpt-oss-120b", "Gemma-4-31B")
}
_LATENT_HEAD = 128  # features of a value, and those of a query that are not rotated


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(count, offset):
    """A view at any alignment, as a runner cuts them from one buffer."""
    return empty(offset + count, dtype=torch.int32)[offset:]


def make_batch(decodes, chunks=(), table_width=8192):
    tokens, sequences = decodes + sum(new for new, _ in chunks), decodes + len(chunks)
    per_token = [indices(tokens, index * tokens) for index in range(4)]
    per_sequence = [indices(count, tokens) for count in (sequences + 1, sequences, sequences)]
    tables = empty(1024, table_width, dtype=torch.int32)
    return Batch(*per_token, *per_sequence, tables, decodes, tuple(chunks))


#: The largest group of each form of weights; 0 is a whole row.
FORMS = {"dense": 0, "int4": 128, "int4-act-order": 32, "int4-fine": 16, "int8": 0, "fp8": 128}
FORMS |= {"fp8-by-row": 0, "nvfp4": 16, "mxfp4": 32}


def make_weight(form, outputs, columns):
    if form == "dense":
        return DenseWeight(empty(outputs, columns))
    group = min(columns & -columns, FORMS[form]) or columns
    codes, scales = empty(outputs, columns, dtype=torch.uint8), empty(outputs, columns // group)
    if form.startswith("fp8"):
        # Packing looks at the scales, on the host.
        return Fp8Weight(codes, torch.ones(scales.shape), group)
    if form.endswith("fp4"):
        return Fp4Weight(codes, scales.byte(), empty(outputs), group)
    order = empty(columns, dtype=torch.int32) if form.endswith("order") else None
    return IntWeight(codes, scales, scales.short(), int(form[3]), group, order)


class Workload:
    def __init__(self, kernels, shape, form="dense"):
        self.kernels, self.shape = kernels, shape
        heads, hidden = shape.heads, shape.hidden
        cached = heads.num_kv_heads * (1 if shape.keys_as_values else 2)
        self.qkv_width = (heads.num_heads + cached) * heads.head_dim
        self.neurons = shape.mlp * (1 if shape.activation == "relu2" else 2)
        mixed = heads.num_heads * (_LATENT_HEAD if heads.latent else heads.head_dim)
        self.table = kernels.pack(make_weight("dense", shape.vocabulary, hidden))
        self.qkv = kernels.pack(make_weight(form, self.qkv_width, hidden))
        self.out = kernels.pack(make_weight(form, hidden, mixed))
        self.gate_up, self.down = (
            kernels.pack_experts([make_weight(form, *sides)] * (shape.experts or 1))
            for sides in ((self.neurons, hidden), (hidden, shape.mlp))
        )
        self.cache = kernels.allocate_cache(200_000, heads, FP8 if shape.fp8_cache else None)

    def activations(self, *shape):
        return empty(*shape, dtype=self.kernels.dtype)

    def gain(self, width):
        return empty(width) if self.shape.float32_norms else self.activations(width)

    def attention(self, batch):
        kernels, shape, heads = self.kernels, self.shape, self.shape.heads
        if heads.latent:
            return self._latent_attention(batch)
        qkv = self.activations(len(batch.token_ids), self.qkv_width)
        angles = empty(131_072, heads.head_dim // (8 if shape.keys_as_values else 2))
        rope, gain = Rope(angles, angles, span=heads.head_dim // 2), self.gain(heads.head_dim)
        if shape.chunked:
            rope = Rope(angles, angles, True, query_scales=empty(len(angles)))
        norm = HeadNorm(gain, gain, 1e-6, shape.keys_as_values) if shape.head_norm else None
        query = kernels.rope_and_cache(qkv, self.cache, batch, heads, rope, norm)
        sinks = empty(heads.num_heads) if shape.sinks else None
        options = AttentionOptions(shape.window, shape.chunked, None, shape.soft_cap, sinks)
        return kernels.attention(query, self.cache, batch, heads, options)

    def _latent_attention(self, batch):
        kernels, heads, rows = self.kernels, self.shape.heads, len(batch.token_ids)
        key_up, value_up = (
            kernels.pack_experts([make_weight("dense", *sides)] * heads.num_heads)
            for sides in ((heads.latent, _LATENT_HEAD), (_LATENT_HEAD, heads.latent))
        )
        turned = heads.head_dim - heads.latent
        query = self.activations(rows, heads.num_heads * (_LATENT_HEAD + turned))
        inputs = (
            query,
            kernels.linear_by_head(query, key_up),
            self.activations(rows, heads.head_dim),
        )
        angles, gain = empty(131_072, turned // 2), self.gain(heads.latent)
        rope = Rope(angles, angles, True)
        query = kernels.cache_latent(*inputs, self.cache, batch, heads, rope, gain, 1e-6)
        return kernels.linear_by_head(kernels.attention(query, self.cache, batch, heads), value_up)

    def mlp(self, rows):
        kernels, shape = self.kernels, self.shape
        x = self.activations(rows, shape.hidden)
        if not shape.experts:
            hidden = kernels.act_and_mul(kernels.linear(x, self.gate_up), shape.activation)
            return kernels.linear(hidden, self.down)
        bias = empty(shape.experts) if shape.routing.sigmoid else None
        choice = kernels.route(self.activations(rows, shape.experts), shape.routing, bias)
        widths = self.neurons, shape.hidden
        biases = tuple(self.activations(shape.experts, n) if shape.bias else None for n in widths)
        return kernels.experts(x, *choice, self.gate_up, self.down, shape.activation, biases)

    def hybrid_parts(self, batch=None):
        """Gated DeltaNet, and the gates of attention's output and of a shared expert."""
        batch = batch or make_batch(3, [(200, 900)])
        kernels, layout, rows = self.kernels, self.shape.state, len(batch.token_ids)
        heads = layout.heads.num_heads
        conv = empty(layout.channels, layout.conv_width)
        weights = DeltaWeights(conv, empty(heads), empty(heads), empty(layout.value_dim), 1e-6)
        qkvz = self.activations(rows, layout.channels + layout.value_width)
        ba = self.activations(rows, 2 * heads)
        x = kernels.gated_delta(qkvz, ba, self.cache, batch, layout, weights)
        kernels.sigmoid_gate(x, self.activations(rows, 1), kernels.sigmoid_gate(x, x))

    def mamba_parts(self, batch=None):
        """Mamba-2 and its norm, and the sums of a shared expert and of an adapter's own rows."""
        batch = batch or make_batch(3, [(200, 900)])
        kernels, layout, rows = self.kernels, self.shape.state, len(batch.token_ids)
        conv, by_head = empty(layout.channels, layout.conv_width), empty(layout.heads.num_heads)
        weights = MambaWeights(conv, empty(layout.channels), by_head, by_head, by_head)
        cbxz = self.activations(rows, layout.channels + layout.value_width)
        dt = self.activations(rows, len(by_head))
        x = kernels.mamba(cbxz, dt, self.cache, batch, layout, weights)
        spans = empty(layout.heads.num_kv_heads, 4, dtype=torch.int32)
        groups = NormGroups(spans, empty(layout.value_width), 1e-5)
        kernels.normalize_groups(x, kernels.sum_squares(x, groups), groups)
        kernels.scaled_add(x, x, 1.0, 1.0)
        kernels.copy_rows(x, x, batch.adapter_ids, rows % 3)

    def layer(self, batch):
        kernels, shape, rows = self.kernels, self.shape, len(batch.token_ids)
        x, gain = self.activations(rows, shape.hidden), self.gain(shape.hidden)
        bias = self.activations(self.qkv_width) if shape.bias else None
        kernels.linear(kernels.add_rms_norm(x, x, gain, 1e-5), self.qkv, bias)
        kernels.add_rms_norm(kernels.linear(self.attention(batch), self.out), x, gain, 1e-5)
        self.mlp(rows)
        if shape.mamba:
            self.mamba_parts(batch)
        elif shape.state:
            self.hybrid_parts(batch)

    def lora(self, rows):
        x, y = self.activations(rows, self.shape.hidden), self.activations(rows, self.qkv_width)
        bank = LoraBank(self.activations(5, 32, x.shape[1]), self.activations(5, y.shape[1], 32))
        self.kernels.add_lora(y, x, bank, indices(rows, rows))

    def ends(self, rows):
        """What comes before the first layer and after the last."""
        kernels, shape = self.kernels, self.shape
        x = kernels.embed(indices(rows, rows), self.table, 0)
        x = kernels.rms_norm(x, self.gain(shape.hidden), 1e-5)
        logits = kernels.logits(x, self.table)
        kernels.finite_rows(x)
        kernels.best_tokens(logits, shape.vocabulary - 7, 0)
        floats, keys = empty(2 * rows)[rows:], empty(2 * rows, dtype=torch.int64)[rows:]
        kernels.sample(logits, SamplingRows(floats, indices(rows, rows), floats, floats, keys))

    def tour(self):
        """Few calls that still reach both kinds of attention, and matmuls small and large."""
        self.layer(make_batch(3))
        self.attention(make_batch(0, [(200, 900)]))
        for rows in 300, 2048:
            self.kernels.linear(self.activations(rows, self.shape.hidden), self.qkv)
        self.lora(3)
        self.ends(3)

    def attention_kinds(self):
        """A decode, a draft to verify and a prompt's chunk."""
        self.attention(make_batch(3, [(2, 900)]))
        self.attention(make_batch(0, [(200, 900)]))

    def long_context(self):
        self.attention(make_batch(0, [(4000, 11_000)]))

    def one_decode(self):
        self.attention(make_batch(1))

    def tall_tiles(self):
        """The rows at which a quantised or an expert's matmul takes its largest tiles."""
        self.mlp(4096 if self.shape.experts else 1024)

    def small_mlp(self):
        self.mlp(1)

    def matmuls(self):
        self.attention(make_batch(1))
        self.kernels.linear(self.activations(1, self.shape.hidden), self.qkv)
        self.lora(1)

    def warm_up(self, most_tokens=8192):
        """The shapes that ``shardwell.kernels.gpu`` asks a warm-up to run."""
        for rows in (1 << power for power in range(most_tokens.bit_length())):
            self.layer(make_batch(0, [(rows, rows)]) if rows > 1 else make_batch(1))
            self.lora(rows)
            self.ends(rows)
