#!/usr/bin/env python3
"""Count the bytes that a host's ranks read from a cold disk, over the bytes that they keep.

It writes one layer of a Llama, and drops that file from the page cache before each case.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from harness import print_table
from safetensors.torch import save_file

from shardwell.workers.checkpoint.slices import EMBEDDING, WeightSlice
from shardwell.workers.checkpoint.source import locate
from shardwell.workers.config import RunnerConfig
from shardwell.workers.model_files import open_weights
from shardwell.workers.spec import ModelSpec, read_spec

SHAPES = {"8B": (4096, 14336), "70B": (8192, 28672)}  # hidden and MLP widths
FILE = "model.safetensors"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8B")
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--folder", default=".", help="one on the disk to measure")
    options = parser.parse_args()
    torch.set_num_threads(1)  # the ranks are forks
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        config = write_checkpoint(Path(folder), *SHAPES[options.shape])
        rows = [
            [size, name, *(measure(config, size, *case, advised) for advised in (False, True))]
            for size in options.tp
            for name, *case in cases(size)
        ]
    print_table(["TP", "The host's ranks", "The kernel's own read-ahead", "Ours"], rows)


def cases(size: int) -> Iterator[tuple[str, list[range], bool]]:
    """The ranks that load together in each turn, and whether the page cache outlasts a turn."""
    yield "All, together", [range(size)], True
    singly = [range(rank, rank + 1) for rank in range(size)]
    yield "All, one after another", singly, True
    yield "All, further apart than the cache holds", singly, False
    if size > 2:
        yield "Half of them", [range(size // 2)], True
    yield "One", [range(1, 2)], True


def write_checkpoint(folder: Path, hidden: int, mlp: int) -> RunnerConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": 1024}
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": 8}
    model = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(model | sizes | heads))
    spec = read_spec(folder)
    whole = slices(spec, 0, 1)
    tensors = {f"{c.module}.weight": torch.zeros(c.shape, dtype=torch.bfloat16) for c in whole}
    save_file(tensors, folder / FILE)
    return RunnerConfig(locate(str(folder)), spec, "cpu", "bfloat16", 64)


def slices(spec: ModelSpec, rank: int, size: int) -> list[WeightSlice]:
    shard = spec.shards(size)[rank]
    cuts = (cut for projection in spec.projections(shard) for cut in projection.slices)
    return [spec.vocabulary(shard, EMBEDDING), *cuts]


def measure(
    config: RunnerConfig, size: int, turns: Sequence[range], cached: bool, advised: bool
) -> str:
    context, counts = multiprocessing.get_context("fork"), []
    for ranks in turns:
        if not (counts and cached):
            evict(Path(config.source.location, FILE))
        barrier, results = context.Barrier(len(ranks)), context.Queue()
        arguments = [(config, rank, size, advised, barrier, results) for rank in ranks]
        processes = [context.Process(target=load, args=each, daemon=True) for each in arguments]
        for process in processes:
            process.start()
        read, kept, seconds = zip(*(results.get(timeout=600) for _ in ranks), strict=True)
        for process in processes:
            process.join()
        counts.append((sum(read), sum(kept), max(seconds)))
    read, kept, seconds = map(sum, zip(*counts, strict=True))
    return f"{read / kept:.2f}x in {seconds:.2f} s"


def load(
    config: RunnerConfig, rank: int, size: int, advised: bool, barrier: Any, results: Any
) -> None:
    weights = open_weights(
        config.source, config.spec, lambda *_: None, None, (rank, size) if advised else None
    )
    barrier.wait()
    before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
    kept = sum(weights.dense(cut).clone().nbytes for cut in slices(config.spec, rank, size))
    seconds = time.perf_counter() - start
    results.put((psutil.Process().io_counters().read_bytes - before, kept, seconds))


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
