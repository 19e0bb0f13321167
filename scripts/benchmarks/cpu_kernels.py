"""Times the CPU kernels on random weights, alone and as whole passes of a Llama-shaped model.

python scripts/benchmarks/cpu_kernels.py --shape 135m --threads 2 --weights int4
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwell.kernels.arguments import Batch, Rope, SamplingRows
from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout
from shardwell.kernels.weights import DenseWeight, Fp4Weight, Fp8Weight, IntWeight, Weight

VOCABULARY = 49152
CONTEXT = 4096
GROUP_SIZE = 64


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: HeadLayout


SHAPES = {
    "135m": Shape(30, 576, 1536, HeadLayout(9, 3, 64, 3)),
    "360m": Shape(32, 960, 2560, HeadLayout(15, 5, 64, 3)),
    "1.7b-four-layers": Shape(4, 2048, 8192, HeadLayout(32, 32, 64, 1)),
    "8b-two-layers": Shape(2, 4096, 14336, HeadLayout(32, 8, 128, 4)),
}


def random_weight(kind: str, dtype: torch.dtype, outputs: int, columns: int) -> Weight:
    if kind == "dense":
        return DenseWeight(torch.empty(outputs, columns, dtype=dtype).uniform_(-0.03, 0.03))
    levels = 16 if kind in ("int4", "fp4") else 126
    codes = torch.randint(levels, (outputs, columns), dtype=torch.uint8)
    if kind == "fp4":
        ones = torch.full((outputs, columns // 16), 0x38, dtype=torch.uint8)
        return Fp4Weight(codes, ones, torch.full((outputs,), 0.005), 16)
    scales = torch.full((outputs, columns // GROUP_SIZE), 0.06 / levels)
    if kind == "fp8":
        return Fp8Weight(codes, scales / 10, GROUP_SIZE)
    zeros = torch.full(scales.shape, levels // 2, dtype=torch.int16)
    return IntWeight(codes, scales, zeros, int(kind[3:]), GROUP_SIZE)


def batch_of(sequences: int, new: int, length: int) -> Batch:
    """Sequences of one length, each computing its last ``new`` tokens."""
    tables = torch.arange(sequences * -(-length // BLOCK_SIZE)).view(sequences, -1)
    positions = torch.arange(length - new, length)
    slots = tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    return Batch(
        token_ids=torch.randint(VOCABULARY, (sequences * new,)).int(),
        rope_rows=positions.repeat(sequences).int(),
        cache_slots=slots.flatten().int(),
        adapter_ids=torch.full((sequences * new,), -1).int(),
        query_starts=torch.arange(sequences + 1).int() * new,
        seq_lens=torch.full((sequences,), length).int(),
        table_rows=torch.arange(sequences).int(),
        block_tables=tables.int(),
        num_decodes=sequences if new == 1 else 0,
        chunks=() if new == 1 else ((new, length),) * sequences,
    )


class Model:
    def __init__(self, kernels: CpuKernels, shape: Shape, kind: str) -> None:
        self.kernels, self.heads = kernels, shape.heads
        queries, keys = (
            n * shape.heads.head_dim for n in (self.heads.num_heads, self.heads.num_kv_heads)
        )
        self.sizes = [
            (queries + 2 * keys, shape.hidden),
            (shape.hidden, queries),
            (2 * shape.mlp, shape.hidden),
            (shape.hidden, shape.mlp),
        ]
        weights = [random_weight(kind, kernels.dtype, *size) for size in self.sizes]
        head = random_weight("dense", kernels.dtype, 1024, shape.hidden)
        head = DenseWeight(head.dequantize().to(kernels.dtype).repeat(VOCABULARY // 1024, 1))
        start = time.perf_counter()
        self.layers = [[kernels.pack(weight) for weight in weights] for _ in range(shape.layers)]
        self.head = kernels.pack(head)
        self.pack_s = time.perf_counter() - start

        self.gain = torch.ones(shape.hidden)
        angles = torch.randn(CONTEXT, self.heads.head_dim // 2)
        self.rope = Rope(angles.cos(), angles.sin())
        self.caches = [
            kernels.allocate_cache(CONTEXT // BLOCK_SIZE, self.heads) for _ in self.layers
        ]
        qkv, everything = torch.randn(CONTEXT, self.sizes[0][0]), batch_of(1, CONTEXT, CONTEXT)
        for cache in self.caches:
            kernels.rope_and_cache(qkv, cache, everything, self.heads, self.rope)

    def matmuls(self, inputs: list[Tensor]) -> None:
        for layer in self.layers:
            for x, matrix in zip(inputs, layer, strict=True):
                self.kernels.linear(x, matrix)

    def attention(self, query: Tensor, batch: Batch, layers: int) -> None:
        for cache in self.caches[:layers]:
            self.kernels.attention(query, cache, batch, self.heads)

    def step(self, batch: Batch) -> Tensor:
        k, heads = self.kernels, self.heads
        residual = k.embed(batch.token_ids, self.head, 0)
        x = k.rms_norm(residual, self.gain, 1e-5)
        for (qkv, out, gate_up, down), cache in zip(self.layers, self.caches, strict=True):
            query = k.rope_and_cache(k.linear(x, qkv), cache, batch, heads, self.rope)
            x = k.linear(k.attention(query, cache, batch, heads), out)
            x = k.add_rms_norm(x, residual, self.gain, 1e-5)
            x = k.linear(k.act_and_mul(k.linear(x, gate_up)), down)
            x = k.add_rms_norm(x, residual, self.gain, 1e-5)
        return k.best_tokens(k.logits(x[: len(batch.seq_lens)], self.head), VOCABULARY, 0)


@dataclass(frozen=True)
class Work:
    name: str
    run: Callable[[], object]
    amount: float  # done by one run
    unit: str


def workloads(model: Model) -> Iterator[Work]:
    capture, heads, layers = model.kernels.capture, model.heads, len(model.layers)
    nbytes = sum(matrix.nbytes for layer in model.layers for matrix in layer)
    weights = layers * sum(outputs * columns for outputs, columns in model.sizes)
    for rows in 1, 4, 8, 16, 256:
        run = capture(partial(model.matmuls, [torch.randn(rows, size[1]) for size in model.sizes]))
        rate = (nbytes / 1e9, "GB/s") if rows < 16 else (2 * rows * weights / 1e9, "GFLOP/s")
        yield Work(f"matmuls, {rows} rows", run, *rate)

    width = heads.num_heads * heads.head_dim
    for sequences, length in (1, CONTEXT), (16, 192):
        query, batch = torch.randn(sequences, width), batch_of(sequences, 1, length)
        read = model.caches[0].pages.nbytes * layers * sequences * length / CONTEXT
        run = capture(partial(model.attention, query, batch, layers))
        yield Work(f"attention, {sequences} decodes at {length}", run, read / 1e9, "GB/s")
    run = capture(partial(model.attention, torch.randn(512, width), batch_of(1, 512, 2304), 2))
    yield Work("attention, 512 tokens at 2304", run, 2 * 4 * 512 * 2048 * width / 1e9, "GFLOP/s")

    one = torch.ones(1)
    for name, top_p in ("sample", 1.0), ("sample with top-p", 0.9):
        draws = SamplingRows(one, (one * 0).int(), one * top_p, one * 0, one.long())
        run = capture(partial(model.kernels.sample, 3 * torch.randn(1, VOCABULARY), draws))
        yield Work(name, run, 1, "tokens/s")

    for sequences in 1, 16:
        run = capture(partial(model.step, batch_of(sequences, 1, 192)))
        yield Work(f"step, {sequences} decodes at 192", run, sequences, "tokens/s")
    # The average chunk of a 4,096-token prompt.
    run = partial(model.kernels.run_pass, partial(model.step, batch_of(1, 512, 2304)))
    yield Work("step, 512 tokens at 2304", run, 512, "tokens/s")


def median_seconds(run: Callable[[], object], budget_s: float) -> float:
    times: list[float] = []
    while sum(times) < budget_s:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--weights", choices=["dense", "int4", "int8", "fp4", "fp8"], default="dense"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each line")
    parser.add_argument("--only", default="", help="time only the lines that contain this")
    args = parser.parse_args()

    kernels = CpuKernels(getattr(torch, args.dtype), args.threads)
    model = Model(kernels, SHAPES[args.shape], args.weights)
    print(f"{'packing':32} {model.pack_s * 1e3:9.2f} ms")
    for work in workloads(model):
        if args.only in work.name:
            seconds = median_seconds(work.run, args.seconds)
            print(
                f"{work.name:32} {seconds * 1e3:9.2f} ms {work.amount / seconds:9.1f} {work.unit}"
            )


if __name__ == "__main__":
    main()
