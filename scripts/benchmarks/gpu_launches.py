"""How many launches the host makes for a step, counted on the GPU emulator.

    VGPU_DRY=1 VGPU_GIB=24 scripts/emulate_gpus.sh python scripts/benchmarks/gpu_launches.py

A launch is a Triton kernel, an operator of torch or a graph. Each model is run at its real widths
with one layer and with two, and the difference is a layer's count. Counts say nothing of time.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwell.cluster.gpu_check.llama import LLAMA_8B
from shardwell.cluster.gpu_check.mixed_step import mixed_step
from shardwell.core.protocol import Sampling, Step
from shardwell.parallel.group import SoloGroup
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.config import RunnerConfig
from shardwell.workers.runner import Runner
from shardwell.workers.spec import read_spec

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
MODELS: dict[str, dict[str, Any]] = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_30B}
DECODES, CHUNK = 64, 200
SAMPLINGS = {
    "greedy": Sampling(),
    "no filter": Sampling(temperature=1.0),
    "top-p": Sampling(temperature=1.0, top_p=0.9),
    "top-k and top-p": Sampling(temperature=1.0, top_k=50, top_p=0.9),
}
_HEAD = "aten::mm.dtype"  # a matmul with float32 results; a step's last is the output head


@contextmanager
def _runner(model: dict[str, Any], layers: int) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model | {"num_hidden_layers": layers}))
        config = RunnerConfig(
            Source(folder), read_spec(Path(folder)), "cuda", "bfloat16", dummy_weights=True,
            max_model_len=512, max_num_seqs=DECODES + 1, max_num_batched_tokens=512,
        )  # fmt: skip
        runner = Runner(config, 0, 1, lambda *_: None)
    runner.join(SoloGroup())
    runner.allocate_kv(2 * DECODES)
    yield runner
    runner.free_kv()


def _launches(runner: Runner, step: Step) -> list[str]:
    from vgpu import device

    runner.launch(step).result()  # a first call may do more than those that follow
    with device.listing_launches() as names:
        runner.launch(step).result()
    return names


def _steps(runner: Runner) -> dict[str, Counter[str]]:
    counts = {}
    for how in "eager", "graphs":
        for tokens in (DECODES + CHUNK, DECODES) if how == "graphs" else ():
            runner.capture(min(size for size in runner.missing_graphs if size >= tokens))
        for name, chunk in ("decodes", 0), ("mixed", CHUNK):
            step = mixed_step(runner, DECODES, 0, chunk, Sampling())
            counts[f"{name}, {how}"] = Counter(_launches(runner, step))
    return counts


def _after_the_head(runner: Runner, sampling: Sampling) -> list[str]:
    names = _launches(runner, mixed_step(runner, DECODES, 0, 0, sampling))
    return names[len(names) - names[::-1].index(_HEAD) :]


def count(model: dict[str, Any]) -> dict[str, Any]:
    """Launches by name: of a ``layer``, of a whole ``step``, and those ``after the head``."""
    with _runner(model, 1) as runner:
        one = _steps(runner)
        tails = {name: _after_the_head(runner, each) for name, each in SAMPLINGS.items()}
    with _runner(model, 2) as runner:
        layer = {name: two - one[name] for name, two in _steps(runner).items()}
    more = model["num_hidden_layers"] - 1
    step = {name: one[name].total() + more * layer[name].total() for name in one}
    return {"layer": layer, "step": step, "after the head": tails}


def count_all() -> dict[str, dict[str, Any]]:
    return {title: count(model) for title, model in MODELS.items()}


def _listed(names: Counter[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in names.items())


def main() -> None:
    if "vgpu" not in sys.modules:
        sys.exit(f"This needs the emulator:\n{__doc__.splitlines()[2]}")
    for title, found in count_all().items():
        print(f"{title}: {DECODES} decodes, or mixed with a chunk of {CHUNK} tokens")
        for name, layer in found["layer"].items():
            print(f"  {name:16}{found['step'][name]:4} a step,{layer.total():3} a layer", end="")
            print(f": {_listed(layer)}" if layer else "")
        for name, tail in found["after the head"].items():
            print(f"  {name:16}{len(tail):4} after the head: {_listed(Counter(tail))}")


if __name__ == "__main__":
    main()
