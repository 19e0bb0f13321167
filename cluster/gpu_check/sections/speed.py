"""Llama-3.1-8B's shape with random weights: speed against the card's limits, and memory."""

import os
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.gpu_check.findings import Finding
from shardwell.cluster.gpu_check.limits import measure_limits
from shardwell.cluster.gpu_check.llama import llama_config
from shardwell.cluster.gpu_check.mixed_step import mixed_step
from shardwell.cluster.gpu_check.rig import Cases, Rig
from shardwell.cluster.protocol import Request
from shardwell.core import nvml
from shardwell.core.isolation import IsolatedProcess
from shardwell.core.protocol import Sampling
from shardwell.kernels.shapes import BLOCK_SIZE
from shardwell.workers import memory
from shardwell.workers.config import RunnerConfig
from shardwell.workers.memory import GIB
from shardwell.workers.runner import Runner
from shardwell.workers.runner.backends import choose_kernels

_NEEDED_BYTES = 20 * GIB
_FAST_FLOPS = 150e12  # a slower card, such as an A10, has time for only one wave of requests

_seeds = count()


class RequestSizes(NamedTuple):
    streams: int
    short: int  # tokens in, and tokens out
    long: int


def cases(rig: Rig) -> Cases:
    return {"an 8B model": lambda: _run(rig)}


def _run(rig: Rig) -> Iterator[Finding]:
    bandwidth, flops = measure_limits(rig)
    rig.release()
    if not rig.tiny and torch.cuda.mem_get_info()[0] < _NEEDED_BYTES:
        yield Finding(status="skipped", detail=f"It needs {_NEEDED_BYTES // GIB} GiB free.")
        return
    sizes = RequestSizes(2, 4, 8) if rig.tiny else RequestSizes(256, 128, 8192)
    config = _config(rig, sizes)
    spec = config.spec
    head = spec.vocab_size * spec.hidden_size
    # Of the embedding table, a token reads only one row.
    parameters = spec.weight_bytes(spec.shards(1)[0], "bfloat16") // 2 - head
    with _start(rig, config) as engine:
        dense = _one_stream(rig, engine, sizes.short)
        share = 100 * dense * 2 * parameters / bandwidth
        yield rig.scored("one stream", share, "% of bandwidth", 85, f"{dense:.0f} tokens/s")

        waves = 3 if flops > _FAST_FLOPS else 1
        requests = [_request(sizes.short, sizes.short) for _ in range(waves * sizes.streams)]
        rate = len(requests) * sizes.short / _seconds(rig, engine, requests)
        detail = f"{sizes.streams} streams, {sizes.short} in and out; the target is an H100's"
        yield rig.scored("saturated", rate, "tokens/s", 18_000, detail)

        seconds = _prefill_seconds(rig, engine, sizes.long)
        # Attention is two matmuls, over the causal half of the scores.
        attention = 2 * sizes.long**2 * spec.num_heads * spec.head_dim * spec.num_layers
        work = 2 * (parameters - head) * sizes.long + attention
        share, detail = 100 * work / seconds / flops, f"{sizes.long / seconds:,.0f} tokens/s"
        yield rig.scored(f"prefill of {sizes.long:,}", share, "% of FLOP/s", 75, detail)
        if rig.device == "cuda":
            yield _memory(config, engine.scheduler.config.cache_tokens + BLOCK_SIZE)
            yield _mixed(rig, engine.runner, sizes.short)
    del engine
    rig.release()
    with _start(rig, _config(rig, RequestSizes(1, sizes.short, 2 * sizes.short), "int4")) as engine:
        rate = _one_stream(rig, engine, sizes.short)
    yield rig.scored("one stream, int4", rate / dense, "x bfloat16", 2, f"{rate:.0f} tokens/s")
    del engine
    rig.release()
    if rig.multiplies_fp8:
        with _start(rig, _config(rig, sizes._replace(streams=1), "fp8")) as engine:
            fp8 = _prefill_seconds(rig, engine, sizes.long)
        detail = f"{sizes.long / fp8:,.0f} tokens/s"
        yield rig.scored("prefill, FP8", seconds / fp8, "x bfloat16", 1.4, detail)


def _mixed(rig: Rig, runner: Runner, context: int) -> Finding:
    """A step from piecewise graphs and without. It takes over the runner's slots, so it is last."""
    decodes, chunk, repeats = (1, 4, 1) if rig.tiny else (64, 200, 20)
    step = mixed_step(runner, decodes, context, chunk, Sampling())

    def milliseconds() -> float:
        runner.launch(step).result()
        return 1000 * rig.seconds(lambda: runner.launch(step).result(), repeats)

    piecewise = milliseconds()
    runner.fall_back({"graphs"})
    detail = f"{decodes} decodes and a chunk of {chunk}; {milliseconds():.1f} ms without graphs"
    return Finding("a mixed step", "ok", detail, piecewise, "ms")


def _memory(config: RunnerConfig, cache_tokens: int) -> Finding:
    """What the driver says that this process holds, against the limit and the plan."""
    usage = nvml.card_usage(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    free, total = torch.cuda.mem_get_info()
    held = usage.own if usage and usage.own else total - free
    limit = (usage.total if usage else total) * config.gpu_memory_utilization
    planned = memory.plan_rank(config, config.spec.shards(1)[0], 1)
    rest = held - cache_tokens * planned.kv_per_token
    detail = (
        f"the limit is {limit / GIB:.2f}; beside the cache {rest / GIB:.2f}, where "
        f"{(planned.total - planned.kv_cache) / GIB:.2f} were planned; outside torch "
        f"{(held - torch.cuda.memory_reserved()) / GIB:.2f}, of {planned.runtime / GIB:.2f}"
    )
    return Finding("memory held", "ok" if held <= limit else "failed", detail, held / GIB, "GiB")


def _config(rig: Rig, sizes: RequestSizes, weights: str = "dense") -> RunnerConfig:
    limits = {"max_num_seqs": sizes.streams, "max_num_batched_tokens": sizes.long}
    return llama_config(rig, weights, max_model_len=sizes.long + 1, **limits)


def _start(rig: Rig, config: RunnerConfig) -> LocalEngine:
    """With the candidates that a deployment would use."""
    threads = 1 if rig.tiny else min(os.cpu_count() or 1, 8)
    if rig.device == "cpu":
        return LocalEngine(config, threads=threads)
    from shardwell.workers.kernel_check.shapes import model_shapes
    from shardwell.workers.kernel_check.tuning import time_candidates

    shapes = model_shapes(config, config.spec.shards(1)[0])
    with IsolatedProcess() as child:
        outcomes = time_candidates(child, config, shapes, None, (), lambda *_: None)
    kernels = choose_kernels(config, threads)
    kernels.prefer([name for name, outcome in outcomes.items() if outcome.won])
    return LocalEngine(config, threads=threads, kernels=kernels)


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


def _prefill_seconds(rig: Rig, engine: LocalEngine, length: int) -> float:
    return min(_seconds(rig, engine, [_request(length, 1)]) for _ in range(3))


def _one_stream(rig: Rig, engine: LocalEngine, length: int) -> float:
    """Decoded tokens per second: the prompt's own time is taken off."""
    whole, first = (
        min(_seconds(rig, engine, [_request(length, tokens)]) for _ in range(3))
        for tokens in (length, 1)
    )
    return (length - 1) / (whole - first)
