"""What quantisation saves and costs on a real model, on the CPU kernels.

    python scripts/benchmarks/quantization.py [--only speed|perplexity] [--threads 2]

The script rounds the blocks to int4 itself, into a temporary GPTQ checkpoint, and to NVFP4.
Plain rounding is worse than calibration, so their perplexity says nothing of a published model's.
Integer weights are scored twice: as served, and in float32, which rounds no activations.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from shardwell.cluster.engine.local import LocalEngine
from shardwell.cluster.protocol import Request
from shardwell.core.protocol import Sampling
from shardwell.kernels.cpu import CpuKernels
from shardwell.kernels.weights import e2m1
from shardwell.parallel.group import GroupRef, SoloGroup
from shardwell.workers.checkpoint.layout import weight_files
from shardwell.workers.checkpoint.source import fetch_metadata, fetch_weights, locate
from shardwell.workers.config import RunnerConfig
from shardwell.workers.loader import load_model
from shardwell.workers.models.parts.attention import AttentionModule
from shardwell.workers.models.parts.mlp import MlpModule
from shardwell.workers.spec import read_spec

GROUP_SIZE = 64  # SmolLM2-135M is 576 wide, which 128 does not divide
WINDOW = 512
PROMPT_TOKENS = OUTPUT_TOKENS = 128


def pack_int4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2) / 7.5).clamp(min=1e-6).half()
    codes = (groups / scales[..., None] + 8).round().clamp(0, 15).to(torch.uint8).flatten(1)
    words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
    zeros = torch.full((scales.shape[1], len(weight) // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": words.T.contiguous(), "scales": scales.T.contiguous(), "qzeros": zeros}


def pack_nvfp4(weight: Tensor) -> dict[str, Tensor]:
    sizes, groups = e2m1(torch.arange(8)), weight.float().unflatten(1, (-1, 16))
    whole = groups.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / (6 * whole)).clamp(min=2**-9).to(torch.float8_e4m3fn)
    steps = (groups / (scales[..., None].float() * whole)).flatten(1)
    codes = torch.bucketize(steps.abs(), (sizes[:-1] + sizes[1:]) / 2) + 8 * (steps < 0)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": whole}


#: Each format's packer and its quantization_config.
PACKERS = {
    "int4": (pack_int4, {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE}),
    "nvfp4": (pack_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def write_packed(original: Path, folder: Path, method: str) -> Path:
    pack, quantization = PACKERS[method]
    folder.mkdir()
    tensors = {}
    for path in weight_files(original):
        for name, tensor in load_file(path).items():
            parts = pack(tensor) if name.endswith("_proj.weight") else {}
            module = name.removesuffix(".weight")
            tensors |= {f"{module}.{key}": part for key, part in parts.items()} or {name: tensor}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((original / "config.json").read_bytes())
    config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def configure(folder: Path, quantization: str | None = None) -> RunnerConfig:
    spec = read_spec(folder, quantization=quantization)
    return RunnerConfig(
        locate(str(folder)),
        spec,
        "cpu",
        "bfloat16",
        max_model_len=WINDOW + 1,
        max_num_seqs=1,
        kv_cache_memory_bytes=2 * WINDOW * spec.kv_bytes_per_token(spec.shards(1)[0], "float32"),
    )


def block_bytes(config: RunnerConfig) -> int:
    """The size of the blocks' matrices as the kernels hold them, scales and zeros included."""
    kernels = CpuKernels(torch.bfloat16)
    total = 0
    for block in load_model(config, 0, 1, kernels, GroupRef(SoloGroup()), lambda *_: None).layers:
        assert isinstance(block.mixer, AttentionModule) and isinstance(block.ffn, MlpModule)
        layers = (block.mixer.qkv, block.mixer.output, block.ffn.gate_up, block.ffn.down)
        total += sum(layer.matrix.nbytes for layer in layers)
    return total


def decode_rate(engine: LocalEngine, prompt: list[int]) -> float:
    completion = engine.submit(Request(prompt, Sampling(), OUTPUT_TOKENS))
    while not completion.tokens and engine.step():
        pass
    first, start = len(completion.tokens), time.perf_counter()
    engine.generate()
    assert len(completion.tokens) == OUTPUT_TOKENS, completion.failure
    return (OUTPUT_TOKENS - first) / (time.perf_counter() - start)


def report_speed(
    configs: dict[str, RunnerConfig], tokens: list[int], threads: int, rounds: int
) -> None:
    sizes = {name: block_bytes(config) for name, config in configs.items()}
    rates: dict[str, list[float]] = {name: [] for name in configs}
    with ExitStack() as stack:
        engines = {
            n: stack.enter_context(LocalEngine(c, threads=threads)) for n, c in configs.items()
        }
        for _ in range(rounds):  # in turns, so that a noisy spell falls on all alike
            for name, engine in engines.items():
                rates[name].append(decode_rate(engine, tokens[:PROMPT_TOKENS]))
    base = statistics.median(rates["bfloat16"])
    print(f"{'weights':10}{'block MiB':>10}{'ratio':>7}{'tokens/s':>10}{'ratio':>7}")
    for name, size in sizes.items():
        rate = statistics.median(rates[name])
        memory = f"{size / 2**20:10.1f}{size / sizes['bfloat16']:7.3f}"
        print(f"{name:10}{memory}{rate:10.1f}{rate / base:7.2f}")


def perplexity(config: RunnerConfig, windows: list[list[int]], threads: int) -> float:
    with LocalEngine(config, threads=threads) as engine:
        scored = engine.generate(Request(w, Sampling(prompt_logprobs=0), 0) for w in windows)
    logprobs = [entry.logprob for completion in scored for entry in completion.prompt_logprobs]
    assert len(logprobs) == len(windows) * (WINDOW - 1)
    return math.exp(-statistics.fmean(logprobs))


def report_perplexity(
    configs: dict[str, RunnerConfig], windows: list[list[int]], threads: int
) -> None:
    print(f"perplexity over {len(windows)} x {WINDOW} tokens")
    scores = {}
    for name, config in configs.items():
        scores[name] = score = perplexity(config, windows, threads)
        line = f"{name:10}{score:8.3f}{score / scores['bfloat16'] - 1:+8.2%}"
        if name.startswith("int"):
            exact = perplexity(replace(config, dtype="float32"), windows, threads)
            line += f"{score / exact - 1:+8.2%} against {exact:.3f} in float32"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["speed", "perplexity"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each model")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, to score")
    options = parser.parse_args()

    source = locate(options.model)
    tokenizer = Tokenizer.from_file(str(fetch_metadata(source) / "tokenizer.json"))
    folder = fetch_weights(source, lambda *_: None)
    # The language reference that every Python carries.
    tokens = tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids
    configs = {"bfloat16": configure(folder)}
    configs |= {method: configure(folder, method) for method in ("int8", "fp8")}

    with tempfile.TemporaryDirectory() as scratch:
        for name in PACKERS:
            configs[name] = configure(write_packed(folder, Path(scratch, name), name))
        if options.only != "perplexity":
            report_speed(configs, tokens, options.threads, options.rounds)
        if options.only != "speed":
            stride = (len(tokens) - WINDOW) // options.windows
            windows = [tokens[i * stride :][:WINDOW] for i in range(options.windows)]
            configs["fp8 cache"] = replace(configs["bfloat16"], kv_cache_dtype="fp8")
            report_perplexity(configs, windows, options.threads)


if __name__ == "__main__":
    main()
