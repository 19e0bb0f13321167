#!/usr/bin/env python3
"""Compare Shardwell with transformers' generate, and measure its start, memory and idle CPU."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from statistics import median
from typing import Any

import harness
import psutil
from harness import Server, note, print_table, ratio, spread, verdict
from streams import client
from workloads import MANY_STREAMS, ONE_STREAM, Workload, flawless, warm_up

from shardwell.cluster.bench.client import BenchTarget
from shardwell.cluster.bench.load import LoadSpec, run_load

OVER_TRANSFORMERS = 2.0
START_S, MEMORY_GB, IDLE_CORES = 7, 2.5, 0.2

KV_BYTES = 128 << 20  # for each rank: small, so that it bounds the cache's share of the memory
IDLE_S = 5
DTYPES = ("float32", "bfloat16", "float16")

# generate gives no time for the first token, so both sides are timed over whole requests.
WORKLOADS = [replace(each, counts="output") for each in (ONE_STREAM, MANY_STREAMS)]


@dataclass(frozen=True)
class Footprint:
    processes: int
    memory_gb: float  # proportional set size, with the KV cache
    kv_cache_gb: float  # the most of it that can be KV cache
    idle_cores: float


def main() -> None:
    parser = harness.argument_parser(__doc__)
    names = [each.name for each in WORKLOADS]
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="workloads")
    parser.add_argument("--tp", type=int, default=2, help="Shardwell's TP size")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:2], help="to try")
    parser.add_argument("--kv-bytes", type=int, default=KV_BYTES, help="each rank's KV cache")
    options = parser.parse_args()
    harness.confine(options.cores)

    works = [each for each in WORKLOADS if each.name in options.only]
    ours: dict[str, list[float]] = {work.name: [] for work in works}
    theirs: dict[str, list[float]] = {work.name: [] for work in works}
    dtypes: dict[str, str] = {}
    starts = []
    flags = ["--device", "cpu", "-tp", options.tp, "--kv-cache-memory-bytes", options.kv_bytes]
    for repeat in range(options.repeats):
        with harness.shardwell(options.model, *flags) as server:
            starts.append(first_token_at(server.url) - server.started)
            note(f"Shardwell: first token after {starts[-1]:.1f} s")
            warm_up(server.url)
            server.wait_until_idle()
            for work in works:
                ours[work.name].append(work.measure(server.url))
                note(f"Shardwell: {work.title}: {ours[work.name][-1]:,.1f}")
            if repeat == 0:  # before this process loads torch, and so takes a share of its pages
                footprint = footprint_of(server, options.tp * options.kv_bytes)
                release_s = time_to_release(server)
        for work in works:
            if repeat == 0:
                # A slow type would take minutes over the whole of a batch.
                trial = work.shortened(work.input_len // work.streams)
                speeds = {
                    d: generate(options.model, d, options.cores, trial) for d in options.dtypes
                }
                dtypes[work.name] = max(speeds, key=speeds.__getitem__)
                note(f"transformers: {work.title}, trial: {speeds}")
            theirs[work.name].append(
                generate(options.model, dtypes[work.name], options.cores, work)
            )
            note(f"transformers: {work.title}: {theirs[work.name][-1]:,.1f}")

    figures = {"shardwell": ours, "transformers": theirs, "dtypes": dtypes, "start_s": starts}
    harness.save(options, **figures, **asdict(footprint), release_s=release_s)
    rows = []
    for work in works:
        value = ratio(ours[work.name], theirs[work.name])
        rival = f"{spread(theirs[work.name])} in {dtypes[work.name]}"
        judged = [f"{value:.2f}", OVER_TRANSFORMERS, verdict(value >= OVER_TRANSFORMERS)]
        rows.append([work.title, spread(ours[work.name]), rival, *judged])
    if rows:
        name = f"Shardwell TP={options.tp}"
        print_table(["Output tokens/s", name, "transformers", "Ratio", "Target", ""], rows)
    print_table(["", "Measured", "Under", ""], costs(starts, footprint, release_s))


def first_token_at(url: str) -> float:
    run = flawless(run_load(BenchTarget(url), LoadSpec(["Hello"], {"max_tokens": 1})))
    return run.answers[0].arrivals[0]


def time_to_release(server: Server) -> float:
    """From a client's hanging up in mid-answer until its KV blocks are free."""
    body = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with client(server.url) as http, http.stream("POST", "/v1/completions", json=body) as answer:
        lines = answer.iter_lines()
        next(lines)
        start = time.perf_counter()
    while server.status()["replicas"][0]["load"]["kv_blocks_used"]:
        time.sleep(0.005)
    return time.perf_counter() - start


def footprint_of(server: Server, kv_bytes: int) -> Footprint:
    server.wait_until_idle()  # threads that wait for a next step give up
    processes = server.processes()
    before = cpu_seconds(processes)
    time.sleep(IDLE_S)
    used = sum(now - before[pid] for pid, now in cpu_seconds(processes).items())
    processes = server.processes()
    memory = sum(each.memory_full_info().pss for each in processes)
    return Footprint(len(processes), memory / 1e9, kv_bytes / 1e9, used / IDLE_S)


def cpu_seconds(processes: list[psutil.Process]) -> dict[int, float]:
    seconds = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def costs(starts: list[float], footprint: Footprint, release_s: float) -> Iterator[list[object]]:
    yield ["Start to first token, s", spread(starts), START_S, verdict(median(starts) < START_S)]
    memory, cache_gb = footprint.memory_gb, footprint.kv_cache_gb
    yield [
        f"Proportional set size of {footprint.processes} processes, GB",
        f"{memory:.2f}, of which at most {cache_gb:.2f} is KV cache",
        f"{MEMORY_GB} and the cache",
        verdict(memory < MEMORY_GB) if not 0 <= memory - MEMORY_GB < cache_gb else "too close",
    ]
    idle = footprint.idle_cores
    yield ["Cores in use when idle", f"{idle:.3f}", IDLE_CORES, verdict(idle < IDLE_CORES)]
    yield ["Disconnect to free KV blocks, s", f"{release_s:.2f}", 1, verdict(release_s < 1)]


def generate(model: str, dtype: str, threads: int, work: Workload) -> float:
    """transformers' output tokens a second, for all streams as one batch in this process."""
    import torch

    torch.set_num_threads(threads)
    loaded = load(model, dtype)
    prompts = torch.randint(loaded.config.vocab_size, (work.streams, work.input_len))
    start = time.perf_counter()
    complete(loaded, prompts, work.output_len)
    return work.streams * work.output_len / (time.perf_counter() - start)


@cache
def load(model: str, dtype: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    complete(loaded, torch.arange(8)[None], 4)  # to warm it up
    return loaded


def complete(loaded: Any, prompts: Any, tokens: int) -> None:
    import torch

    with torch.inference_mode():
        loaded.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
        )


if __name__ == "__main__":
    main()
