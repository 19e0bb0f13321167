"""The memory plan against what ranks really hold, at real widths. Nothing is computed."""

import json
import os
import random
import re
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from shardwell import DeploymentError, SamplingParams
from shardwell.cluster.config.choices import choose
from shardwell.cluster.config.files import load_settings
from shardwell.cluster.config.memory_plan import plan_memory
from shardwell.cluster.gpu_check.llama import LLAMA_8B
from shardwell.workers.checkpoint.source import Source
from shardwell.workers.spec import read_spec
from tests.support import sabotage
from tests.support.checkpoints import tiny_checkpoint
from tests.support.emulated import call, deployment, machine, pids
from tests.support.emulator import CHECKOUT
from tests.support.engines import runner_config
from tests.support.gpus import GIB
from tests.support.served import until
from tests.support.shapes import model_folder

SHIPPED = {
    path.stem: (path, float(size[1]))
    for path in sorted((CHECKOUT / "configs").glob("*.yaml"))
    if (size := re.search(r"--gpu-memory ([\d.]+)GiB", path.read_text()))
}
TIGHTEST = "qwen1.5-32b-gptq-2xa10"

SAMPLED = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}

#: Whole, these would take minutes. Each keeps all its kinds of layer at a rank's widths, so that
#: DeepSeek's two ranks hold what two of eight would. cluster/config/test_plan.py plans them whole,
#: and workers/models/test_back_ends.py holds a layer's weights to a much closer tolerance.
MIXTURES = {
    "qwen3.5-35b-a3b": {"num_hidden_layers": 4, "num_experts": 16},
    "gpt-oss-120b": {"num_hidden_layers": 2, "num_local_experts": 8},
    "deepseek-r1-8xh200": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "num_attention_heads": 128 // 4,
        "intermediate_size": 18432 // 4,
        "moe_intermediate_size": 2048 // 4,
        "vocab_size": 129280 // 4,
    },
}
CUT = MIXTURES | {"qwq-32b-128k": {"num_hidden_layers": 4}}  # the GPTQ model keeps its 64
CUT_GIB = 12  # a card that a cut model's cache can fill


def write_adapter(folder, model, rank):
    folder.mkdir()
    tensors = {}
    for module, (outputs, inputs) in read_spec(model).lora_targets().items():
        for side, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
            tensors[f"{module}.lora_{side}.weight"] = torch.zeros(shape, dtype=torch.bfloat16)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    return str(folder)


def ask(handle, lengths, **params):
    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(300), k=length)} for length in lengths]
    params = SamplingParams(max_tokens=2, ignore_eos=True, **params)
    results = handle.generate(prompts, params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [2] * len(lengths)


def fitting(source, overrides, gib):
    """The settings, their plan, and what a runner is built from."""
    settings = load_settings(source, overrides)
    plan = plan_memory(settings, int(gib * GIB))
    assert plan.fits
    spec = read_spec(settings.model, rope_scaling=settings.rope_scaling)
    config = choose(settings, Source(settings.model), spec, [], "cuda", []).runner
    return settings, plan, replace(config, max_model_len=plan.max_model_len)


def prompt_lengths(config):
    """Prompts to send one at a time, and a crowd of short ones."""
    draw = random.Random(0)
    alone = [*(draw.randint(2, 8192) for _ in range(16)), config.max_model_len - 2]
    return alone, [draw.randint(1, 60) for _ in range(config.max_num_seqs)]


def assert_as_planned(plan, config, blocks, peaks):
    """``blocks`` include the padding block, and ``peaks`` are the most that each rank has held."""
    layout, length = config.cache_layout(len(plan.ranks)), plan.max_model_len
    spare_tokens = layout.tokens(blocks, length) - plan.kv_cache_tokens
    for rank, peak in zip(plan.ranks, peaks, strict=True):
        assert 0 <= spare_tokens * rank.kv_cache_bytes / length < GIB
        cache = blocks * rank.kv_cache_bytes / (layout.request_blocks(length) + 1)
        assert peak - cache == pytest.approx(rank.weight_bytes + rank.activation_bytes, abs=GIB)
        assert peak <= rank.usable_bytes


def holds_what_was_planned(source, overrides, gib, then=lambda handle: None):
    overrides = overrides | {"load_format": "dummy", "tokenizer": str(tiny_checkpoint())}
    # It takes as much of a card at any size, and emulated copies of gigabytes outlast a deadline.
    overrides["host_store_bytes"] = GIB // 4
    settings, plan, config = fitting(source, overrides, gib)
    gpus, env = machine(plan.tensor_parallel_size, gib, dry=True)
    flags = [
        part
        for key, value in overrides.items()
        for part in (
            f"--{key.replace('_', '-')}",
            json.dumps(value) if isinstance(value, dict) else value,
        )
    ]
    with deployment(source, *flags, env=env) as (served, handle):
        alone, crowd = prompt_lengths(config)
        for length in alone:
            ask(handle, [length])
        ask(handle, crowd, **SAMPLED)

        status = handle.status()
        assert status.incident_counts == {} and status.notices() == [], served.log()
        blocks = status.replicas[0].load.kv_blocks + 1
        assert_as_planned(plan, config, blocks, map(gpus.peak_bytes, pids(handle)))
        then(handle)
        assert (
            max(map(gpus.peak_bytes, pids(handle))) <= settings.gpu_memory_utilization * gib * GIB
        )


@pytest.mark.parametrize("name", [name for name in SHIPPED if name not in MIXTURES])
def test_a_shipped_deployment(tmp_path, name):
    path, gib = SHIPPED[name]
    settings = load_settings(path)
    model = model_folder(tmp_path, settings.model, **CUT.get(name, {}))
    overrides, gib = {"model": str(model)}, CUT_GIB if name in CUT else gib
    if settings.lora_modules:
        overrides["lora_modules"] = {"sql": write_adapter(tmp_path / "sql", model, 64)}

    def add_a_large_adapter(handle):
        """It is beyond the room that is kept for adapters, so the cache is sized again."""
        if settings.lora_modules:
            before = handle.status().replicas[0].load.kv_blocks
            handle.load_adapter("large", write_adapter(tmp_path / "large", model, 256))
            assert handle.status().replicas[0].load.kv_blocks < before
            ask(handle, [8192])

    def recover(handle):
        """With a full cache and no warm-up, the largest step and the graphs must still fit."""
        os.kill(pids(handle)[1], signal.SIGKILL)
        ask(handle, [8000])
        until(lambda: not sabotage.warm_up_of(handle, 1)[1])
        ask(handle, [8100])
        assert handle.status().incident_counts == {"exited": 1}
        assert sabotage.warm_up_of(handle, 1) == (1, 0)

    then = recover if name == TIGHTEST else add_a_large_adapter
    holds_what_was_planned(str(path), overrides, gib, then)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_shipped_deployment_with_windows_states_or_a_latent(tmp_path, name):
    """Without Ray, which would double the time."""
    path, _ = SHIPPED[name]
    model = model_folder(tmp_path, load_settings(path).model, **CUT[name])
    overrides = {"model": str(model), "load_format": "dummy", "tensor_parallel_size": 2}
    if name.startswith("qwen3.5"):
        overrides["speculative_config"] = {"method": "mtp"}
    _, plan, config = fitting(str(path), overrides, CUT_GIB)
    _, env = machine(2, CUT_GIB, dry=True)
    function = "tests.support.gpu_scenes:blocks_and_peaks"
    found = call(function, config, 2, *prompt_lengths(config), SAMPLED, env=env)
    assert_as_planned(plan, config, *found)


@pytest.mark.parametrize("hidden_pids", [False, True], ids=["host", "container"])
def test_the_cache_respects_the_limit_and_the_neighbours(hidden_pids):
    config = runner_config(tiny_checkpoint(head_dim=128), device="cuda", max_num_batched_tokens=8)
    env = machine(1, 8, dry=True)[1]
    function = "tests.support.gpu_scenes:cache_sizes"
    alone, beside, refusal = call(function, config, hidden_pids, env=env)
    assert 0.9 * 8 - 1 < alone / GIB < 0.9 * 8 - 0.3
    assert 4 - 1 < beside / GIB < 4 - 0.3
    assert "raise gpu_memory_utilization" in refusal


def test_a_neighbour_that_grows_later_starves_no_step():
    config = runner_config(tiny_checkpoint(head_dim=128), device="cuda", max_num_batched_tokens=8)
    function = "tests.support.gpu_scenes:serves_while_a_neighbour_fills_the_card"
    assert call(function, config, env=machine(1, 8, dry=True)[1]) == "length"


def test_the_longest_context_that_the_plan_advises(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    overrides = {"tensor_parallel_size": 1}
    refusal = plan_memory(load_settings(str(tmp_path), overrides), 24 * GIB).problem
    overrides["max_model_len"] = length = int(re.search(r"max_model_len: (\d+)", refusal)[1])

    def add_adapters(handle):
        with pytest.raises(DeploymentError, match="would shorten the longest request"):
            handle.load_adapter("large", write_adapter(tmp_path / "large", tmp_path, 256))
        handle.load_adapter("small", write_adapter(tmp_path / "small", tmp_path, 16))
        ask(handle, [length - 2])

    holds_what_was_planned(str(tmp_path), overrides, 24, add_adapters)
