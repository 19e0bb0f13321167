"""Llama-3.1-8B's shape with random weights, against what this card can do at best."""

import json
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig
from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.protocol import Request
from shardwell.workers.config import RunnerConfig
from shardwell.workers.protocol import Sampling
from shardwell.workers.spec import ModelSpec

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}
INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}
NEEDED_BYTES = 20 << 30
FAST_FLOPS = 150e12  # a slower card, such as an A10, has time for only one wave of requests

_seeds = count()


@dataclass(frozen=True)
class Sizes:
    streams: int
    short: int  # tokens in, and tokens out
    long: int


def run(rig: Rig) -> Iterator[Finding]:
    bandwidth, flops = _bandwidth(rig), _flops(rig)
    yield Finding("memory bandwidth", value=bandwidth / 1e9, unit="GB/s")
    yield Finding("matrix products", value=flops / 1e12, unit="TFLOP/s")
    rig.release()
    if not rig.tiny and torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
        yield Finding("8B model", "skipped", f"It needs {NEEDED_BYTES >> 30} GiB of free memory.")
        return
    sizes = Sizes(4, 16, 128) if rig.tiny else Sizes(256, 128, 8192)
    dense = yield from _dense(rig, sizes, bandwidth, flops)
    rig.release()
    with _start(rig, _config(rig, INT4, Sizes(1, sizes.short, 2 * sizes.short))) as engine:
        rate = _one_stream(rig, engine, sizes.short)
    yield _scored(rig, "one stream, int4", rate / dense, "x bfloat16", 1.8, f"{rate:.0f} tokens/s")


def _dense(
    rig: Rig, sizes: Sizes, bandwidth: float, flops: float
) -> Generator[Finding, None, float]:
    config = _config(rig, {}, sizes)
    spec = config.spec
    head = spec.vocab_size * spec.hidden_size
    # Of the embedding table, a token reads only one row.
    parameters = spec.weight_bytes(spec.shards(1)[0], "bfloat16") // 2 - head
    with _start(rig, config) as engine:
        single = _one_stream(rig, engine, sizes.short)
        share = 100 * single * 2 * parameters / bandwidth
        yield _scored(rig, "one stream", share, "% of bandwidth", 75, f"{single:.0f} tokens/s")

        waves = 3 if flops > FAST_FLOPS else 1
        requests = [_request(sizes.short, sizes.short) for _ in range(waves * sizes.streams)]
        rate = len(requests) * sizes.short / _seconds(rig, engine, requests)
        detail = f"{sizes.streams} streams, {sizes.short} in and out; the target is an H100's"
        yield _scored(rig, "saturated", rate, "tokens/s", 15_000, detail)

        seconds = min(_seconds(rig, engine, [_request(sizes.long, 1)]) for _ in range(3))
        work = 2 * (parameters - head) * sizes.long + _attention_flops(spec, sizes.long)
        share, detail = 100 * work / seconds / flops, f"{sizes.long / seconds:,.0f} tokens/s"
        yield _scored(rig, f"prefill of {sizes.long:,}", share, "% of FLOP/s", 65, detail)
    return single


def _config(rig: Rig, extra: dict[str, Any], sizes: Sizes) -> RunnerConfig:
    (rig.folder / "config.json").write_text(
        json.dumps(LLAMA_8B | (TINY if rig.tiny else {}) | extra)
    )
    return rig.config(
        rig.folder,
        dtype="float32" if rig.tiny else "bfloat16",
        dummy_weights=True,
        max_model_len=sizes.long + 1,
        max_num_seqs=sizes.streams,
        max_num_batched_tokens=sizes.long,
    )


def _start(rig: Rig, config: RunnerConfig) -> LocalEngine:
    return LocalEngine(config, threads=1 if rig.tiny else min(os.cpu_count() or 1, 8))


def _request(length: int, max_tokens: int) -> Request:
    """No two share a prefix."""
    prompt = np.random.default_rng(next(_seeds)).integers(0, 512, length).tolist()
    return Request(prompt, Sampling(), max_tokens)


def _seconds(rig: Rig, engine: LocalEngine, requests: list[Request]) -> float:
    completions = [engine.submit(request) for request in requests]
    seconds = rig.seconds(engine.generate)
    for completion in completions:
        assert completion.finish_reason == "length", completion.failure
    return seconds


def _one_stream(rig: Rig, engine: LocalEngine, length: int) -> float:
    """Decoded tokens per second: the prompt's own time is taken off."""
    whole, first = (
        min(_seconds(rig, engine, [_request(length, tokens)]) for _ in range(3))
        for tokens in (length, 1)
    )
    return (length - 1) / (whole - first)


def _attention_flops(spec: ModelSpec, tokens: int) -> int:
    """Two products, over the causal half of the scores."""
    return 2 * tokens**2 * spec.num_heads * spec.head_dim * spec.num_layers


def _bandwidth(rig: Rig) -> float:
    """The better of reading and copying, over far more than any cache holds."""
    source = torch.rand(1 << (20 if rig.tiny else 28), device=rig.device)
    target = torch.empty_like(source)
    read = min(rig.seconds(source.sum, 20) for _ in range(3))
    copy = min(rig.seconds(lambda: target.copy_(source), 20) for _ in range(3))
    return source.nbytes / min(read, copy / 2)


def _flops(rig: Rig) -> float:
    size, dtype = (128, torch.float32) if rig.tiny else (8192, torch.bfloat16)
    a, b = torch.randn(2, size, size, dtype=dtype, device=rig.device)
    return 2 * size**3 / min(rig.seconds(lambda: a @ b.T, 100) for _ in range(2))


def _scored(rig: Rig, name: str, value: float, unit: str, target: float, detail: str) -> Finding:
    if rig.tiny:  # the targets are a GPU's
        return Finding(name, "ok", detail, value, unit)
    return Finding(name, "ok" if value >= target else "below target", detail, value, unit, target)
